"""The strong recipe's augmentation, different for each image. It draws on the device, so a CUDA graph can hold it."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from augment import grey, resampling
from config import Options


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One number for each image."""
    return x.new_empty(len(x), 1, 1, 1).uniform_(low, high)


def _some(share: float, changed: Tensor, x: Tensor) -> Tensor:
    return torch.where(_uniform(x, 0, 1) < share, changed, x)


def shift_and_scale(x: Tensor, amount: float) -> Tensor:
    """Both axes get the same scale, so no line changes its angle. The border's pixels fill what comes into view."""
    side, scale = x.shape[-1], _uniform(x, -2 * amount, 2 * amount).exp_()
    from_centre = torch.arange(side, device=x.device).view(side, 1) - (side - 1) / 2
    down, across = (
        resampling((from_centre * scale + (side - 1) / 2 + side * _uniform(x, -amount, amount)).clamp_(0, side - 1))
        for _ in range(2)
    )
    return down @ x @ across.mT


def random_convolution(x: Tensor) -> Tensor:
    """RandConv (Xu et al., 2021): a random 3x3 filter changes colour and texture, and leaves shapes."""
    count, channels = x.shape[:2]
    filters = torch.randn(count * channels, channels, 3, 3, device=x.device, dtype=x.dtype)
    filtered = conv2d(pad(x, [1] * 4, "replicate").flatten(0, 1)[None], filters, groups=count).view_as(x)
    filtered = filtered - filtered.mean((2, 3), keepdim=True)
    filtered = filtered * (64 / (filtered.std((1, 2, 3), keepdim=True) + 1e-3)) + 127.5
    return torch.lerp(x, filtered, _uniform(x, 0, 1))


def restyle(pixels: Tensor, options: Options) -> Tensor:
    """(N, C, S, S) pixels on the scale of 0 to 255."""
    if not (options.shift_scale or options.greyscale or options.random_conv):
        return pixels
    x = pixels.float()
    if options.shift_scale:
        x = shift_and_scale(x, options.shift_scale)
    if options.greyscale:
        x = _some(options.greyscale, grey(x), x)
    if options.random_conv:
        x = _some(options.random_conv, random_convolution(x), x)
    return x
