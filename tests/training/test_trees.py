import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

from domaingen.fast import trees
from domaingen.fast.trees import PixelTree


def problem(seed, images, features, levels=256, classes=4):
    rng = np.random.default_rng(seed)
    x = rng.choice(rng.permutation(256)[:levels], (images, features)).astype(np.uint8)
    return x, 3 * rng.integers(classes, size=images), np.exp(rng.normal(size=images))


def impurity(sides, y, weights):
    totals = [np.bincount(y[sides == side], weights[sides == side]) for side in np.unique(sides)]
    return sum(total.sum() - (total**2).sum() / total.sum() for total in totals) / weights.sum()


@given(st.integers(0, 999), st.integers(1, 300), st.integers(1, 40), st.integers(1, 256), st.integers(1, 12))
def test_a_cut_is_as_pure_as_scikit_learns(seed, images, features, levels, classes):
    x, y, weights = problem(seed, images, features, levels, classes)
    weights **= 4  # boosting spreads them over many orders of magnitude
    root = PixelTree(1, seed).fit(x, y, weights).root_
    sides = x[:, root.feature] <= root.threshold if isinstance(root, trees.Fork) else np.zeros(images)
    stock = DecisionTreeClassifier(max_depth=1).fit(x, y, weights).apply(x)
    assert impurity(sides, y, weights) == pytest.approx(impurity(stock, y, weights), abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_without_ties_the_tree_is_scikit_learns(seed):
    x, y, weights = problem(seed, 400, 1)  # one feature cannot tie with another
    every_level = np.arange(256, dtype=np.uint8)[:, None]
    ours, stock = (tree(max_depth=10).fit(x, y, weights) for tree in (PixelTree, DecisionTreeClassifier))
    np.testing.assert_array_equal(ours.predict(every_level), stock.predict(every_level))


def test_scanning_the_features_in_parts_changes_nothing(monkeypatch):
    data = problem(0, 200, 7)
    whole = PixelTree(6, 0).fit(*data).root_
    monkeypatch.setattr(trees, "CACHED_VALUES", 1)
    assert PixelTree(6, 0).fit(*data).root_ == whole


def test_the_seed_breaks_ties_between_features():
    x, y, weights = problem(0, 50, 1)
    chosen = [PixelTree(1, seed).fit(x.repeat(3, axis=1), y, weights).root_.feature for seed in [*range(20)] * 2]
    assert set(chosen) == {0, 1, 2} and chosen[:20] == chosen[20:]
