"""Which images show the same picture, or belong to one group, and so must stay on one side of a split."""

from collections.abc import Sequence

import numpy as np

from domaingen.data.domains import Domain
from domaingen.data.images import Decoded

NEIGHBOURS = 8
# A copy that was resized or saved as JPEG again has nearly the same thumbnail. Pictures that all look alike, as from
# a fixed camera, are no copies, so it must also be far nearer than the other neighbours.
MAX_DISTANCE, MAX_SHARE_OF_CONTRAST, MAX_SHARE_OF_NEIGHBOURS = 2.0, 0.05, 0.15


def similar_pairs(thumbnails: np.ndarray, among: np.ndarray) -> np.ndarray:
    """(pairs, 2): a row of `thumbnails`, and a row of `among` that is a near copy of it."""
    from scipy.spatial import KDTree  # slow to import

    def coarse(images: np.ndarray) -> np.ndarray:  # 16 greys, whose distance is at most 4 times the one below
        greys = images.reshape(-1, 4, 2, 4, 2, 3).mean((2, 4, 5), dtype=np.float32).reshape(-1, 16)
        return greys + 1  # training flushes denormals, and SciPy's tree then recurses for ever on a split at 0

    tree, pairs = KDTree(coarse(among)), [np.empty((0, 2), int)]
    for start in range(0, len(thumbnails), 2048):
        part = thumbnails[start : start + 2048].astype(np.float32)
        limit = np.minimum(MAX_DISTANCE, MAX_SHARE_OF_CONTRAST * part.std((1, 2)).mean(1))
        close = tree.query(coarse(part), 2, distance_upper_bound=4 * MAX_DISTANCE)[0] < 4 * limit[:, None]
        rows = np.flatnonzero(close[:, 1 if among is thumbnails else 0])  # an image's nearest is itself
        nearest = tree.query(coarse(part[rows]), range(1, min(NEIGHBOURS, len(among)) + 1), eps=0.5)[1]
        distances = np.sqrt(np.square(among[nearest] - part[rows, None]).mean((2, 3, 4)))
        limits = np.minimum(limit[rows], MAX_SHARE_OF_NEIGHBOURS * distances.max(1))
        found, rank = np.nonzero(distances < limits[:, None])
        pairs.append(np.column_stack([start + rows[found], nearest[found, rank]]))
    return np.concatenate(pairs)


class Images:
    """Several domains' images, numbered one after the other."""

    def __init__(self, domains: Sequence[Domain], decoded: Sequence[Decoded]) -> None:
        self.hashes = [picture for images in decoded for picture in images.hashes]
        self.groups = [group for domain in domains for group in domain.groups]
        self.thumbnails = np.concatenate([np.asarray(images.thumbnails) for images in decoded])

    def clusters(self) -> np.ndarray:
        """A number for each image, shared by those that are linked through copies and groups."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        pairs = [similar_pairs(self.thumbnails, self.thumbnails)]
        for keys in (self.hashes, self.groups):
            first: dict[str, int] = {}
            linked = [(row, first.setdefault(key, row)) for row, key in enumerate(keys) if key]
            pairs.append(np.array(linked, int).reshape(-1, 2))
        a, b = np.concatenate(pairs).T
        return connected_components(coo_array((np.ones(len(a)), (a, b)), (len(self.hashes),) * 2), directed=False)[1]

    def seen_in(self, sources: "Images") -> np.ndarray:
        """For each image, whether the sources have it, a near copy of it, or its group."""
        hashes, groups = set(sources.hashes) - {""}, set(sources.groups) - {""}
        seen = np.array([h in hashes or g in groups for h, g in zip(self.hashes, self.groups, strict=True)])
        seen[similar_pairs(self.thumbnails, sources.thumbnails)[:, 0]] = True
        return seen
