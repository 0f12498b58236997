"""Layers that PyTorch lacks, or that are faster than its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class _StemPool(torch.autograd.Function):
    WINDOW = ([3, 3], [2, 2], [1, 1], [1, 1], False)  # size, stride, padding, dilation, ceil_mode

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        pooled, winners = torch.ops.aten.max_pool2d_with_indices(x, *_StemPool.WINDOW)
        ctx.save_for_backward(winners)
        ctx.layout = x.shape, x.stride()
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        like_x = grad.new_empty_strided(*ctx.layout)  # only its layout is read
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, like_x, *_StemPool.WINDOW, *ctx.saved_tensors)


class StemPool(nn.Module):
    """ResNet's max pooling, without keeping its input for the backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type == "mps" or not x.requires_grad:  # MPS's gradient finds the maxima again in the input
            return nn.functional.max_pool2d(x, 3, 2, 1)
        return _StemPool.apply(x)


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


class _HalvingPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        pooled, winners = nn.functional.max_pool2d(x, 2, return_indices=True)
        ctx.save_for_backward(winners)
        ctx.shape = x.shape
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (n, channels, height, width), (winners,) = ctx.shape, ctx.saved_tensors
        zeros = torch.zeros(n, height * width, channels // 2).view(torch.bfloat16)
        zeros.view(torch.int16).scatter_(1, winners.flatten(2).mT, grad.flatten(2).mT.view(torch.int16))  # no casts
        return zeros.view(n, height, width, channels).permute(0, 3, 1, 2)


class HalvingPool(nn.Module):
    """2x2 max pooling. In bf16 on a CPU, PyTorch's gradient spends most of its time writing zeros one by one."""

    def forward(self, x: Tensor) -> Tensor:
        is_slow = x.is_cpu and x.dtype == torch.bfloat16 and x.requires_grad
        return _HalvingPool.apply(x) if is_slow else nn.functional.max_pool2d(x, 2)
