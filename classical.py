"""DisEnt's non-neural baselines, on flattened pixels: SVM, random forest and AdaBoost."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import config_context
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from batches import Pool
from config import Options
from datasets import Dataset
from logs import event_writer, log_scalars
from messages import UserError
from models import resized
from runs import Run, Scores, final_scores, validation_scores
from splits import Split, count, split_rows
from storage import write_csv
from trees import PixelTree

MAX_SVM_IMAGES = 25_000  # the Gram matrix and the kernel take 12 bytes per pair: 7.5 GB
MAX_VALUES = 1_000_000_000  # training images x features: 4 GB
KERNEL_ROWS = 32  # at a time, so that they stay in the cache
PREDICT_BATCH = 2048
TREE_COUNTS = (10, 50, 100)

Predictor = Callable[[np.ndarray], np.ndarray]


class Candidate(NamedTuple):
    point: dict[str, Any]
    predict: Predictor
    on_val: np.ndarray  # its predictions


class Training(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_val: np.ndarray
    seed: int
    grid: bool


def refuse_oversize(dataset: Dataset, options: Options, sources: list[str]) -> None:
    images = sum(len(split_rows(dataset, dataset.domains[name], options)["train"]) for name in sources)
    if options.method == "svm" and images > MAX_SVM_IMAGES:
        raise UserError(
            f"the SVM takes at most {MAX_SVM_IMAGES:,} training images, and there are {images:,}. "
            "Use fewer --sources, or --method rf or mlp."
        )
    if images * 3 * options.image_size**2 > MAX_VALUES:
        raise UserError(
            f"{options.method} takes at most {MAX_VALUES:,} values in all, and {images:,} images of "
            f"{options.image_size} pixels square have more. Lower --image-size, or use --method mlp."
        )


def flatten(pixels: np.ndarray, options: Options) -> np.ndarray:
    """Rows of float32, with pixels in [-1, 1]. For AdaBoost they stay uint8, which its trees split faster."""
    x = resized(torch.from_numpy(pixels).float(), options.image_size).flatten(1)
    if pixels.dtype != np.uint8:
        return x.numpy()
    return (x.round_().byte() if options.method == "adaboost" else x.div_(127.5).sub_(1)).numpy()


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
    x, y = data.x[order], data.y[order]
    gram, val_dots = x @ x.T, data.x_val @ x.T
    variance = gram.diagonal().sum(dtype=float) / x.size - x.mean(axis=1).mean(dtype=float) ** 2
    gammas = {"scale": 1 / (x.shape[1] * (variance if variance > 0 else 1)), "auto": 1 / x.shape[1]}

    def predict(model: SVC, kernel: str, gamma: float, rows: np.ndarray) -> np.ndarray:
        support, values = x[model.support_], np.zeros((len(rows), len(x)))  # libsvm reads no other column
        values[:, model.support_] = kernel_from(rows @ support.T, rows, support, kernel, gamma)
        return np.asarray(model.predict(values))

    kernels = product(("linear", "poly", "rbf", "sigmoid"), gammas) if data.grid else [("rbf", "scale")]
    models: list[SVC] = []
    for kernel, gamma in kernels:
        if (kernel, gamma) != ("linear", "auto"):  # gamma does not enter the linear kernel
            values = kernel_from(gram, x, x, kernel, gammas[gamma])
            fits = (delayed(SVC(C=c, kernel="precomputed").fit)(values, y) for c in ((1, 10) if data.grid else (10,)))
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
        forest.fit(x, data.y).set_params(n_jobs=1)  # threads would add up the votes in a varying order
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
    for booster in _threads()(delayed(booster.fit)(x, data.y) for booster in boosters):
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


CANDIDATES = {"svm": svm_candidates, "rf": forest_candidates, "adaboost": adaboost_candidates}


def fit_classical(run: Run) -> Scores:
    options, data, cpu = run.options, run.task.sources, torch.device("cpu")
    if options.grid and not count(data.val):
        raise UserError("--grid needs a validation set: raise --val-fraction, or add images")
    train, val = Pool(data.train, cpu), Pool(data.val, cpu)
    x, x_val = (flatten(pool.gather(np.arange(len(pool))), options) for pool in (train, val))
    candidates = CANDIDATES[options.method](Training(x, train.labels, x_val, options.seed, options.grid))
    rows: list[dict[str, Any]] = []
    for candidate in tqdm(candidates, desc=options.method, unit="point"):
        row = candidate.point | (validation_scores(candidate.on_val, data.val) if len(val) else {})
        if not rows or row["val_acc"] > max(tried["val_acc"] for tried in rows):
            best, selected = candidate, row
        rows.append(row)
    write_csv(run.folder / "metrics.csv", (row | {"selected": row is selected} for row in rows))

    def predict(*splits: Split) -> np.ndarray:
        batches = Pool(splits, cpu).in_order(PREDICT_BATCH)
        return np.concatenate([best.predict(flatten(batch.x.numpy(), options)) for batch in batches])

    scores: Scores = {"val_acc": selected.get("val_acc"), "selected": best.point}
    scores |= final_scores(run, predict)
    with event_writer(run.folder, run.config) as writer:
        log_scalars(writer, {name: value for name, value in (selected | scores).items() if "_acc" in name}, 0)
    return scores
