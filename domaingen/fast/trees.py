"""A decision tree for pixels. It splits as scikit-learn's does, but counts the 256 levels instead of sorting them."""

from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import Tensor

LEVELS = 256
FEW_IMAGES = 96  # below this, ranking a node's images costs less than scanning every level
CACHED_VALUES = 100_000  # in the histograms that are scanned at a time
ROUNDING = 1e-12  # gains that differ by less are ties


class Fork(NamedTuple):
    feature: int
    threshold: float
    below: "Fork | int"  # a leaf is the index of its class
    above: "Fork | int"


def gini_gains(x: Tensor, y: Tensor, weights: Tensor, shares: Tensor, levels: int) -> Tensor:
    """(features, levels): the fall in impurity from a cut above each level. `weights` and `shares` sum to 1."""
    features = x.shape[1]
    cells = x.long().add_(y[:, None], alpha=levels).T
    histograms = weights.new_zeros(features, len(shares) * levels).scatter_add_(1, cells, weights.expand_as(cells))
    by_class = histograms.view(features, -1, levels).cumsum_(2)
    below = by_class.sum(1)
    surplus = by_class.addcmul_(below[:, None], shares[:, None], value=-1)
    return surplus.square_().sum(1).div_(below.mul_(1 - below).clamp_(min=1e-16))


def best_cut(x: Tensor, y: Tensor, weights: Tensor, rng: np.random.RandomState) -> tuple[int, float] | None:
    """The feature and the threshold, with ties between features broken at random."""
    y = y.unique(return_inverse=True)[1]
    weights = weights / weights.sum()
    shares = y.bincount(weights)
    if len(shares) == 1:
        return None
    ranks = x
    levels = LEVELS
    if len(x) < FEW_IMAGES:
        ranks = torch.zeros_like(x)
        levels = len(x)
        for image in x.numpy():
            ranks += torch.from_numpy((x.numpy() > image).view(np.uint8))
    parts = ranks.split(max(1, CACHED_VALUES // (len(shares) * levels)), dim=1)
    gains = torch.cat([gini_gains(part, y, weights, shares, levels).amax(1) for part in parts]).numpy()
    if gains.max() < ROUNDING:
        return None
    feature = int(rng.choice(np.flatnonzero(gains > gains.max() - ROUNDING)))
    below = ranks[:, feature] <= gini_gains(ranks[:, feature, None], y, weights, shares, levels).argmax()
    return feature, (int(x[below, feature].max()) + int(x[~below, feature].min())) / 2


class PixelTree(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """For rows of uint8, with positive weights."""

    def __init__(self, max_depth: int, random_state: int | None = None) -> None:
        self.max_depth = max_depth
        self.random_state = random_state

    def fit(self, x: np.ndarray, y: np.ndarray, sample_weight: np.ndarray) -> Self:
        self.classes_, indices = np.unique(y, return_inverse=True)
        rng = np.random.RandomState(self.random_state)

        def grow(rows: np.ndarray, depth: int) -> Fork | int:
            labels = torch.from_numpy(indices[rows])
            weights = torch.from_numpy(sample_weight[rows])
            cut = best_cut(torch.from_numpy(x[rows]), labels, weights, rng) if depth < self.max_depth else None
            if not cut:
                return int(labels.bincount(weights).argmax())
            below = x[rows, cut[0]] <= cut[1]
            return Fork(*cut, grow(rows[below], depth + 1), grow(rows[~below], depth + 1))

        self.root_ = grow(np.arange(len(x)), 0)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        indices = np.empty(len(x), int)

        def descend(node: Fork | int, rows: np.ndarray) -> None:
            if isinstance(node, int):
                indices[rows] = node
            else:
                below = x[rows, node.feature] <= node.threshold
                descend(node.below, rows[below])
                descend(node.above, rows[~below])

        descend(self.root_, np.arange(len(x)))
        return np.asarray(self.classes_[indices])
