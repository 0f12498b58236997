"""Keeps what training has seen out of the validation and test sets of a user's own images.

The two errors of such a guard differ in cost. Keeping look-alikes on one side of a drawn split costs little, so that is
done generously. Taking an image out of a given validation or test set changes the answer, so that needs evidence.
"""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np

from domaingen.data import copies
from domaingen.data.copies import LINK, Thumbnails, classes_look_alike, find_links, thumbnails_of
from domaingen.data.domains import Domain
from domaingen.data.folders import fold
from domaingen.data.images import Preprocessing
from domaingen.fingerprint import cache_key
from domaingen.storage import DAMAGED_ARRAYS, atomic_write, digest

# Images are compared at one size, so that a run's own image size never changes its splits.
PREPROCESSING = Preprocessing(2 * copies.SIDE)
MAX_BLOCKS = 8
# Tools that export augmented images keep the original's name in each: shot_jpg.rf.HASH.jpg, or shot_aug2.jpg.
EXPORTED_NAME = re.compile(r"(.+?)[._](?:jpe?g|png|bmp|tiff?|webp)[._-].+")
AUGMENTED_NAME = re.compile(r"(.+?)[ _-]+(?:aug|flip|rot|mirror|copy).*")


class Block:
    """One or more domains, whose images are numbered one after the other. What it finds is cached on disk."""

    def __init__(self, domains: Sequence[Domain], cache_dir: Path) -> None:
        decoded = [domain.load(PREPROCESSING, cache_dir) for domain in domains]
        self.pixels = [images.pixels for images in decoded]
        self.hashes = [picture for images in decoded for picture in images.hashes]
        self.classes = [fold(name) for domain in domains for name in domain.classes]
        self.key = digest([self.hashes, cache_key(Preprocessing.__module__, "data/copies.py", "data/leaks.py")])
        self.folder = cache_dir / "look-alikes"

    @cached_property
    def thumbnails(self) -> Thumbnails:
        return thumbnails_of(self.pixels, self.hashes)

    def links_to(self, other: "Block") -> np.ndarray:
        key = [self.key, other.key, self is other]
        return self._cached(key, lambda: find_links(self.thumbnails, other.thumbnails))

    def classes_look_alike(self) -> bool:
        key = [self.key, self.classes]
        return bool(self._cached(key, lambda: np.array(classes_look_alike(self.thumbnails, np.array(self.classes)))))

    def _cached(self, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self.folder / f"{digest(key)}.npz"
        with suppress(*DAMAGED_ARRAYS), path.open("rb") as file:
            return np.load(file)["found"]
        found = compute()
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            np.savez(file, found=found)
        return found


class Guard:
    """What links the sources' images, which are numbered one after the other. It is never given the target's labels."""

    def __init__(self, sources: Sequence[Domain], cache_dir: Path) -> None:
        self.sources = sources
        self.cache_dir = cache_dir
        # Each pair of domains is compared once, whatever the target. Many domains share blocks, to keep the pairs few.
        shares = np.array_split(np.arange(len(sources)), min(len(sources), MAX_BLOCKS))
        self.blocks = [Block([sources[i] for i in share.tolist()], cache_dir) for share in shares]
        self.starts = np.cumsum([0, *(len(block.hashes) for block in self.blocks)])
        self.hashes = [picture for block in self.blocks for picture in block.hashes]
        self.paths = [path for domain in sources for path in domain.paths]
        self.groups = [group for domain in sources for group in domain.groups]
        self.strata = [(domain.name, fold(name)) for domain in sources for name in domain.classes]
        self.trusts_closeness = not any(block.classes_look_alike() for block in self.blocks)

    @cached_property
    def links(self) -> np.ndarray:
        found = []
        for i, j in combinations_with_replacement(range(len(self.blocks)), 2):
            links = self.blocks[i].links_to(self.blocks[j])
            links["row"] += self.starts[i]
            links["other"] += self.starts[j]
            found.append(links)
        return np.concatenate(found)

    def originals(self, *patterns: re.Pattern[str]) -> list[Hashable]:
        """For each image whose name has one of these patterns, its domain, its class and its original's name."""
        keys: list[Hashable] = []
        for path, stratum in zip(self.paths, self.strata, strict=True):
            stem = os.path.splitext(os.path.basename(path))[0].lower()
            match = next(filter(None, (pattern.fullmatch(stem) for pattern in patterns)), None)
            keys.append(match and (stratum, match[1]))
        return keys

    def components(self, *link_sets: np.ndarray) -> np.ndarray:
        """A number for each image, shared by all those that these links connect."""
        from scipy.sparse import coo_array  # slow to import
        from scipy.sparse.csgraph import connected_components

        links = np.concatenate(link_sets)
        graph = coo_array((np.ones(len(links)), (links["row"], links["other"])), (len(self.paths),) * 2)
        return connected_components(graph, directed=False)[1]

    def clusters(self) -> np.ndarray:
        """A number for each image. A drawn split keeps the images of one number on one side."""
        certain = np.concatenate([equal_keys(self.hashes), equal_keys(self.groups)])
        exported = self.originals(EXPORTED_NAME, AUGMENTED_NAME)
        if any(exported):  # the originals may be there too, under their plain names
            named = set(exported)
            plain = self.originals(re.compile("(.+)"))
            exported = [key or (own if own in named else None) for key, own in zip(exported, plain, strict=True)]
        by_name = equal_keys(exported)
        _, strata = np.unique(np.array(self.strata), axis=0, return_inverse=True)

        # A cluster with most of a class in it leaves too little to validate on, and is more likely a scene than a
        # picture. It loses its weaker links first, and then all of them.
        links = np.concatenate([self.links, by_name])
        for survives in (lambda links: links["stands_out"], lambda links: False):
            too_large = holds_most_of_its_classes(self.components(certain, links), strata.ravel())
            links = links[~too_large[links["row"]] | survives(links)]
        return self.components(certain, links)

    def seen_by_training(self, is_training: np.ndarray, is_validation: np.ndarray) -> dict[int, str]:
        """Why training has seen each of these validation images, if it has."""
        identical = equal_keys(self.hashes)
        near = self.links[self.links["is_copy"] & self.trusts_closeness]
        exported = equal_keys(self.originals(EXPORTED_NAME))
        reasons: dict[int, str] = {}
        for reason, keys in (
            ("identical to", self.hashes),
            ("in the same group as", self.groups),
            ("a copy of", [number + 1 for number in self.components(identical, near, exported).tolist()]),
        ):
            trained = first_rows(keys, np.flatnonzero(is_training).tolist())
            for row in np.flatnonzero(is_validation).tolist():
                if keys[row] in trained:
                    reasons.setdefault(row, f"{reason} {self.paths[trained[keys[row]]]}")
        return reasons

    def seen_in_sources(self, target: Domain, is_used: np.ndarray) -> dict[int, str]:
        """Why each image of the target is known from the source images that are used, if it is."""
        block = Block([target], self.cache_dir)
        used = np.flatnonzero(is_used).tolist()
        used_pictures = first_rows(self.hashes, used)
        used_groups = first_rows(self.groups, used)
        originals: dict[str, int] = {}  # by the hash of a target image
        for source, start in zip(self.blocks, self.starts, strict=False) if self.trusts_closeness else ():
            links = block.links_to(source)
            for row, other, *_ in links[links["is_copy"]].tolist():
                if self.hashes[start + other] in used_pictures:
                    originals.setdefault(block.hashes[row], used_pictures[self.hashes[start + other]])
        reasons = {}
        for row, (picture, group) in enumerate(zip(block.hashes, target.groups, strict=True)):
            if picture in used_pictures:
                reasons[row] = f"identical to {self.paths[used_pictures[picture]]}"
            elif group in used_groups:
                reasons[row] = f"in the same group as {self.paths[used_groups[group]]}"
            elif picture in originals:
                reasons[row] = f"a copy of {self.paths[originals[picture]]}"
        return reasons


def first_rows(keys: Sequence[Hashable], rows: Iterable[int]) -> dict[Hashable, int]:
    """The first of `rows` that has each key. An empty key is none."""
    first: dict[Hashable, int] = {}
    for row in rows:
        if keys[row]:
            first.setdefault(keys[row], row)
    return first


def equal_keys(keys: Sequence[Hashable]) -> np.ndarray:
    """A LINK from each row to the first that has its key."""
    first = first_rows(keys, range(len(keys)))
    links = ((row, first[key], True, True) for row, key in enumerate(keys) if key and first[key] != row)
    return np.fromiter(links, LINK)


def holds_most_of_its_classes(clusters: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """For each image, whether its cluster holds over half of its members' classes, on average over the members."""
    _, cell, together = np.unique(clusters * (strata.max() + 1) + strata, return_inverse=True, return_counts=True)
    shares = together[cell] / np.bincount(strata)[strata]
    return (np.bincount(clusters, shares) / np.bincount(clusters))[clusters] > 0.5
