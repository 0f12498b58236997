"""Short runs that score settings on the sources. No trial's job names the real target, so none can read it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from domaingen.data.domains import Dataset
from domaingen.data.tasks import load_task
from domaingen.errors import UserError, held_notes
from domaingen.options import DOMAINBED, FOLDS, NO_TARGET, Flags, Options
from domaingen.presets import on_preset, side_of_sources, spelled_flags
from domaingen.runs import Job, Outcome

TRIAL_SEED = 0  # all seeds of an experiment share one choice, except in DomainBed's protocol

HELD_OUT = "held-out sources"

RunMany = Callable[[list[Job]], list[Outcome]]


class Trial(NamedTuple):
    """How one point did, over all its folds."""

    point: Flags
    score: float  # -inf if it failed
    scored_on: str = "validation"
    standard_error: float = 0.0
    val_acc: float | None = None
    runs: tuple[str, ...] = ()
    error: str = ""
    stage: int = 1


class Trials:
    """Tries points, each of which is a few flags, on top of the flags of one run."""

    def __init__(self, flags: Flags, dataset: Dataset, run_many: RunMany) -> None:
        self.flags = spelled_flags(flags, dataset)
        self.dataset = dataset
        self.run_many = run_many
        self.options = on_preset(self.flags, dataset.benchmark, side_of_sources(self.flags, dataset))
        self.sources = dataset.sources_of(self.options)
        self.seed = self.options.seed if self.options.recipe == DOMAINBED else TRIAL_SEED

    # These three give folds, each of which is the flags that say what a trial trains on and is scored on.

    def validation(self) -> list[Flags]:
        return [{"target": NO_TARGET, "sources": self.sources}]

    def cross_validation(self) -> list[Flags]:
        return [{"target": NO_TARGET, "sources": self.sources, "fold": fold} for fold in range(1, FOLDS + 1)]

    def held_out_sources(self) -> list[Flags]:
        """Each source in turn is the target of the others. There are none if no source can be held out."""
        folds = [{"target": held, "sources": [name for name in self.sources if name != held]} for held in self.sources]
        return [fold for fold in folds if fold["sources"] and self._can_test(fold)]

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

    def run(self, points: Sequence[Flags], folds: list[Flags]) -> list[Trial]:
        given = {name: value for name, value in self.flags.items() if name not in ("search", "trials")}
        jobs = [
            Job(given | point | fold | {"seed": self.seed}, is_trial=True, keeps_checkpoint=False)
            for point in points
            for fold in folds
        ]
        outcomes = iter(self.run_many(jobs))
        return [self._summarise(point, [next(outcomes) for _ in folds], folds[0]) for point in points]

    def _summarise(self, point: Flags, outcomes: list[Outcome], fold: Flags) -> Trial:
        """A point that failed on any fold has no score, since the fold that it lacks may be the hardest."""
        if fold["target"] != NO_TARGET:
            scored_on = HELD_OUT
            parts = ["test"]
        elif "fold" in fold:
            scored_on = "cross-validation, with another camera too"
            parts = ["val", "retaken"]
        else:
            scored_on = "validation"
            parts = ["val"]
        for outcome in outcomes:
            if outcome.error:
                return Trial(point, -math.inf, scored_on, error=outcome.error)

        results = [outcome.result for outcome in outcomes]
        names = [f"{part}_balanced_acc" if self.options.balance else f"{part}_acc" for part in parts]
        scores = [result[name] for result in results for name in names if result.get(name) is not None]
        if not scores and "fold" not in fold:
            raise UserError("--search needs a validation set: raise --val-fraction, or add images")
        if not scores:  # the images are too few to hold any out
            scores = [result["train_acc"] for result in results]
            scored_on = "the training images"
        return Trial(
            point,
            mean(scores),
            scored_on,
            standard_error(mean(scores), sum(result.get("effective_n", 0) for result in results)),
            val_acc=round(mean(result["val_acc"] or 0 for result in results), 4) or None,
            runs=tuple(Path(outcome.folder).name for outcome in outcomes),
        )


def standard_error(percent: float, images: float) -> float:
    """Of an accuracy. One right and one wrong answer are added, so that a perfect score on few images has one too."""
    share = (percent / 100 * images + 1) / (images + 2)
    return 100 * math.sqrt(share * (1 - share) / (images + 2))


def best_of(trials: Sequence[Trial]) -> Trial:
    """Of equals, the first."""
    best = max(trials, key=lambda trial: trial.score)
    if best.error:
        raise UserError(f"every trial failed. The first: {best.error}")
    return best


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
