"""Which rows of each domain train, validate and test."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from domaingen.data.domains import Benchmark, Dataset, Domain, evenly
from domaingen.data.folders import fold
from domaingen.options import FOLDS, Options


@dataclass(frozen=True)
class Split:
    """Some rows of one domain."""

    domain: str
    pixels: np.ndarray  # the whole domain, usually memory-mapped
    rows: np.ndarray
    labels: np.ndarray  # of `rows`
    hashes: Sequence[str] = ()  # of the whole domain's pictures
    paths: Sequence[str] = ()  # of the whole domain's files

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, at_most: int) -> "Split":
        """Rows at even intervals, and so from all classes."""
        return self.take(evenly(len(self), at_most))

    def sample_each_class(self, at_most: int) -> "Split":
        by_class = [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]
        return self.take(np.concatenate([places[evenly(len(places), at_most)] for places in by_class]))

    def take(self, places: np.ndarray) -> "Split":
        return replace(self, rows=self.rows[places], labels=self.labels[places])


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
    parts = np.concatenate(given)
    starts = np.cumsum([0, *map(len, given)])
    if clusters is None:
        clusters = np.arange(len(parts))
    if options.fold:
        if dataset.shared_images:
            clusters = np.concatenate([np.arange(len(own)) for own in given])
        classes = np.array([fold(name) for domain in domains for name in domain.classes])
        return np.split(with_fold(parts, classes, clusters, options), starts[1:-1])
    strata: list[np.ndarray] = []  # each is the training rows of one class of one domain, shuffled
    for domain, own, start in zip(domains, given, starts, strict=False):
        if "val" in own or not options.val_fraction:
            continue
        by_class = defaultdict(list)
        for row in np.flatnonzero(own == "train").tolist():
            by_class[fold(domain.classes[row])].append(start + row)
        rng = random_for(dataset, domain, options.seed)
        strata += [rng.permutation(rows) for _, rows in sorted(by_class.items())]

    members: dict[int, list[tuple[int, int]]] = defaultdict(list)  # of each cluster: a row and its stratum
    for stratum, rows in enumerate(strata):
        for row, cluster in zip(rows.tolist(), clusters[rows].tolist(), strict=True):
            members[cluster].append((row, stratum))
    training_rows = np.bincount(clusters[parts == "train"], minlength=len(parts))  # of each cluster
    held_out = [0] * len(strata)
    for stratum, rows in enumerate(strata):
        wanted = max(1, round(options.val_fraction * len(rows)))
        sizes = Counter(clusters[rows].tolist())
        oversized = {cluster for cluster, size in sizes.items() if size > 2 * wanted}
        for cluster in sorted(sizes, key=oversized.__contains__):  # those are taken only if there is nothing else
            if held_out[stratum] >= wanted or (held_out[stratum] and cluster in oversized):
                break
            taken = Counter(other for _, other in members[cluster])
            can_move_whole = len(members[cluster]) == training_rows[cluster]
            leaves_some_to_train = all(held_out[other] + n < len(strata[other]) for other, n in taken.items())
            if can_move_whole and leaves_some_to_train:
                for row, other in members.pop(cluster):
                    parts[row] = "val"
                    held_out[other] += 1
    return np.split(parts, starts[1:-1])


def random_for(dataset: Dataset, domain: Domain, seed: int) -> np.random.RandomState:
    """A rotated set holds out the same base images at every angle."""
    return np.random.RandomState([seed, 0 if dataset.shared_images else zlib.crc32(domain.name.encode())])


def resplit(dataset: Dataset, domain: Domain, given: np.ndarray, options: Options) -> np.ndarray:
    """DomainBed's split: a random share of the domain is held out, whatever its classes and its lists."""
    rows = random_for(dataset, domain, options.seed).permutation(np.flatnonzero(~np.isin(given, ("skipped", "fresh"))))
    parts = given.copy()
    parts[rows] = "train"
    parts[rows[: int(options.val_fraction * len(rows))]] = "val"
    return parts


def with_fold(parts: np.ndarray, classes: np.ndarray, clusters: np.ndarray, options: Options) -> np.ndarray:
    """Deals the clusters out to the folds, class by class. One fold validates, and the others train."""
    rows = np.flatnonzero(np.isin(parts, ("train", "val")))
    classes = classes[rows]
    _, first_rows, cluster_of = np.unique(clusters[rows], return_index=True, return_inverse=True)
    order = np.lexsort((np.random.RandomState(options.seed).rand(len(first_rows)), classes[first_rows]))
    is_held_out = np.argsort(order)[cluster_of] % FOLDS == options.fold - 1
    # A class must keep something to train on.
    needed = cluster_of[~np.isin(classes, classes[~is_held_out])]
    parts[rows] = np.where(is_held_out & ~np.isin(cluster_of, needed), "val", "train")
    return parts


def equal_class_weights(labels: np.ndarray) -> np.ndarray:
    """For each image. Every class has the same sum, and their mean is 1."""
    counts = np.bincount(labels)
    return len(labels) / np.count_nonzero(counts) / counts[labels]
