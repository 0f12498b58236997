"""Layers that PyTorch lacks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class Magnitude(nn.Module):
    """In place of the first ReLU: an edge then looks the same whichever of its sides is the dark one."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class GlobalMax(nn.Module):
    """Unlike adaptive pooling, it has a deterministic gradient on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


class StackedLinear(nn.Module):
    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))  # (K, in, out)
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, z: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, z, self.weight)


class Adapter(nn.Module):
    """Features of a fixed length, plus a correction that starts at zero (Gao et al., 2024)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, z: Tensor) -> Tensor:
        z = normalize(z) * z.shape[1] ** 0.5
        return z + self.up(self.down(z).relu())
