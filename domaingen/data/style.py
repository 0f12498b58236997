"""The strong recipe's augmentation, different for each image. It draws on the device, so a CUDA graph can hold it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import conv2d, dropout, pad

from domaingen.data.augment import resampling
from domaingen.data.batches import Batch, Sources
from domaingen.options import Options


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One number for each image."""
    return x.new_empty(len(x), 1, 1, 1).uniform_(low, high)


def _some(share: float, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Changes this share of the images, drawn at random. Their number is fixed, as a CUDA graph needs."""
    chosen = torch.rand(len(x), device=x.device).argsort()[: ceil(share * len(x))]
    return x.index_copy(0, chosen, change(x[chosen]))


def shift_and_scale(x: Tensor, amount: float) -> Tensor:
    """Both axes get the same scale, so no line changes its angle. The border's pixels fill what comes into view."""
    side, scale = x.shape[-1], _uniform(x, -2 * amount, 2 * amount).exp_()
    from_centre = torch.arange(side, device=x.device).view(side, 1) - (side - 1) / 2
    down, across = (
        resampling((from_centre * scale + (side - 1) / 2 + side * _uniform(x, -amount, amount)).clamp_(0, side - 1))
        for _ in range(2)
    )
    return down @ x @ across.mT


def _standardised(x: Tensor) -> Tensor:
    x = x - x.mean((2, 3), keepdim=True)
    return x / (x.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3)


def random_convolution(x: Tensor) -> Tensor:
    """RandConv (Xu et al., 2021), with a random tone curve after it: colour and texture change, and shapes stay."""
    count, channels = x.shape[:2]
    filters = torch.randn(count * channels, channels, 3, 3, device=x.device, dtype=x.dtype)
    filtered = conv2d(pad(x, [1] * 4, "replicate").flatten(0, 1)[None], filters, groups=count).view_as(x)
    phases = x.new_empty(count, channels, 1, 1).uniform_(0, 2 * torch.pi)
    toned = torch.addcmul(phases, _standardised(filtered), _uniform(x, 0, 2)).sin_()
    return torch.lerp(x, _standardised(toned) * 64 + 127.5, _uniform(x, 0, 1))


def mix_amplitudes(x: Tensor) -> Tensor:
    """FACT (Xu et al., 2021): the Fourier amplitudes move toward the last image's. Phases hold shape, and stay."""
    spectrum = torch.fft.rfft2(x)
    own = spectrum.abs()
    mixed = torch.lerp(own, own.roll(1, 0), _uniform(x, 0, 1))
    return torch.fft.irfft2(spectrum * (mixed / (own + 1e-3)), x.shape[2:])


def restyle(pixels: Tensor, options: Options) -> Tensor:
    """(N, C, S, S) pixels on the scale of 0 to 255."""
    x = shift_and_scale(pixels.float(), options.shift_scale) if options.shift_scale else pixels
    for share, change in ((options.amplitude_mix, mix_amplitudes), (options.random_conv, random_convolution)):
        if share:
            x = _some(share, change, x.float())
    return x


@dataclass(frozen=True)
class Restyled:
    """`Sources` whose images are restyled, or whose precomputed features are partly dropped."""

    sources: Sources
    options: Options

    def from_each(self, domains: Iterable[int]) -> Batch:
        return self.apply(self.sources.from_each(domains))

    def pooled(self) -> Batch:
        return self.apply(self.sources.pooled())

    def apply(self, batch: Batch) -> Batch:
        x, options = batch.x, self.options
        return batch._replace(x=restyle(x, options) if x.ndim == 4 else dropout(x, options.feature_dropout))
