"""Reserves Ray resources for engine replicas, on this node if they all fit there, or reports what is missing."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group

from engine_launcher.spec import EngineSpec
from rollout.errors import LaunchError

Resources = Mapping[str, float]
# From a node's id to a path on that node.
PathOn = Callable[[str], str]
# Long enough for resources that were just released to come back.
PLACEMENT_SECONDS = 30.0
SECONDS_FOR_THIS_NODE = 3.0


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def node_resources() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def total_gpus() -> float:
    return sum(resources.get("GPU", 0) for resources in node_resources().values())


@contextmanager
def reserve(spec: EngineSpec) -> Iterator[Any]:
    """Reserves a placement group with one bundle for each replica."""
    bundle = {"CPU": spec.cpus, **({"GPU": spec.gpus} if spec.gpus else {})}
    nodes = node_resources()
    if _capacity(bundle, nodes.values()) < spec.replicas:
        raise _insufficient_resources(spec)
    group = None
    # On this node, engines listen only on loopback, and weights need no transfer.
    if len(nodes) == 1 or _capacity(bundle, [nodes[this_node()]]) >= spec.replicas:
        group = _try_placement([bundle] * spec.replicas, {"ray.io/node-id": this_node()}, SECONDS_FOR_THIS_NODE)
    group = group or _try_placement([bundle] * spec.replicas, {}, PLACEMENT_SECONDS)
    if group is None:
        raise _insufficient_resources(spec)
    try:
        yield group
    finally:
        remove_placement_group(group)


def _try_placement(bundles: list[dict[str, float]], labels: dict[str, str], seconds: float) -> Any:
    group = placement_group(bundles, "PACK", bundle_label_selector=[labels] * len(bundles) if labels else None)
    placed = False
    try:
        placed = group.wait(seconds)
    finally:
        if not placed:
            remove_placement_group(group)
    return group if placed else None


def _capacity(bundle: Resources, nodes: Iterable[Resources]) -> int:
    """How many copies of `bundle` fit on `nodes`."""
    return sum(min(math.floor(node.get(name, 0) / need + 1e-6) for name, need in bundle.items()) for node in nodes)


def _insufficient_resources(spec: EngineSpec) -> LaunchError:
    def describe(resources: Resources) -> str:
        return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"

    each = {"CPU": spec.cpus, "GPU": spec.gpus or 0}
    needed = {name: amount * spec.replicas for name, amount in each.items()}
    free = available_resources_per_node()
    supply = (
        f"{'this Ray node' if node == this_node() else 'another'} has {describe(total)}, "
        f"with {describe(free.get(node, {}))} free"
        for node, total in sorted(node_resources().items(), key=lambda item: item[0] != this_node())
    )
    return LaunchError(
        f"{spec.replicas} engine replicas need {describe(needed)} ({describe(each)} each), but {'; '.join(supply)}. "
        "Lower engine.replicas, engine.gpus or engine.cpus"
    )
