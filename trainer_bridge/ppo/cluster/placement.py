"""Reserves Ray resources for the workers: on the driver's node if they all fit, and otherwise at least the first."""

from collections.abc import Mapping
from typing import Any

from rollout.errors import LaunchError

Resources = Mapping[str, float]
# Long enough for resources that were just released to come back.
PLACEMENT_SECONDS = 30.0
SECONDS_FOR_THIS_NODE = 3.0


def reserve(workers: int, each: Resources, may_spread: bool) -> Any:
    """A placement group with a bundle for each worker. The first worker writes exports, which the driver reads."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    room = {node: _capacity(each, total) for node, total in nodes.items() if may_spread or node == here}
    pinned, group = {"ray.io/node-id": here}, None
    spreads = workers > 1 and 0 < room[here] < sum(room.values()) >= workers
    if room[here] >= workers:
        group = _try_placement(each, [pinned] * workers, SECONDS_FOR_THIS_NODE if spreads else PLACEMENT_SECONDS)
    if group is None and spreads:
        group = _try_placement(each, [pinned] + [{}] * (workers - 1), PLACEMENT_SECONDS)
    if group is None:
        needed = {name: workers * amount for name, amount in each.items()}
        raise LaunchError(
            f"the trainer needs {_describe(needed)}, but this Ray node has {_describe(nodes[here])}, and the cluster "
            f"has {_describe(ray.available_resources())} free. Lower workers, cpus or gpus, for the trainer or the "
            f"engines: 0.5 shares a GPU, and so does take_turns. {'The first' if may_spread else 'Every'} worker runs "
            "on the driver's node, so on a cluster start the driver on a node that has room for that"
        )
    return group


def _try_placement(each: Resources, labels: list[dict[str, str]], seconds: float) -> Any:
    import ray

    group = ray.util.placement_group([dict(each)] * len(labels), "PACK", bundle_label_selector=labels)
    placed = False
    try:
        placed = group.wait(seconds)
    finally:
        if not placed:
            ray.util.remove_placement_group(group)
    return group if placed else None


def _capacity(each: Resources, total: Resources) -> int:
    return min(int(total.get(name, 0) / amount + 1e-6) for name, amount in each.items())


def _describe(resources: Resources) -> str:
    return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
