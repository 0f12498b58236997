"""Finds images that show the same picture, from their pixels alone.

Images are compared as standardised grey thumbnails, so brightness and contrast do not matter, and in each of the eight
ways to mirror or turn a square. A distance is judged against the typical distance to other images of the set, because
digits or machine parts are all far closer to each other than photographs are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from domaingen.data.domains import evenly

SIDE = 16
FREQUENCIES = 5  # along each axis; the search tree sees only these
NEIGHBOURS = 8
CHUNK = 2048
MIN_CONTRAST = 0.5  # in grey levels; a flatter image has no picture to compare
REFERENCE_IMAGES = 128

# These are shares of the typical distance.
COPY = 0.1
FAINT_COPY = 0.45  # if the pixels also differ by no more than JPEG or a sensor's noise makes them
LOOK_ALIKE = 0.5

EDITED_COPY = 0.2  # as a share of the distance to its other neighbours; clipped highlights and resizing go this far
NOISE_LEVELS = 2.0
GREY = 0.01
SAME_TINT = 0.06
VERY_CLOSE = 0.1  # a distance that is small in any set: a correlation of 0.995

LINK = np.dtype([("row", np.int64), ("other", np.int64), ("is_copy", bool), ("stands_out", bool)])


class Thumbnails(NamedTuple):
    pictures: np.ndarray  # (N, SIDE * SIDE), each with mean 0 and length 1
    contrast: np.ndarray  # (N,) their standard deviations before that, in grey levels
    tint: np.ndarray  # (N, 3) the shares of red, green and blue in each image
    rows: np.ndarray  # (N,) where each stood among the images that were given


def thumbnails_of(domains: Sequence[np.ndarray], hashes: Sequence[str]) -> Thumbnails:
    """From each domain's (N, 3, 2 * SIDE, 2 * SIDE) pixels. Of identical images only the first is kept."""
    luma = np.array([0.299, 0.587, 0.114], np.float32)
    parts = []
    colours = []
    for pixels in domains:
        for start in range(0, len(pixels), CHUNK):
            chunk = pixels[start : start + CHUNK].astype(np.float32)
            colours.append(chunk.mean((2, 3)))
            grey = np.einsum("c,nchw->nhw", luma, chunk)
            grey = grey[:, ::2] + grey[:, 1::2]
            grey = grey[:, :, ::2] + grey[:, :, 1::2]
            parts.append(grey.reshape(-1, SIDE * SIDE) / 4)
    pictures = np.concatenate(parts)
    pictures -= pictures.mean(1, keepdims=True)
    contrast = np.linalg.norm(pictures, axis=1) / SIDE
    _, firsts = np.unique(np.array(hashes), return_index=True)
    rows = np.sort(firsts[contrast[firsts] >= MIN_CONTRAST])
    colour = np.concatenate(colours)[rows]
    tint = colour / colour.sum(1, keepdims=True)
    return Thumbnails(pictures[rows] / (SIDE * contrast[rows, None]), contrast[rows], tint, rows)


def tints_agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One shape in other colours is another picture. A grey image may be a copy of any."""
    has_grey = (np.ptp(first, axis=-1) < GREY) | (np.ptp(second, axis=-1) < GREY)
    return has_grey | (np.abs(first - second).max(-1) < SAME_TINT)


def as_distance(correlation: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(2 - 2 * correlation, 0))


def typical_distance(pictures: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each picture, the distance within which a twentieth of the others lie."""
    reference = among[evenly(len(among), REFERENCE_IMAGES)]
    rank = min(max(3, len(reference) // 20), len(reference) - 1)
    return as_distance(-np.partition(-pictures @ reference.T, rank)[:, rank])


def orientations() -> np.ndarray:
    """(8, SIDE * SIDE): the order of the pixels in each mirrored or turned thumbnail."""
    square = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
    return np.array([np.rot90(view, turns).ravel() for view in (square, square.T) for turns in range(4)])


def search_keys(pictures: np.ndarray) -> np.ndarray:
    """The sizes of the lowest cosine frequencies, which are the same in all eight orientations."""
    waves = np.cos(np.outer(np.arange(FREQUENCIES), np.arange(SIDE) + 0.5) * np.pi / SIDE)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    sizes = np.abs(pictures @ np.kron(waves, waves).astype(np.float32).T).reshape(-1, FREQUENCIES, FREQUENCIES)
    turned = sizes.transpose(0, 2, 1)
    upper = np.triu(np.ones((FREQUENCIES, FREQUENCIES), bool))
    keys = np.where(upper, np.maximum(sizes, turned), np.minimum(sizes, turned))
    # Training flushes denormals, and SciPy's tree then recurses for ever on a split at 0.
    return keys.reshape(len(keys), FREQUENCIES**2) + 1


def find_links(images: Thumbnails, among: Thumbnails) -> np.ndarray:
    """A LINK from each image to each of its nearest neighbours in `among` that looks like it.

    A link `stands_out` if it is far shorter than the typical distance. The rest are merely VERY_CLOSE.
    """
    from scipy.spatial import KDTree  # slow to import

    if not (len(images.rows) and len(among.rows)):
        return np.empty(0, LINK)
    tree = KDTree(search_keys(among.pictures))
    ranks = range(1, min(NEIGHBOURS, len(among.rows)) + 1)
    links = []
    for start in range(0, len(images.rows), CHUNK):
        chunk = slice(start, start + CHUNK)
        pictures = images.pictures[chunk]
        # An exact search takes quadratic time where all images look alike. This one is sure to find a copy that is
        # four times nearer than the rest, and in practice finds nearly all.
        _, nearest = tree.query(search_keys(pictures), ranks, eps=3)
        correlation = among.pictures[nearest] @ pictures[:, orientations().T]  # (chunk, neighbours, 8)
        distance = as_distance(correlation.max(2))
        typical = typical_distance(pictures, among.pictures)[:, None]
        levels = distance * np.maximum(images.contrast[chunk, None], among.contrast[nearest])

        found = np.empty(nearest.shape, LINK)
        found["row"] = images.rows[chunk, None]
        found["other"] = among.rows[nearest]
        found["is_copy"] = distance < typical * np.where(levels < NOISE_LEVELS, FAINT_COPY, COPY)
        found["is_copy"] |= distance < EDITED_COPY * np.minimum(typical, np.median(distance, 1, keepdims=True))
        found["is_copy"] &= tints_agree(images.tint[chunk, None], among.tint[nearest])
        found["stands_out"] = distance < typical * LOOK_ALIKE
        is_itself = (found["row"] == found["other"]) & (images is among)
        links.append(found[(found["stands_out"] | (distance < VERY_CLOSE)) & ~is_itself])
    return np.concatenate(links)


def classes_look_alike(images: Thumbnails, labels: np.ndarray) -> bool:
    """Whether a tenth of some class has a look-alike in another class, as good and scratched parts do."""
    labels = labels[images.rows]
    classes = np.unique(labels)
    for label in classes[evenly(len(classes), 32)] if len(classes) > 1 else ():
        own = np.flatnonzero(labels == label)
        pictures = images.pictures[own[evenly(len(own), 64)]]
        distance = as_distance((pictures @ images.pictures.T)[:, labels != label].max(1))
        limit = np.maximum(LOOK_ALIKE * typical_distance(pictures, images.pictures), VERY_CLOSE)
        if np.sum(distance < limit) >= max(min(3, len(pictures) + 1), len(pictures) / 10):
            return True
    return False
