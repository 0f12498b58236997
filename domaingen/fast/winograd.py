"""3x3 convolution by Winograd's F(4x4, 3x3), for fp32 on a CPU.

A direct convolution already runs near the CPU's peak, so the only way to be faster is to multiply less:
36 products per 4x4 tile of output instead of 144 (Lavin and Gray, 2016). cuDNN does this itself on a GPU.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

TILES_PER_CHUNK = 400  # keeps the intermediate tensors in the CPU's cache
MIN_TILES = 64  # below this, transforming the weights costs more than it saves


def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Toom-Cook matrices for flattened 6x6 inputs, 3x3 kernels and 4x4 outputs."""
    points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)  # less rounding error than the usual 2, -2

    def evaluate(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([torch.linalg.vander(points, N=terms), at_infinity])

    b = evaluate(6).inverse().T.contiguous()
    g = evaluate(3)
    a = evaluate(4)
    return torch.kron(b, b).float(), torch.kron(g, g).float(), torch.kron(a, a).float()


INPUT, KERNEL, OUTPUT = _transforms()  # (36, 36), (36, 9), (36, 16)


def _tile_grid(x: Tensor) -> tuple[int, int]:
    return -(-x.shape[2] // 4), -(-x.shape[3] // 4)


def _chunks(x: Tensor) -> Iterator[slice]:
    rows, columns = _tile_grid(x)
    step = -(-TILES_PER_CHUNK // (rows * columns))
    return (slice(start, start + step) for start in range(0, len(x), step))


def _per_tile(matrix: Tensor, tiles: Tensor) -> Tensor:
    # Many small products run twice as fast as the one wide product that `@` would make of them.
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _encode(x: Tensor, matrix: Tensor, border: int) -> Tensor:
    """(N, C, H, W) -> (36, tiles, C): each 4x4 tile with its border, transformed."""
    rows, columns = _tile_grid(x)
    size = 4 + 2 * border
    margins = (border, 4 * columns - x.shape[3] + border, border, 4 * rows - x.shape[2] + border)
    pixels = x.permute(0, 2, 3, 1)
    if any(margins):
        pixels = pad(pixels, (0, 0, *margins))
    tiles = pixels.unfold(1, size, 4).unfold(2, size, 4).permute(0, 1, 2, 4, 5, 3)
    return _per_tile(matrix, tiles.reshape(-1, size * size, x.shape[1])).transpose(0, 1)


def _decode(products: Tensor, out: Tensor) -> None:
    """(36, tiles, C) -> `out`, which is (N, C, H, W)."""
    n, channels, height, width = out.shape
    rows, columns = _tile_grid(out)
    tiles = _per_tile(OUTPUT.T, products.transpose(0, 1)).view(n, rows, columns, 4, 4, channels).transpose(2, 3)
    pixels = out.permute(0, 2, 3, 1)
    if height % 4 or width % 4:
        pixels.copy_(tiles.reshape(n, 4 * rows, 4 * columns, channels)[:, :height, :width])
    else:
        pixels.view(tiles.shape).copy_(tiles)


def _encode_kernels(weight: Tensor) -> Tensor:
    """(A, B, 3, 3) -> (36, A, B)."""
    return (KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2])


def _empty_like(x: Tensor, channels: int) -> Tensor:
    return x.new_empty(len(x), *x.shape[2:], channels).permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        kernels = _encode_kernels(weight).mT
        out = _empty_like(x, len(weight))
        for chunk in _chunks(x):
            _decode(_encode(x[chunk], INPUT, border=1) @ kernels, out[chunk])
        return out.detach()  # not a view, so that an in-place ReLU may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        # The input's gradient is `grad` convolved with the flipped kernels, and the weight's gradient is that
        # convolution's adjoint, so one encoding of `grad` serves both.
        x, weight = ctx.saved_tensors
        kernels = _encode_kernels(weight.flip(2, 3))
        grad_x = _empty_like(x, x.shape[1])
        grad_kernels = torch.zeros_like(kernels)
        for chunk in _chunks(x):
            encoded = _encode(grad[chunk], INPUT, border=1)
            _decode(encoded @ kernels, grad_x[chunk])
            grad_kernels.baddbmm_(encoded.mT, _encode(x[chunk], OUTPUT, border=0))
        grad_weight = (KERNEL.T @ grad_kernels.view(36, -1)).view(3, 3, *weight.shape[:2])
        return grad_x, grad_weight.flip(0, 1).permute(2, 3, 0, 1)


class WinogradConv2d(nn.Conv2d):
    """A 3x3, stride-1, same-size convolution that takes the short cut where it pays."""

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = _tile_grid(x)
        plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not plain_fp32 or min(x.shape[2:]) < 3 or len(x) * rows * columns < MIN_TILES:
            return super().forward(x)
        out: Tensor = _Convolution.apply(x, self.weight)
        return out if self.bias is None else out.add_(self.bias[:, None, None])


def use_winograd(network: nn.Module) -> None:
    """Switch the convolutions that qualify; their parameters and names stay as they are."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.in_channels >= 64 and layer.groups == 1:
            shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode)
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros"):
                layer.__class__ = WinogradConv2d
