"""Layers that PyTorch lacks, or that are faster than its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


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
