"""DisEnt's non-neural baselines, on flattened pixels: SVM, random forest and AdaBoost."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from domaingen.data.batches import Pool
from domaingen.data.domains import Dataset
from domaingen.data.splits import Split, count, split_rows
from domaingen.errors import UserError
from domaingen.networks.network import resized
from domaingen.options import Options
from domaingen.storage import write_csv
from domaingen.training.algorithm import Algorithm
from domaingen.training.logs import event_writer, log_scalars
from domaingen.training.runs import Run, Scores
from domaingen.training.scores import final_scores, validation_scores

MAX_VALUES = 1_000_000_000  # training images x features: 4 GB
PREDICT_BATCH = 2048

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


def flatten(pixels: np.ndarray, size: int, levels: bool) -> np.ndarray:
    """Rows of float32, with pixels in [-1, 1]. As `levels` they stay uint8, which trees split faster."""
    x = resized(torch.from_numpy(pixels).float(), size).flatten(1)
    if pixels.dtype != np.uint8:
        return x.numpy()
    return (x.round_().byte() if levels else x.div_(127.5).sub_(1)).numpy()


class Classical(Algorithm):
    uses = ("grid",)
    max_images = sys.maxsize
    reads_levels = False  # whether it takes pixels as uint8, and not scaled to [-1, 1]

    @staticmethod
    def candidates(data: Training) -> Iterator[Candidate]:
        """A fitted model for each point of the grid, or for the default alone."""
        raise NotImplementedError

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options, sources: list[str]) -> None:
        images = sum(len(split_rows(dataset, dataset.domains[name], options)["train"]) for name in sources)
        if images > cls.max_images:
            raise UserError(
                f"{cls.name} takes at most {cls.max_images:,} training images, and there are {images:,}. "
                "Use fewer --sources, or --method rf or mlp."
            )
        if images * 3 * options.image_size**2 > MAX_VALUES:
            raise UserError(
                f"{options.method} takes at most {MAX_VALUES:,} values in all, and {images:,} images of "
                f"{options.image_size} pixels square have more. Lower --image-size, or use --method mlp."
            )


def fit_classical(run: Run, method: type[Classical]) -> Scores:
    options, data, cpu = run.options, run.task.sources, torch.device("cpu")
    if options.grid and not count(data.val):
        raise UserError("--grid needs a validation set: raise --val-fraction, or add images")
    train, val = Pool(data.train, cpu), Pool(data.val, cpu)
    x, x_val = (
        flatten(pool.gather(np.arange(len(pool))), options.image_size, method.reads_levels) for pool in (train, val)
    )
    candidates = method.candidates(Training(x, train.labels, x_val, options.seed, options.grid))
    rows: list[dict[str, Any]] = []
    for candidate in tqdm(candidates, desc=options.method, unit="point"):
        row = candidate.point | (validation_scores(candidate.on_val, data.val) if len(val) else {})
        if not rows or row["val_acc"] > max(tried["val_acc"] for tried in rows):
            best, selected = candidate, row
        rows.append(row)
    write_csv(run.folder / "metrics.csv", (row | {"selected": row is selected} for row in rows))

    def predict(*splits: Split) -> np.ndarray:
        batches = Pool(splits, cpu).in_order(PREDICT_BATCH)
        return np.concatenate(
            [best.predict(flatten(batch.x.numpy(), options.image_size, method.reads_levels)) for batch in batches]
        )

    scores: Scores = {"val_acc": selected.get("val_acc"), "selected": best.point}
    scores |= final_scores(run, predict)
    with event_writer(run.folder, run.config) as writer:
        log_scalars(writer, {name: value for name, value in (selected | scores).items() if "_acc" in name}, 0)
    return scores
