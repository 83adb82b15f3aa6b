"""Linear layers on oneDNN, which are two to three times as fast as torch's default on AMD processors."""

import torch
from torch import Tensor, nn

# The batch size that oneDNN lays the weights out for. Any other works too.
TYPICAL_ROWS = 64


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return outputs


def pack_linear_layers(model: nn.Module) -> None:
    """Replaces a CPU model's float32 linear layers with oneDNN's, if this build of torch has them."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight.dtype == torch.float32:
                setattr(parent, name, PackedLinear(child))
