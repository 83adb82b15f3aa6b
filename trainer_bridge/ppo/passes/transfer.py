"""Copies to the device that leave the host free to queue more work."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A plain copy would wait for all of a GPU's queued work, and so may any copy from memory that is not pinned."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
