"""A frozen transformer's linear layers in 8 bits, for x86 CPUs. It is lossy: see docs/speed.md."""

import platform

import torch
from torch import Tensor, nn

MIN_WIDTH = 256


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")


class Int8Linear(nn.Module):
    """Each token has its own scale, so an image's result does not depend on its batch."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.scales = layer.weight.abs().amax(1).clamp(min=1e-12) / 63  # with all 8 bits, AVX2's sums would overflow
        self.packed = torch.ops.onednn.qlinear_prepack((layer.weight / self.scales[:, None]).round().char(), None)
        self.zeros = torch.zeros(layer.out_features, dtype=torch.long)
        self.bias = self.zeros.float() if layer.bias is None else layer.bias

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        scale = torch.maximum(tokens.amax(1), -tokens.amin(1)).clamp(min=1e-12)[:, None] / 127
        levels = torch.addcmul(torch.tensor(128.5), tokens, 1 / scale).byte()
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 128, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, y, scale, out=y).view(*x.shape[:-1], -1)


def use_int8(backbone: nn.Module) -> None:
    """The layers that narrow stay as they are: their inputs have outliers, and take as long to round as it saves."""
    for name, layer in list(backbone.named_modules()):
        if "blocks." in name and isinstance(layer, nn.Linear) and MIN_WIDTH <= layer.in_features <= layer.out_features:
            backbone.set_submodule(name, Int8Linear(layer))
