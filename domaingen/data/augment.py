"""Augmentation of a whole batch on the training device, different for each image.

`augment` is the resized crop, flip and colour jitter of ER and DomainBed. `restyle` is the strong recipe's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from domaingen.hardware import upload
from domaingen.options import Options

ASPECT = (3 / 4, 4 / 3)
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
CPU_CHUNK_VALUES = 1 << 20  # a chunk stays in the cache through all of its passes


@dataclass(frozen=True)
class Choices:
    boxes: np.ndarray  # (N, 4): top, left, height, width
    flips: np.ndarray  # (N,)
    factors: np.ndarray  # (N, 4): brightness, contrast, saturation, and the hue's shift in turns
    orders: np.ndarray  # (N, 4): the order of those four
    greys: np.ndarray  # (N,): whether it ends grey

    def __getitem__(self, rows: slice) -> "Choices":
        return Choices(self.boxes[rows], self.flips[rows], self.factors[rows], self.orders[rows], self.greys[rows])


def choose(rng: np.random.Generator, count: int, side: int, options: Options) -> Choices:
    """Draws as torchvision does: ten tries at a box that fits, or else the whole image."""
    area = side * side * rng.uniform(options.crop_area, 1, (count, 10, 1))
    aspect = np.exp(rng.uniform(np.log(ASPECT[0]), np.log(ASPECT[1]), (count, 10, 1)) * [-1, 1])
    tries = np.concatenate([np.rint(np.sqrt(area * aspect)), np.full((count, 1, 2), side)], axis=1).astype(int)
    sizes = tries[np.arange(count), (tries <= side).all(axis=2).argmax(axis=1)]
    return Choices(
        boxes=np.concatenate([rng.integers(side - sizes + 1), sizes], axis=1),
        flips=rng.random(count) < 0.5,
        factors=rng.uniform(-options.jitter, options.jitter, (count, 4)) + np.array([1, 1, 1, 0]),
        orders=rng.random((count, 4)).argsort(axis=1),
        greys=rng.random(count) < options.greyscale if options.greyscale else np.zeros(count, bool),
    )


def resampling(source: Tensor) -> Tensor:
    """Square matrices that read an axis bilinearly, from the (..., side, 1) places to read it at."""
    return (source - torch.arange(source.shape[-2], device=source.device)).abs_().neg_().add_(1).clamp_(min=0)


def _stretching(start: Tensor, length: Tensor, flip: Tensor, side: int) -> Tensor:
    """(N, 1, side, side) matrices that stretch [start, start + length) over the whole side."""
    grid = torch.arange(side, device=start.device, dtype=torch.float32)
    place = torch.where(flip[:, None] > 0, grid.flip(0), grid)
    source = ((place + 0.5) * length[:, None] / side - 0.5).clamp_(min=0).minimum(length[:, None] - 1) + start[:, None]
    return resampling(source[:, None, :, None])


def crop_and_flip(x: Tensor, choices: Choices) -> Tensor:
    columns = np.vstack([choices.boxes.T, choices.flips]).astype(np.float32)
    top, left, height, width, flip = upload(columns, x.device)
    down = _stretching(top, height, torch.zeros_like(flip), x.shape[-1])
    across = _stretching(left, width, flip, x.shape[-1])
    return down @ (x.flatten(1, 2) @ across[:, 0].mT).view_as(x)


def grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x.clone()
    red, green, blue = x.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = x.unbind(1)
    high = x.amax(1)
    low = x.amin(1)
    spread = high - low
    sixths = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * spread, red - green + 4 * spread)
    )
    hue = sixths.div_(spread.clamp(min=1e-6).mul_(6)).add_(turns[:, None, None] + 2)  # in turns, and positive
    # Each channel is a trapezoid of the hue, a third of a turn after the one before.
    phase = hue[:, None] - torch.arange(3, device=x.device).view(3, 1, 1) / 3
    level = phase.frac_().sub_(0.5).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return level.mul_(spread[:, None]).add_(low[:, None])


def jitter(x: Tensor, choices: Choices) -> Tensor:
    """In place. Brightness, contrast and saturation are one blend with other weights, so each turn is one pass."""
    blends = choices.orders[choices.orders != HUE].reshape(-1, 3).T  # (turn, N)
    keep = np.take_along_axis(choices.factors.T, blends, axis=0)
    weights = np.stack([keep, (1 - keep) * (blends == SATURATION), (1 - keep) * (blends == CONTRAST)], axis=1)
    blend_weights = upload(weights.astype(np.float32), x.device)[..., None, None, None]
    hue_turns = upload(choices.factors[:, HUE].astype(np.float32), x.device)
    for turn in range(4):
        due = np.flatnonzero(choices.orders[:, turn] == HUE)
        if len(due) and x.shape[1] == 3:
            rows = upload(due, x.device)
            x.index_copy_(0, rows, shift_hue(x.index_select(0, rows), hue_turns[rows]))
        if turn < 3:
            of_image, of_grey, of_mean = blend_weights[turn]
            luma = grey(x)
            mean = luma.mean((2, 3), keepdim=True)
            x.mul_(of_image).add_(luma.mul_(of_grey).add_(mean * of_mean)).clamp_(0, 255)
    return x


def augment(pixels: Tensor, choices: Choices) -> Tensor:
    """(N, C, S, S) uint8 to float32 of the same shape, from 0 to 255."""
    out = torch.empty_like(pixels, dtype=torch.float32)
    step = max(1, CPU_CHUNK_VALUES // pixels[0].numel()) if pixels.is_cpu else len(pixels)
    for start in range(0, len(pixels), step):
        rows = slice(start, start + step)
        out[rows] = jitter(crop_and_flip(pixels[rows].float(), choices[rows]), choices[rows])
    if choices.greys.any():
        greys = upload(np.flatnonzero(choices.greys), out.device)
        out[greys] = grey(out[greys])
    return out


# The strong recipe's augmentation draws its random numbers on the device, so that a CUDA graph can hold it.


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One number for each image."""
    return x.new_empty(len(x), 1, 1, 1).uniform_(low, high)


def _some(share: float, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Changes this share of the images, drawn at random. Their number is fixed, as a CUDA graph needs."""
    chosen = torch.rand(len(x), device=x.device).argsort()[: ceil(share * len(x))]
    return x.index_copy(0, chosen, change(x[chosen]))


def shift_and_scale(x: Tensor, amount: float) -> Tensor:
    """Both axes get the same scale, so no line changes its angle. The border's pixels fill what comes into view."""
    side = x.shape[-1]
    scale = _uniform(x, -2 * amount, 2 * amount).exp_()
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
