"""Short runs that score settings on the sources. No trial's job names the real target, so none can read it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

from domaingen.data.domains import Dataset
from domaingen.data.tasks import load_task
from domaingen.errors import UserError, held_notes
from domaingen.method import find_method
from domaingen.options import NO_TARGET, Flags, Options
from domaingen.presets import on_preset, side_of_sources, spelled_flags
from domaingen.runs import Job, Outcome

TRIAL_SEED = 0  # all seeds of an experiment share one choice

RunMany = Callable[[list[Job]], list[Outcome]]


class Trial(NamedTuple):
    """How one point did, over all its folds."""

    point: Flags
    score: float  # -inf if it failed
    scored_on: str = "validation"
    val_acc: float | None = None
    temperature_ratio: float | None = None  # see runs.Choice
    runs: tuple[str, ...] = ()
    error: str = ""
    stage: int = 1


class Trials:
    """Tries points, each of which is a few flags, on top of the flags of one run."""

    def __init__(self, flags: Flags, dataset: Dataset, run_many: RunMany, may_score_on_training: bool = False) -> None:
        self.flags = spelled_flags(flags, dataset)
        self.dataset = dataset
        self.run_many = run_many
        self.may_score_on_training = may_score_on_training  # where the images are too few to hold any out
        self.options = on_preset(self.flags, dataset.benchmark, side_of_sources(self.flags, dataset))
        self.sources = dataset.sources_of(self.options)

    def on_validation(self, points: Sequence[Flags]) -> list[Trial]:
        return self._try(points, [{"target": NO_TARGET, "sources": self.sources}], "val", "validation")

    def on_held_out_sources(self, points: Sequence[Flags]) -> list[Trial]:
        """Each source in turn is the target of the others. It is empty if no source can be held out."""
        folds = [{"target": held, "sources": [name for name in self.sources if name != held]} for held in self.sources]
        folds = [fold for fold in folds if fold["sources"] and self._can_test(fold)]
        return self._try(points, folds, "test", "held-out sources") if folds else []

    def _can_test(self, fold: Flags) -> bool:
        """The data may rule a fold out, as when one source is a copy of another. That holds for all points alike."""
        key = ("can test", fold["target"], *fold["sources"], self.options.max_images)
        if key not in self.dataset.facts:
            as_read = {"image_size": Options.image_size, "interpolation": "bilinear", "pad": False, "seed": TRIAL_SEED}
            try:
                with held_notes():
                    load_task(self.dataset, replace(self.options, **fold, **as_read))  # type: ignore[arg-type]
                self.dataset.facts[key] = True
            except UserError:
                self.dataset.facts[key] = False
        return self.dataset.facts[key]

    def _try(self, points: Sequence[Flags], folds: list[Flags], part: str, scored_on: str) -> list[Trial]:
        used = set(find_method(self.flags["method"]).option_names()) - {"search", "trials"}
        given = {name: value for name, value in self.flags.items() if name in used or name == "method"}
        jobs = [
            Job(given | point | fold | {"seed": TRIAL_SEED}, is_trial=True, keeps_checkpoint=False)
            for point in points
            for fold in folds
        ]
        outcomes = iter(self.run_many(jobs))
        return [self._summarise(point, [next(outcomes) for _ in folds], part, scored_on) for point in points]

    def _summarise(self, point: Flags, outcomes: list[Outcome], part: str, scored_on: str) -> Trial:
        """A point that failed on any fold has no score, since the fold that it lacks may be the hardest."""
        for outcome in outcomes:
            if outcome.error:
                return Trial(point, -math.inf, scored_on, error=outcome.error)
        results = [outcome.result for outcome in outcomes]
        score = f"{part}_balanced_acc" if self.options.balance else f"{part}_acc"
        if results[0][score] is None:
            if not self.may_score_on_training:
                raise UserError("--search needs a validation set: raise --val-fraction, or add images")
            score = "train_acc"
            scored_on = "the training images"
        ratios = [result["temperature_ratio"] for result in results if "temperature_ratio" in result]
        return Trial(
            point,
            mean(result[score] for result in results),
            scored_on,
            val_acc=round(mean(result["val_acc"] or 0 for result in results), 4) or None,
            temperature_ratio=geometric_mean(ratios) if ratios else None,
            runs=tuple(Path(outcome.folder).name for outcome in outcomes),
        )


def best_of(trials: Sequence[Trial], margin: float = 0.0) -> Trial:
    """The first that is within `margin` of the best."""
    top = max(trial.score for trial in trials)
    if top == -math.inf:
        raise UserError(f"every trial failed. The first: {trials[0].error}")
    return next(trial for trial in trials if trial.score >= top - margin)


def as_rows(trials: Sequence[Trial], chosen: Trial) -> list[dict[str, Any]]:
    """The rows of search.csv."""
    return [
        {
            "stage": trial.stage,
            **trial.point,
            "val_acc": trial.val_acc,
            "scored_on": trial.scored_on,
            "score": None if trial.error else round(trial.score, 4),
            "chosen": trial is chosen,
            "runs": " ".join(trial.runs),
            "error": trial.error,
        }
        for trial in trials
    ]
