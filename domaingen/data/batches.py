"""Splits to batches on the training device."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from domaingen.data.augment import augment, choose, restyle
from domaingen.data.camera import retake
from domaingen.data.splits import Split, equal_class_weights
from domaingen.hardware import free_memory, upload
from domaingen.options import Options

RESIDENT_SHARE = 0.25  # of a GPU's free memory; a larger set stays in its memory-mapped cache


class Batch(NamedTuple):
    x: Tensor  # (N, C, H, W) pixels
    y: Tensor  # (N,) classes
    d: Tensor  # (N,) source domains


class Sources(Protocol):
    """Training batches: all that a method sees of the data."""

    def from_each(self, domains: Iterable[int]) -> Batch:
        """`batch_size` images from each of these domains, one domain after the other."""

    def pooled(self) -> Batch:
        """`batch_size` images from all the sources together."""


class Pool:
    """Several splits as one set, numbered one after the other."""

    def __init__(self, splits: Sequence[Split], device: torch.device) -> None:
        self.splits = splits
        self.device = device
        self.rows = np.concatenate([split.rows for split in splits])
        self.labels = np.concatenate([split.labels for split in splits])
        self.domains = np.repeat(np.arange(len(splits)), [len(split) for split in splits])
        self.shape = splits[0].pixels.shape[1:]
        self.dtype = splits[0].pixels.dtype
        self.resident: Tensor | None = None
        size = len(self) * prod(self.shape) * self.dtype.itemsize
        if device.type == "cuda" and 0 < size < RESIDENT_SHARE * free_memory(device):
            self.move_to_device()

    def __len__(self) -> int:
        return len(self.rows)

    def move_to_device(self) -> None:
        self.resident = torch.cat([batch.x for batch in self.in_order(1024)])

    def gather(self, index: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(index), *self.shape), self.dtype)
        rows = self.rows[index]
        domains = self.domains[index]
        for domain, split in enumerate(self.splits):
            here = domains == domain
            pixels[here] = split.pixels[rows[here]]
        return pixels

    def take(self, index: np.ndarray) -> Batch:
        on_device, y, d = upload(np.stack([index, self.labels[index], self.domains[index]]), self.device)
        if self.resident is None:
            return Batch(upload(self.gather(index), self.device), y, d)
        return Batch(self.resident.index_select(0, on_device), y, d)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self), batch_size):
            yield self.take(np.arange(start, min(start + batch_size, len(self))))


class Shuffle:
    """Endless shuffled passes over a range. Its whole state is `position`, so it resumes exactly."""

    def __init__(self, start: int, size: int, seed: Sequence[int], weights: np.ndarray | None = None) -> None:
        self.start = start
        self.size = size
        self.seed = seed
        self.weights = weights
        self.position = 0
        self._pass = -1
        self._order = np.empty(0, np.int64)

    def order_of(self, number: int) -> np.ndarray:
        """With weights, a pass has each row as often as its weight asks, rounded up or down."""
        rng = np.random.default_rng([*self.seed, number])
        order = rng.permutation(self.size)
        if self.weights is None:
            return order
        reach = np.cumsum(self.weights[order])
        marks = (np.arange(self.size) + rng.random()) * (reach[-1] / self.size)
        return rng.permutation(order[np.searchsorted(reach[:-1], marks)])

    def take(self, count: int) -> np.ndarray:
        parts = []
        while count:
            number, offset = divmod(self.position, self.size)
            if number != self._pass:
                self._pass = number
                self._order = self.order_of(number)
            parts.append(self._order[offset : offset + count])
            self.position = self.position + len(parts[-1])
            count = count - len(parts[-1])
        return self.start + np.concatenate(parts)


class Sampler:
    """Draws `Sources`' batches from the training splits, with the papers' augmentation."""

    def __init__(self, splits: Sequence[Split], options: Options, device: torch.device) -> None:
        self.pool = Pool(splits, device)
        self.options = options
        self.are_images = len(self.pool.shape) == 3
        self.sizes = [len(split) for split in splits]
        ranges = [(sum(self.sizes[:i]), size) for i, size in enumerate(self.sizes)] + [(0, len(self.pool))]
        weights = equal_class_weights(self.pool.labels)
        self.shuffles = [
            Shuffle(start, size, (options.seed, 1 + i), weights[start : start + size] if options.balance else None)
            for i, (start, size) in enumerate(ranges)
        ]

    def steps_per_epoch(self, pooled: bool) -> int:
        return ceil((len(self.pool) if pooled else max(self.sizes)) / self.options.batch_size)

    def from_each(self, domains: Iterable[int]) -> Batch:
        return self._prepare(np.concatenate([self.shuffles[i].take(self.options.batch_size) for i in domains]))

    def pooled(self) -> Batch:
        return self._prepare(self.shuffles[-1].take(self.options.batch_size))

    def preview(self, per_domain: int) -> Batch:
        """Images as training sees them; it leaves the training batches as they are."""
        return self._prepare(
            np.concatenate([Shuffle(s.start, s.size, s.seed).take(per_domain) for s in self.shuffles[:-1]])
        )

    def _prepare(self, index: np.ndarray) -> Batch:
        batch = self.pool.take(index)
        if not (self.are_images and (self.options.augment or self.options.vary_camera)):
            return batch
        x = batch.x
        rng = np.random.default_rng([self.options.seed, 0, sum(self.positions)])
        if self.options.augment:
            x = augment(x, choose(rng, len(index), x.shape[-1], self.options))
        if self.options.vary_camera:  # every other image, which is a random half of each source
            x = x.float()
            x[::2] = retake(x[::2], rng)
        return batch._replace(x=x)

    @property
    def positions(self) -> list[int]:
        return [shuffle.position for shuffle in self.shuffles]

    @positions.setter
    def positions(self, positions: list[int]) -> None:
        for shuffle, position in zip(self.shuffles, positions, strict=True):
            shuffle.position = position


@dataclass(frozen=True)
class Restyled:
    """`Sources` whose images are restyled. Precomputed features pass as they are."""

    sources: Sources
    options: Options

    def from_each(self, domains: Iterable[int]) -> Batch:
        return self.apply(self.sources.from_each(domains))

    def pooled(self) -> Batch:
        return self.apply(self.sources.pooled())

    def apply(self, batch: Batch) -> Batch:
        if batch.x.ndim == 4:
            return batch._replace(x=restyle(batch.x, self.options))
        return batch
