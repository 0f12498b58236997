"""Benchmarks and users' folders as named domains.

python datasets.py check NAME_OR_FOLDER    counts, class gaps, unreadable files, duplicates, a contact sheet
python datasets.py download NAME           fetch a benchmark into --data-dir
"""

from cli import datasets_main

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    datasets_main(__doc__)

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np

from config import BENCHMARKS
from downloads import ARCHIVES, fetch, find
from folders import ImageFile, fold, normal, scan
from images import Decoded, cached, typical_side
from messages import UserError
from published import TABLES
from storage import digest, file_digest
from synthetic import ANGLES, DEMO_SIDE, demo_domains, rotate

KNOWN_UNREADABLE = ("sketch/dog/n02103406_4068-1.png",)  # in Dassl's copy of PACS
VLCS_NAMES = {"caltech101": "caltech", "voc2007": "pascal", "sun09": "sun"}
DECAF_FILES = ("Caltech101", "LabelMe", "SUN09", "VOC2007")
ROTATED_PER_CLASS = {"rotated_mnist": 100, "rotated_cifar10": 500}


@dataclass(frozen=True)
class Domain:
    """One domain as listed; nothing is decoded until `load(image_size, cache_dir)`."""

    name: str
    classes: Sequence[str]  # of each row
    splits: Sequence[str | None]  # of each row: train, val, test, fresh, or None where the data does not say
    load: Callable[[int, Path], Decoded]
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class Dataset:
    name: str
    domains: dict[str, Domain]
    side: int | None = None  # where all images are known to have one size
    shared_images: bool = False  # row i of every domain shows the same base image
    origin: str = ""  # hash of what a seeded dataset was drawn from
    aliases: dict[str, str] = field(default_factory=dict)

    def domain_named(self, name: str, flag: str) -> str:
        matches = [known for known in self.domains if fold(known) == self.aliases.get(fold(name), fold(name))]
        if name in self.domains or len(matches) == 1:
            return name if name in self.domains else matches[0]
        raise UserError(f"{flag}: {self.name} has no domain '{name}'. Choose from: {', '.join(self.domains)}")

    def side_of(self, names: Sequence[str]) -> int:
        return self.side or typical_side([path for name in names for path in self.domains[name].paths])


def open_dataset(name: str, data_dir: Path, seed: int = 0) -> Dataset:
    """Lists a benchmark or a folder. A benchmark that is missing is downloaded."""
    if name == "demo":
        return _demo()
    if name in ROTATED_PER_CLASS:
        return _rotated_benchmark(name, data_dir, seed)
    if name == "vlcs_decaf":
        return _vlcs_decaf(fetch(name, data_dir))
    if name in ARCHIVES:
        return _image_folder(name, fetch(name, data_dir), VLCS_NAMES if name == "vlcs" else None)
    folder = name.removeprefix("rotated:")
    root = next((path for path in (Path(folder).expanduser(), data_dir / folder) if folder and path.is_dir()), None)
    if root is None:
        raise UserError(f"--dataset: '{folder}' is neither a folder nor one of: {', '.join(BENCHMARKS)}")
    title = normal(root.resolve().name)
    return _image_folder(title, root) if folder == name else _rotated_folder(f"rotated_{title}", root, seed)


def domain_names(name: str, data_dir: Path, download: bool) -> list[str]:
    """Without `download`, a missing benchmark answers with its usual names."""
    if not download and name in BENCHMARKS and name != "demo" and not find(name, data_dir):
        return sorted(next(table.targets for table in TABLES if table.dataset == name))
    return list(open_dataset(name, data_dir).domains)


def _image_folder(name: str, root: Path, aliases: dict[str, str] | None = None) -> Dataset:
    files: dict[str, list[ImageFile]] = defaultdict(list)
    for image in scan(root):
        domain = image.folders[0]
        files[domain if aliases is None else aliases.get(fold(domain), fold(domain))].append(image)
    domains = {}
    for domain, images in sorted(files.items()):
        images.sort(key=lambda image: fold(image.folders[1]))  # `Dog` and `dog` take the same place
        paths = [image.path for image in images]
        classes, splits = [image.folders[1] for image in images], [image.split for image in images]
        domains[domain] = Domain(domain, classes, splits, partial(_load_files, paths, root.resolve() / domain), paths)
    return Dataset(name, domains, aliases=aliases or {})


def _load_files(paths: Sequence[str], owner: Path, size: int, cache_dir: Path) -> Decoded:
    return cached(paths, size, str(owner), cache_dir)


def _hash_rows(array: np.ndarray) -> Decoded:
    return Decoded(array, [hashlib.sha1(row.tobytes(), usedforsecurity=False).hexdigest()[:16] for row in array], {})


def _in_memory(name: str, array: np.ndarray, labels: np.ndarray) -> Domain:
    return Domain(name, [str(label) for label in labels], [None] * len(labels), lambda *_: _hash_rows(array))


@cache
def _demo() -> Dataset:
    return Dataset("demo", {name: _in_memory(name, *data) for name, data in demo_domains().items()}, DEMO_SIDE)


def _vlcs_decaf(root: Path) -> Dataset:
    from scipy.io import loadmat

    domains = {}
    for stem in DECAF_FILES:
        path, name = root / f"{stem}.mat", VLCS_NAMES.get(fold(stem), fold(stem))
        try:
            table = loadmat(str(path))["data"]
            features, labels = table[:, :4096].astype(np.float32), table[:, 4096].astype(int)
        except Exception as error:  # SciPy raises many kinds
            expected = "a MATLAB file whose 'data' has 4,096 features and a label per row"
            raise UserError(f"cannot read {path} ({error}). Expected {expected}.") from error
        domains[name] = _in_memory(name, features, labels)
    return Dataset("vlcs_decaf", dict(sorted(domains.items())), side=1, aliases=VLCS_NAMES)


def _rotated(
    name: str, classes: np.ndarray, per_class: int, seed: int, origin: str, side: int,
    base: Callable[[np.ndarray, int, Path], Decoded],
) -> Dataset:  # fmt: skip
    """`per_class` random base images at six angles, and as many others as `fresh` test images."""
    rng = np.random.RandomState(seed)
    shuffled = [rng.permutation(np.flatnonzero(classes == label)) for label in np.unique(classes)]
    chosen = np.concatenate([rows[:per_class] for rows in shuffled])
    rows = np.concatenate([chosen, *(rows[per_class : 2 * per_class] for rows in shuffled)])
    splits = [None] * len(chosen) + ["fresh"] * (len(rows) - len(chosen))

    def load(angle: int, size: int, cache_dir: Path) -> Decoded:
        upright = base(rows, size, cache_dir)
        return Decoded(rotate(upright.pixels, angle), upright.hashes, upright.errors)

    domains = {str(a): Domain(str(a), classes[rows].tolist(), splits, partial(load, a)) for a in ANGLES}
    return Dataset(name, domains, side, shared_images=True, origin=origin, aliases={f"m{a}": str(a) for a in ANGLES})


def _rotated_benchmark(name: str, data_dir: Path, seed: int) -> Dataset:
    images, classes, origin = _read_torchvision(name, fetch(name, data_dir))
    per_class, side = ROTATED_PER_CLASS[name], images.shape[-1]
    return _rotated(name, classes, per_class, seed, origin, side, lambda rows, *_: _hash_rows(images[rows]))


@cache
def _read_torchvision(name: str, folder: Path) -> tuple[np.ndarray, np.ndarray, str]:
    from torchvision.datasets import CIFAR10, MNIST

    try:
        if name == "rotated_mnist":
            mnist = MNIST(folder.parents[1])
            images, classes = mnist.data.numpy()[:, None], mnist.targets.numpy().astype(str)
        else:
            cifar = CIFAR10(folder.parent)
            images, classes = cifar.data.transpose(0, 3, 1, 2), np.array(cifar.classes)[cifar.targets]
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(f"{folder} is incomplete or damaged ({error}). Delete it to download it again.") from error
    return images, classes, hashlib.sha256(images.tobytes() + classes.tobytes()).hexdigest()[:16]


def _rotated_folder(name: str, root: Path, seed: int) -> Dataset:
    images = scan(root, depth=1)
    paths, classes = [image.path for image in images], np.array([image.folders[0] for image in images])
    side = typical_side(paths)

    def base(rows: np.ndarray, size: int, cache_dir: Path) -> Decoded:
        whole = _load_files(paths, root.resolve(), min(size, side), cache_dir)
        if whole.errors:
            listed = "".join(f"\n  {paths[row]}: {reason}" for row, reason in whole.errors.items())
            raise UserError(f"remove or replace the unreadable image(s):{listed}")
        return Decoded(whole.pixels[rows], [whole.hashes[row] for row in rows], {})

    origin = digest([(image.folders[0], file_digest(Path(image.path))) for image in images])
    return _rotated(name, classes, ROTATED_PER_CLASS["rotated_cifar10"], seed, origin, side, base)
