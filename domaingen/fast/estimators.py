"""The SVM, the forest and AdaBoost, fitted over their grids with as much work shared as can be."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn import config_context
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.parallel import Parallel, delayed

from domaingen.classical import Candidate, Predictor, Training
from domaingen.fast.trees import PixelTree

KERNEL_ROWS = 32  # at a time, so that they stay in the cache

TREE_COUNTS = (10, 50, 100)


def kernel_from(dots: np.ndarray, a: np.ndarray, b: np.ndarray, kernel: str, gamma: float) -> np.ndarray:
    """libsvm's kernels between the rows of `a` and `b`, in float64, from their dot products."""
    values = torch.empty(dots.shape, dtype=torch.float64)  # PyTorch does these passes on every core
    norms_a, norms_b = (torch.from_numpy(np.einsum("ij,ij->i", rows, rows)).double() for rows in (a, b))
    for start in range(0, len(a), KERNEL_ROWS):
        rows = slice(start, start + KERNEL_ROWS)
        part = values[rows].copy_(torch.from_numpy(dots[rows]))
        if kernel == "rbf":
            part.mul_(2).sub_(norms_a[rows, None]).sub_(norms_b).mul_(gamma).exp_()
        elif kernel == "poly":
            part.mul_(gamma).pow_(3)
        elif kernel == "sigmoid":
            part.mul_(gamma).tanh_()
    return values.numpy()


def svm_candidates(data: Training) -> Iterator[Candidate]:
    """One matrix product, at the CPU's full rate, replaces libsvm's pair-by-pair kernel for the whole grid."""
    order = np.argsort(data.y, kind="stable")  # libsvm reads class by class
    x = data.x[order]
    y = data.y[order]
    weights = None if data.weights is None else data.weights[order]
    gram = x @ x.T
    val_dots = data.x_val @ x.T
    variance = gram.diagonal().sum(dtype=float) / x.size - x.mean(axis=1).mean(dtype=float) ** 2
    gammas = {"scale": 1 / (x.shape[1] * (variance if variance > 0 else 1)), "auto": 1 / x.shape[1]}

    def predict(model: SVC, kernel: str, gamma: float, rows: np.ndarray) -> np.ndarray:
        support = x[model.support_]
        values = np.zeros((len(rows), len(x)))  # libsvm reads no other column
        values[:, model.support_] = kernel_from(rows @ support.T, rows, support, kernel, gamma)
        return np.asarray(model.predict(values))

    kernels = product(("linear", "poly", "rbf", "sigmoid"), gammas) if data.grid else [("rbf", "scale")]
    models: list[SVC] = []
    for kernel, gamma in kernels:
        if (kernel, gamma) != ("linear", "auto"):  # gamma does not enter the linear kernel
            values = kernel_from(gram, x, x, kernel, gammas[gamma])
            fits = (
                delayed(SVC(C=c, kernel="precomputed").fit)(values, y, weights)
                for c in ((1, 10) if data.grid else (10,))
            )
            with config_context(assume_finite=True):  # spares a pass over the whole kernel
                models = _threads()(fits)
            del values
        on_val = kernel_from(val_dots, data.x_val, x, kernel, gammas[gamma])
        for model in models:
            point = {"kernel": kernel, "gamma": gamma, "C": model.C}
            yield Candidate(point, partial(predict, model, kernel, gammas[gamma]), _on(model.predict, on_val))


def forest_candidates(data: Training) -> Iterator[Candidate]:
    """A forest's first trees are the smaller forest of the same seed."""
    x = np.asfortranarray(data.x)  # a split reads one feature at a time
    for criterion, features in product(("gini", "entropy"), ("sqrt", "log2")) if data.grid else [("entropy", "sqrt")]:
        settings = {"criterion": criterion, "max_features": features}
        forest = RandomForestClassifier(100, **settings, random_state=data.seed, n_jobs=torch.get_num_threads())
        forest.fit(x, data.y, data.weights).set_params(n_jobs=1)  # threads would add up the votes in a varying order
        yield from _smaller_ensembles(forest, settings, data)


def adaboost_candidates(data: Training) -> Iterator[Candidate]:
    """Boosting's first stages are the shorter run."""
    are_pixels = data.x.dtype == np.uint8
    x = data.x if are_pixels else np.asfortranarray(data.x)
    tree = (PixelTree if are_pixels else DecisionTreeClassifier)(max_depth=10)
    rates = (0.01, 0.1, 1.0) if data.grid else (1.0,)
    boosters = [
        AdaBoostClassifier(tree, n_estimators=100, learning_rate=rate, random_state=data.seed) for rate in rates
    ]
    for booster in _threads()(delayed(booster.fit)(x, data.y, data.weights) for booster in boosters):
        yield from _smaller_ensembles(booster, {"learning_rate": booster.learning_rate}, data)


def _smaller_ensembles(whole: Any, settings: dict[str, Any], data: Training) -> Iterator[Candidate]:
    for trees in TREE_COUNTS if data.grid else TREE_COUNTS[-1:]:
        model = copy(whole).set_params(n_estimators=trees)
        model.estimators_ = whole.estimators_[:trees]
        yield Candidate({**settings, "trees": trees}, model.predict, _on(model.predict, data.x_val))


def _threads() -> Parallel:
    return Parallel(torch.get_num_threads(), prefer="threads")


def _on(predict: Predictor, rows: np.ndarray) -> np.ndarray:
    return predict(rows) if len(rows) else np.empty(0, int)
