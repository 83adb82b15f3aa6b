"""An optimizer's state as safetensors, by the names of its parameters. Its settings come from the spec."""

from collections import defaultdict
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer


def save_optimizer(optimizer: Optimizer, module: nn.Module, file: Path) -> None:
    states = ((name, optimizer.state.get(weight, {})) for name, weight in module.named_parameters())
    save_file({f"{name}/{key}": value for name, state in states for key, value in state.items()}, file)


def load_optimizer(optimizer: Optimizer, module: nn.Module, file: Path) -> None:
    names = {weight: name for name, weight in module.named_parameters()}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    index_of = {names[weight]: index for index, weight in enumerate(weights)}
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for full_key, value in load_file(file).items():
        name, _, key = full_key.rpartition("/")
        # A copy, or the file would stay mapped, and its space taken, after it is pruned.
        state[index_of[name]][key] = value.clone()
    optimizer.load_state_dict({"state": dict(state), "param_groups": optimizer.state_dict()["param_groups"]})
