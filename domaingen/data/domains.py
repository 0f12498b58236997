"""A dataset as named domains, and the record that says how a benchmark is read and split."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from domaingen.data.cache import cached
from domaingen.data.downloads import Download
from domaingen.data.folders import ImageFile, fold
from domaingen.data.images import Decoded, Facts, Preprocessing, short_hash, typical_side
from domaingen.data.layout import scan
from domaingen.data.viewing import FAITHFUL, PLAIN
from domaingen.errors import UserError
from domaingen.options import Options

OWN_COPY = " (own copy)"


@dataclass(frozen=True)
class Domain:
    """One domain as listed; nothing is decoded until `load`."""

    name: str
    classes: Sequence[str]  # of each row
    splits: Sequence[str | None]  # of each row: train, val, test, fresh, or None where the data does not say
    generate: Callable[[Preprocessing, Path], Decoded] | None = None  # unless it is made of files
    paths: Sequence[str] = ()
    groups: Sequence[str] = ()
    owner: str = ""  # names its cache

    def load(self, preprocessing: Preprocessing, cache_dir: Path) -> Decoded:
        return (
            self.generate(preprocessing, cache_dir)
            if self.generate
            else cached(self.paths, self.owner, preprocessing, cache_dir)
        )

    def sample(self, at_most: int | None) -> "Domain":
        """An equal share for each class, at even intervals. Rare classes stay whole."""
        if not at_most or len(self.classes) <= at_most:
            return self
        _, labels = np.unique(np.array(self.classes), return_inverse=True)
        by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        share = max(5, at_most // len(by_class))
        rows = np.sort(np.concatenate([own[evenly(len(own), share)] for own in by_class]))

        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[row] for row in rows] if values else []

        generate = self.generate and (lambda *given: self.load(*given).take(rows))
        owner = f"{self.owner} ({at_most})"
        return Domain(
            self.name, pick(self.classes), pick(self.splits), generate, pick(self.paths), pick(self.groups), owner
        )


def evenly(count: int, at_most: int) -> np.ndarray:
    return np.linspace(0, count, min(at_most, count), endpoint=False).astype(int)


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
    has_cut_jpegs: bool = False  # which other projects read as far as they go

    @property
    def is_own(self) -> bool:
        """A user's images are guarded against leaks and imbalance; a benchmark keeps its published protocol."""
        return "own" in self.traits

    def preprocessing(self, options: Options) -> Preprocessing:
        viewer = FAITHFUL if self.is_own else PLAIN
        return Preprocessing(options.image_size, 3, options.interpolation, options.pad, viewer, self.has_cut_jpegs)


@dataclass(frozen=True)
class Dataset:
    name: str
    benchmark: Benchmark
    domains: dict[str, Domain]
    side: int | None = None  # where all images are known to have one size
    origin: str = ""  # hash of what a seeded dataset was drawn from
    grouped_by: str = ""  # what its groups come from, if it has any
    # The runs of one command share what they have found out about it, and the last few tasks that they have loaded.
    facts: dict[Any, Any] = field(default_factory=dict)
    tasks: dict[Any, Any] = field(default_factory=dict)

    @property
    def shared_images(self) -> bool:
        """Whether row i of every domain shows the same base image."""
        return "rotated" in self.benchmark.traits

    @property
    def has_files(self) -> bool:
        """Whether its pixels are decoded from image files, and do not come as arrays."""
        is_rotated_folder = self.shared_images and not self.benchmark.download
        return is_rotated_folder or any(domain.paths for domain in self.domains.values())

    def domain_named(self, name: str, flag: str) -> str:
        matches = [known for known in self.domains if fold(known) == self.benchmark.aliases.get(fold(name), fold(name))]
        if name in self.domains or len(matches) == 1:
            return name if name in self.domains else matches[0]
        raise UserError(f"{flag}: {self.name} has no domain '{name}'. Choose from: {', '.join(self.domains)}")

    def with_groups(self, origin: str, per_domain: bool) -> "Dataset":
        """Records what its groups come from. With `per_domain`, one name in two domains is two groups."""
        if not any(any(domain.groups) for domain in self.domains.values()):
            return self
        if not per_domain:
            return replace(self, grouped_by=origin)
        domains = {
            name: replace(domain, groups=[group and f"{name}/{group}" for group in domain.groups])
            for name, domain in self.domains.items()
        }
        return replace(self, domains=domains, grouped_by=f"{origin} per domain")

    def sources_of(self, options: Options) -> list[str]:
        return list(options.sources) or [name for name in self.domains if name != options.target]

    def side_of(self, names: Sequence[str]) -> int:
        """The typical size of these domains' images, in pixels."""
        key = ("side", *names)
        if key not in self.facts:
            self.facts[key] = self.side or typical_side(self.paths_of(names))
        return self.facts[key]

    def paths_of(self, names: Sequence[str]) -> list[str]:
        return [path for name in names for path in self.domains[name].paths]


def image_folder(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    return of_files(benchmark, scan(root), root)


def of_files(benchmark: Benchmark, listed: Iterable[ImageFile], origin: Path) -> Dataset:
    files: dict[str, list[ImageFile]] = defaultdict(list)
    for image in listed:
        domain = image.folders[0]
        files[benchmark.aliases.get(fold(domain), fold(domain)) if benchmark.aliases else domain].append(image)
    domains = {}
    for name, images in sorted(files.items()):
        images.sort(key=lambda image: fold(image.folders[1]))  # `Dog` and `dog` take the same place
        classes = [image.folders[1] for image in images]
        splits = [image.split for image in images]
        paths = [image.path for image in images]
        groups = [image.group for image in images]
        domains[name] = Domain(name, classes, splits, None, paths, groups, f"{origin.resolve()}/{name}")
    return Dataset(benchmark.name, benchmark, domains)


def hash_rows(array: np.ndarray) -> Decoded:
    return Decoded(array, [Facts(short_hash(row.tobytes())) for row in array])


def in_memory(name: str, array: np.ndarray, labels: np.ndarray) -> Domain:
    return Domain(name, [str(label) for label in labels], [None] * len(labels), lambda *_: hash_rows(array))
