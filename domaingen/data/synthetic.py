"""Domains that are made from one set of images: the demo's four styles, and rotations."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from domaingen.data.domains import Benchmark, Dataset, Domain
from domaingen.data.images import Decoded, Preprocessing

ANGLES = (0, 15, 30, 45, 60, 75)
DEMO_DOMAINS = ("chalk", "ink", "neon", "static")
DEMO_SIDE = 16


def rotate(images: np.ndarray, degrees: int) -> np.ndarray:
    """Turns (N, C, H, W) uint8 images clockwise, filling the corners with black."""
    planes = images.reshape(-1, *images.shape[2:])
    turned = [np.asarray(Image.fromarray(plane).rotate(-degrees, Image.Resampling.BILINEAR)) for plane in planes]
    return np.array(turned, np.uint8).reshape(images.shape)


@cache
def demo_domains() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images and labels for each style. No handwriting occurs in two of them.

    The digits are scikit-learn's copy of Alpaydin and Kaynak's Optical Recognition of Handwritten Digits (1998).
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    rng = np.random.RandomState(0)  # RandomState's stream is frozen across NumPy versions
    enlarged = [
        Image.fromarray(digit.astype(np.float32) / 16).resize((DEMO_SIDE, DEMO_SIDE), Image.Resampling.BICUBIC)
        for digit in digits.images
    ]
    strokes = np.array(enlarged).clip(0, 1)[:, None]
    shares = np.array_split(rng.permutation(len(strokes)), len(DEMO_DOMAINS))

    def colours(count: int, low: tuple[float, ...], high: tuple[float, ...]) -> np.ndarray:
        return rng.uniform(low, high, (count, 3))[:, :, None, None]

    domains = {}
    for name, rows in zip(DEMO_DOMAINS, shares, strict=True):
        stroke = strokes[rows]
        n = len(rows)
        if name == "chalk":  # grainy white on a green board
            stroke = stroke * rng.uniform(0.6, 1, stroke.shape)
            ground = colours(n, (0, 0.2, 0.1), (0.1, 0.35, 0.2))
            pen = colours(n, (0.9,) * 3, (1,) * 3)
        elif name == "ink":  # thick gold on red, ruled like a ledger
            stroke = np.sqrt(stroke)
            ruled = (np.arange(DEMO_SIDE) + rng.randint(4, size=(n, 1))) % 4 == 0
            ground = colours(n, (0.35, 0, 0), (0.6, 0.15, 0.15)) + 0.25 * ruled[:, None, :, None]
            pen = colours(n, (0.9, 0.7, 0.1), (1, 0.9, 0.4))
        elif name == "neon":  # thin strokes of any bright colour on black
            stroke = stroke**2
            tint = colours(n, (0.1,) * 3, (1,) * 3)
            ground = np.zeros_like(tint)
            pen = tint / tint.max(1, keepdims=True)
        else:  # pale strokes on coloured noise
            ground = rng.uniform(0, 0.7, (n, 3, DEMO_SIDE, DEMO_SIDE))
            pen = colours(n, (0.75,) * 3, (1,) * 3)
        pixels = np.rint(255 * (ground + stroke * (pen - ground))).astype(np.uint8)
        domains[name] = (pixels, digits.target[rows])
    return domains


def rotated_domains(
    benchmark: Benchmark,
    classes: np.ndarray,
    per_class: int,
    seed: int,
    origin: str,
    side: int,
    base: Callable[[np.ndarray, Preprocessing, Path], Decoded],
) -> Dataset:
    """`per_class` random base images at six angles, and as many others as `fresh` test images."""
    rng = np.random.RandomState(seed)
    shuffled = [rng.permutation(np.flatnonzero(classes == label)) for label in np.unique(classes)]
    chosen = np.concatenate([rows[:per_class] for rows in shuffled])
    rows = np.concatenate([chosen, *(rows[per_class : 2 * per_class] for rows in shuffled)])
    splits = [None] * len(chosen) + ["fresh"] * (len(rows) - len(chosen))

    def load(angle: int, preprocessing: Preprocessing, cache_dir: Path) -> Decoded:
        upright = base(rows, preprocessing, cache_dir)
        return Decoded(rotate(upright.pixels, angle), upright.facts)

    domains = {str(a): Domain(str(a), classes[rows].tolist(), splits, partial(load, a)) for a in ANGLES}
    return Dataset(benchmark.name, benchmark, domains, side, origin)
