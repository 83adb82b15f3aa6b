"""Reserves room for engine replicas on this machine, or says what is lacking."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group

from engine_launcher.spec import EngineSpec
from rollout.errors import LaunchError

# Long enough for resources that were just released to come back.
PLACEMENT_SECONDS = 30.0


def total_resources() -> Mapping[str, float]:
    node_id = ray.get_runtime_context().get_node_id()
    return next(dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == node_id)


def free_resources() -> Mapping[str, float]:
    return dict(available_resources_per_node().get(ray.get_runtime_context().get_node_id(), {}))


@contextmanager
def reserve(spec: EngineSpec) -> Iterator[Any]:
    """A placement group with one bundle for each replica."""
    bundle = {"CPU": spec.cpus, **({"GPU": spec.gpus} if spec.gpus else {})}
    total = total_resources()
    if any(amount * spec.replicas > total.get(name, 0) + 1e-6 for name, amount in bundle.items()):
        raise _too_small(spec)
    # Engines listen on loopback and read weights from files, so they belong on the driver's node.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    group = placement_group([bundle] * spec.replicas, "PACK", bundle_label_selector=[here] * spec.replicas)
    try:
        if not group.wait(PLACEMENT_SECONDS):
            raise _too_small(spec)
        yield group
    finally:
        remove_placement_group(group)


def _too_small(spec: EngineSpec) -> LaunchError:
    def describe(resources: Mapping[str, float]) -> str:
        return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"

    each = {"CPU": spec.cpus, "GPU": spec.gpus or 0}
    needed = {name: amount * spec.replicas for name, amount in each.items()}
    return LaunchError(
        f"{spec.replicas} engine replicas need {describe(needed)} ({describe(each)} each), but this Ray node has "
        f"{describe(total_resources())}, with {describe(free_resources())} free. "
        "Lower engine.replicas, engine.gpus or engine.cpus"
    )
