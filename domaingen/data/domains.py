"""A dataset as named domains, and the record that says how a benchmark is read and split."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from domaingen.data.downloads import Download
from domaingen.data.folders import ImageFile, fold, scan
from domaingen.data.images import Decoded, cached, typical_side
from domaingen.errors import UserError


@dataclass(frozen=True)
class Domain:
    """One domain as listed; nothing is decoded until `load(image_size, cache_dir)`."""

    name: str
    classes: Sequence[str]  # of each row
    splits: Sequence[str | None]  # of each row: train, val, test, fresh, or None where the data does not say
    load: Callable[[int, Path], Decoded]
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class Benchmark:
    """All that is known of a dataset before it is read. The defaults are those of a user's own images."""

    name: str
    read: Callable[["Benchmark", Path, int], "Dataset"]  # from its folder and the seed
    domains: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of the domains
    download: Download | None = None
    traits: tuple[str, ...] = ()  # presets are chosen by these: see training/presets.py
    backbone: str = ""  # the one that ER's paper trains on it
    val_fraction: float = 0.2  # where it has no split of its own
    tests_on_val: bool = False  # the part that validates a source is also all that tests a target
    known_unreadable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    name: str
    benchmark: Benchmark
    domains: dict[str, Domain]
    side: int | None = None  # where all images are known to have one size
    origin: str = ""  # hash of what a seeded dataset was drawn from

    @property
    def shared_images(self) -> bool:
        """Whether row i of every domain shows the same base image."""
        return "rotated" in self.benchmark.traits

    def domain_named(self, name: str, flag: str) -> str:
        matches = [known for known in self.domains if fold(known) == self.benchmark.aliases.get(fold(name), fold(name))]
        if name in self.domains or len(matches) == 1:
            return name if name in self.domains else matches[0]
        raise UserError(f"{flag}: {self.name} has no domain '{name}'. Choose from: {', '.join(self.domains)}")

    def side_of(self, names: Sequence[str]) -> int:
        return self.side or typical_side([path for name in names for path in self.domains[name].paths])


def image_folder(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    files: dict[str, list[ImageFile]] = defaultdict(list)
    for image in scan(root):
        domain = image.folders[0]
        files[benchmark.aliases.get(fold(domain), fold(domain)) if benchmark.aliases else domain].append(image)
    domains = {}
    for domain, images in sorted(files.items()):
        images.sort(key=lambda image: fold(image.folders[1]))  # `Dog` and `dog` take the same place
        paths = [image.path for image in images]
        classes, splits = [image.folders[1] for image in images], [image.split for image in images]
        domains[domain] = Domain(domain, classes, splits, partial(cached, paths, str(root.resolve() / domain)), paths)
    return Dataset(benchmark.name, benchmark, domains)


def hash_rows(array: np.ndarray) -> Decoded:
    return Decoded(array, [hashlib.sha1(row.tobytes(), usedforsecurity=False).hexdigest()[:16] for row in array], {})


def in_memory(name: str, array: np.ndarray, labels: np.ndarray) -> Domain:
    return Domain(name, [str(label) for label in labels], [None] * len(labels), lambda *_: hash_rows(array))
