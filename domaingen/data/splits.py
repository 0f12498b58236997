"""Which rows of each domain train, validate and test."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from domaingen.data.domains import Benchmark, Dataset, Domain, evenly
from domaingen.data.folders import fold
from domaingen.options import Options


@dataclass(frozen=True)
class Split:
    """Some rows of one domain."""

    domain: str
    pixels: np.ndarray  # the whole domain, usually memory-mapped
    rows: np.ndarray
    labels: np.ndarray  # of `rows`
    hashes: Sequence[str] = ()  # of the whole domain's pictures

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, at_most: int) -> "Split":
        """Rows at even intervals, and so from all classes."""
        kept = evenly(len(self), at_most)
        return replace(self, rows=self.rows[kept], labels=self.labels[kept])


@dataclass(frozen=True)
class SourceData:
    """All that training and selection may see. The lists have one split for each source."""

    classes: list[str]
    train: list[Split]
    val: list[Split]

    def map(self, convert: Callable[[Split], Split]) -> "SourceData":
        return SourceData(self.classes, list(map(convert, self.train)), list(map(convert, self.val)))


def count(splits: Iterable[Split]) -> int:
    return sum(map(len, splits))


def labels_of(splits: Iterable[Split]) -> np.ndarray:
    return np.concatenate([split.labels for split in splits])


def given_parts(benchmark: Benchmark, domain: Domain, skipped: Iterable[int] = ()) -> np.ndarray:
    """For each row: train, val, test, fresh or skipped, as far as the data says."""
    parts = np.array([split or "train" for split in domain.splits], dtype="U8")
    parts[list(skipped)] = "skipped"
    if benchmark.tests_on_val and "test" in parts:
        return np.select([parts == "val", parts == "test"], ["train", "val"], parts)
    return parts


def draw_validation(
    dataset: Dataset,
    domains: Sequence[Domain],
    given: Sequence[np.ndarray],
    options: Options,
    clusters: np.ndarray | None = None,
) -> list[np.ndarray]:
    """`given`, with a share of each class held out in the domains that have no validation set.

    `clusters` numbers the rows of all the domains in turn. A cluster is held out whole, or not at all.
    """
    parts, starts = np.concatenate(given), np.cumsum([0, *map(len, given)])
    clusters = np.arange(len(parts)) if clusters is None else clusters
    strata: list[np.ndarray] = []  # the training rows of one class of one domain, shuffled
    for domain, own, start in zip(domains, given, starts, strict=False):
        rng = np.random.RandomState([options.seed, 0 if dataset.shared_images else zlib.crc32(domain.name.encode())])
        by_class = defaultdict(list)
        for row in np.flatnonzero(own == "train").tolist() if "val" not in own and options.val_fraction else ():
            by_class[fold(domain.classes[row])].append(start + row)
        strata += [rng.permutation(rows) for _, rows in sorted(by_class.items())]

    members: dict[int, list[tuple[int, int]]] = defaultdict(list)  # of each cluster: the row and its stratum
    for i, rows in enumerate(strata):
        for row, cluster in zip(rows.tolist(), clusters[rows].tolist(), strict=True):
            members[cluster].append((row, i))
    training, held = np.bincount(clusters[parts == "train"], minlength=len(parts)), [0] * len(strata)
    for i, rows in enumerate(strata):
        wanted = max(1, round(options.val_fraction * len(rows)))
        shares = Counter(clusters[rows].tolist())
        for cluster in sorted(shares, key=lambda cluster: shares[cluster] > 2 * wanted):  # the largest come last
            if held[i] >= wanted or (held[i] and shares[cluster] > 2 * wanted):
                break
            taken = Counter(stratum for _, stratum in members[cluster])
            can_move = len(members[cluster]) == training[cluster]
            if can_move and all(held[j] + n < len(strata[j]) for j, n in taken.items()):  # each class still trains
                for row, j in members.pop(cluster):
                    parts[row], held[j] = "val", held[j] + 1
    return np.split(parts, starts[1:-1])


def equal_class_weights(labels: np.ndarray) -> np.ndarray:
    """For each image. Every class has the same sum, and their mean is 1."""
    counts = np.bincount(labels)
    return len(labels) / np.count_nonzero(counts) / counts[labels]
