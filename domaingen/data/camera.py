"""Images as another camera would take them: its white balance, exposure, resolution, blur, noise and JPEG."""

from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from domaingen.data.splits import Split
from domaingen.hardware import upload

# Each is drawn evenly from its range. The first four are logarithms.
WHITE_BALANCE = (-0.12, 0.12)  # the gain of each channel
EXPOSURE = (-0.3, 0.3)
GAMMA = (-0.25, 0.25)
RESOLUTION = (np.log(32), np.log(160))  # the sensor's side in pixels, where the image has as many
BLUR = (0.3, 0.8)  # in the sensor's pixels
NOISE = (0, 6)  # in grey levels
COARSENESS = (0.1, 1.2)  # of JPEG's rounding, from about quality 95 to 40
BLOCK = 8
RETAKEN = "-retaken"  # ends the hash of such a picture


def retake(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """(N, C, S, S) pixels from 0 to 255, each through a camera of its own."""
    count, channels, side, _ = pixels.shape
    grid_side = BLOCK * ceil(side / BLOCK)  # every sensor lies in the corner of a grid of this size

    def draw(span: tuple[float, float], per_image: int = 1) -> Tensor:
        return upload(rng.uniform(*span, (count, per_image, 1, 1)).astype(np.float32), pixels.device)

    x = pixels / 255 * (draw(WHITE_BALANCE, channels) + draw(EXPOSURE)).exp()
    x = 255 * x.clamp(0, 1) ** draw(GAMMA).exp()

    sensor_side = draw(RESOLUTION).exp().round().clamp(max=side)
    pitch = side / sensor_side
    on_sensor = torch.arange(grid_side, device=x.device)[:, None].minimum(sensor_side - 1) + 0.5
    down = gaussian_rows(on_sensor * pitch, side, draw(BLUR) * pitch)
    x = down @ x @ down.mT
    grain = upload(rng.standard_normal((grid_side, grid_side), np.float32), x.device)
    x = as_jpeg(x + grain * draw(NOISE), draw(COARSENESS))

    in_image = torch.arange(side, device=x.device)[:, None] + 0.5
    up = gaussian_rows(in_image / pitch, grid_side, 0.45 * (1 - 1 / pitch).clamp(min=0.1).sqrt())
    return (up @ x @ up.mT).clamp(0, 255)


def gaussian_rows(centres: Tensor, length: int, sigma: Tensor) -> Tensor:
    """Matrices that read an axis of this length around each of the (..., rows, 1) centres."""
    distances = torch.arange(length, device=centres.device) + 0.5 - centres
    return (-0.5 * (distances / sigma).square()).softmax(-1)


def as_jpeg(x: Tensor, coarseness: Tensor) -> Tensor:
    """Rounds the cosine transform of each block, the higher frequencies more coarsely. A codec would need the host."""
    index = torch.arange(x.shape[-1], device=x.device)
    frequency = index % BLOCK
    in_one_block = index[:, None] // BLOCK == index // BLOCK
    waves = torch.cos(frequency[:, None] * (frequency + 0.5) * torch.pi / BLOCK) * in_one_block
    waves = waves / waves.norm(dim=1, keepdim=True)
    step = coarseness * (12 + 7 * (frequency[:, None] + frequency))
    return waves.T @ ((waves @ x @ waves.T / step).round() * step) @ waves


def retaken(split: Split) -> Split:
    """The split with a fixed other camera for each picture, so that its features can be cached."""
    hashes = [split.hashes[row] for row in split.rows]
    return replace(
        split,
        pixels=Retaken(split),  # type: ignore[arg-type]
        rows=np.arange(len(split)),
        hashes=[picture + RETAKEN for picture in hashes],
    )


class Retaken:
    """Stands in for an array of pixels, and computes only the rows that are asked for."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.shape = (len(split), *split.pixels.shape[1:])
        self.dtype = split.pixels.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels = self.split.pixels[self.split.rows[rows]]
        for image, row in zip(pixels, self.split.rows[rows], strict=True):
            rng = np.random.default_rng(int(self.split.hashes[row], 16))
            image[:] = retake(torch.from_numpy(image[None]), rng)[0].round().byte().numpy()
        return pixels
