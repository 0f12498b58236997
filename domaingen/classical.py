"""DisEnt's non-neural baselines, on flattened pixels: SVM, random forest and AdaBoost."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from domaingen.data.batches import Pool
from domaingen.data.domains import Dataset
from domaingen.data.folders import fold
from domaingen.data.splits import Split, count, draw_validation, equal_class_weights, given_parts
from domaingen.errors import UserError, progress_bar
from domaingen.evaluation import Answers, score
from domaingen.logs import event_writer, log_scalars
from domaingen.method import Algorithm
from domaingen.metrics import Scores, deciding_score, validation_scores
from domaingen.networks.network import resized
from domaingen.options import Options
from domaingen.runs import Run
from domaingen.storage import write_csv
from domaingen.trials import Trial, as_rows, best_of

MAX_VALUES = 1_000_000_000  # training images x features: 4 GB
MAX_CLASSES = 256
MAX_VOTES = 3_000_000  # training images x classes; a forest keeps each class's share in every node, in 3.6 GB
PREDICT_BATCH = 2048
CPU = torch.device("cpu")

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
    weights: np.ndarray | None = None  # of each image


def flatten(pixels: np.ndarray, size: int, levels: bool) -> np.ndarray:
    """Rows of float32, with pixels in [-1, 1]. As `levels` they stay uint8, which trees split faster."""
    x = resized(torch.from_numpy(pixels).float(), size).flatten(1)
    if pixels.dtype != np.uint8:
        return x.numpy()
    if levels:
        return x.round_().byte().numpy()
    return x.div_(127.5).sub_(1).numpy()


class Classical(Algorithm):
    uses = ("grid",)
    max_images = sys.maxsize
    reads_levels = False  # whether it takes pixels as uint8, and not scaled to [-1, 1]

    @staticmethod
    def candidates(data: Training) -> Iterator[Candidate]:
        """A fitted model for each point of the grid, or for the default alone."""
        raise NotImplementedError

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options) -> None:
        domains = [dataset.domains[name].sample(options.max_images) for name in dataset.sources_of(options)]
        given = [given_parts(dataset.benchmark, domain) for domain in domains]
        classes = len({fold(name) for domain in domains for name in set(domain.classes)})
        images = sum(int(np.sum(parts == "train")) for parts in draw_validation(dataset, domains, given, options))
        if images > cls.max_images:
            raise UserError(
                f"{cls.name} takes at most {cls.max_images:,} training images, and there are {images:,}. "
                "Use fewer --sources, or --method rf or mlp."
            )
        if classes > MAX_CLASSES or images * classes > MAX_VOTES:
            raise UserError(
                f"{cls.name} takes at most {MAX_CLASSES} classes, and {MAX_VOTES:,} for images times classes; there "
                f"are {classes:,} classes and {images:,} images. Use --method mlp."
            )
        if images * 3 * options.image_size**2 > MAX_VALUES:
            raise UserError(
                f"{options.method} takes at most {MAX_VALUES:,} values in all, and {images:,} images of "
                f"{options.image_size} pixels square have more. Lower --image-size, or use --method mlp."
            )


def fit_classical(run: Run, method: type[Classical]) -> Scores:
    """Fits each point of the grid, and tests the one that validates best."""
    options = run.options
    sources = run.task.sources
    has_val = count(sources.val) > 0
    if options.grid and not has_val:
        raise UserError("--grid needs a validation set: raise --val-fraction, or add images")

    def as_vectors(pixels: np.ndarray) -> np.ndarray:
        return flatten(pixels, options.image_size, method.reads_levels)

    train = Pool(sources.train, CPU)
    val = Pool(sources.val, CPU)
    x = as_vectors(train.gather(np.arange(len(train))))
    x_val = as_vectors(val.gather(np.arange(len(val))))
    weights = equal_class_weights(train.labels) if options.balance else None
    candidates = method.candidates(Training(x, train.labels, x_val, options.seed, options.grid, weights))

    rows = []
    trials = []
    for candidate in progress_bar(candidates, desc=options.method, unit="point"):
        row = candidate.point | (validation_scores(candidate.on_val, sources.val) if has_val else {})
        rows.append(row)
        merit = deciding_score(row, options.balance) if has_val else 0.0
        trials.append(Trial(candidate.point, merit, val_acc=row.get("val_acc")))
        if best_of(trials) is trials[-1]:  # only the best model so far is kept
            best = candidate
            selected = row
    if options.grid:
        write_csv(run.folder / "search.csv", as_rows(trials, best_of(trials)))
    write_csv(run.folder / "metrics.csv", (row | {"selected": row is selected} for row in rows))

    def predict(splits: list[Split]) -> Answers:
        if splits is sources.val:
            return Answers(best.on_val)
        batches = Pool(splits, CPU).in_order(PREDICT_BATCH)
        return Answers(np.concatenate([best.predict(as_vectors(batch.x.numpy())) for batch in batches]))

    scores = {"val_acc": selected.get("val_acc"), "selected": best.point} | score(run, predict)
    with event_writer(run.log_folder, run.config) as writer:
        log_scalars(writer, {name: value for name, value in (selected | scores).items() if "_acc" in name}, 0)
    return scores
