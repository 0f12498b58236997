"""Choosing settings from the sources alone: one mechanism for --search, --recipe auto and --grid.

A plan is a generator. It yields the jobs whose outcomes it needs, and returns the flags of the run that it chose.
So a command can run a plan's trials side by side, and a sweep can pool those of all its plans, also on Slurm.
"""

import math
import random
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any, NamedTuple, TypeVar

from domaingen.cli import command_line
from domaingen.errors import UserError
from domaingen.options import NO_TARGET, Flags, Options

TRIAL_SEED = 0  # all seeds of an experiment share one choice
DEFAULT_TRIALS = 12


class Outcome(NamedTuple):
    folder: str = ""  # of the finished run
    error: str = ""
    summary: str = ""
    scores: Mapping[str, Any] = {}


Result = TypeVar("Result")
Planning = Generator[list[Flags], list[Outcome], Result]
RunJobs = Callable[[list[Flags]], list[Outcome]]


class Trial(NamedTuple):
    point: Flags
    score: float  # -inf if it failed
    scored_on: str = "validation"
    caution: float = 1.0  # how much higher a temperature its held-out sources wanted than its validation set
    runs: tuple[str, ...] = ()
    error: str = ""
    val_acc: float | None = None
    stage: int = 1


def best_of(trials: Sequence[Trial], margin: float = 0.0) -> Trial:
    """The first that is within `margin` of the best."""
    top = max(trial.score for trial in trials)
    if top == -math.inf:
        raise UserError(f"every trial failed. The first: {trials[0].error}")
    return next(trial for trial in trials if trial.score >= top - margin)


def as_rows(trials: Sequence[Trial], *chosen: Trial) -> list[dict[str, Any]]:
    """For search.csv."""
    return [
        {
            "stage": trial.stage,
            **trial.point,
            "val_acc": trial.val_acc,
            "scored_on": trial.scored_on,
            "score": None if trial.error else round(trial.score, 4),
            "chosen": any(trial is winner for winner in chosen),
            "runs": " ".join(trial.runs),
            "error": trial.error,
        }
        for trial in trials
    ]


@dataclass(frozen=True)
class Search:
    """Tries points for one run. No job of it names the run's target, so no trial can read it."""

    flags: Flags
    sources: list[str]
    balance: bool
    may_score_on_training: bool = False  # where the images are too few to hold any out

    def on_validation(self, points: Sequence[Flags]) -> Planning[list[Trial]]:
        return self._try(points, [{"target": NO_TARGET, "sources": self.sources}], "val", "validation")

    def on_held_out_sources(self, points: Sequence[Flags]) -> Planning[list[Trial]]:
        """Each source in turn is the target of the others."""
        folds = [{"target": name, "sources": [s for s in self.sources if s != name]} for name in self.sources]
        return self._try(points, folds, "test", "held-out sources")

    def _try(self, points: Sequence[Flags], folds: list[Flags], part: str, scored_on: str) -> Planning[list[Trial]]:
        given = {name: value for name, value in self.flags.items() if name not in ("search", "trials", "rerun")}
        outcomes = yield [
            given | point | fold | {"seed": TRIAL_SEED, "role": "trial"} for point in points for fold in folds
        ]
        by_point = [outcomes[i : i + len(folds)] for i in range(0, len(outcomes), len(folds))]
        # A fold that no point can run, as when one source is a copy of another, tells nothing.
        usable = [i for i in range(len(folds)) if any(not own[i].error for own in by_point)] or [0]
        score, trials = f"{part}_balanced_acc" if self.balance else f"{part}_acc", []
        for point, own in zip(points, by_point, strict=True):
            runs = [own[i] for i in usable]
            if errors := [run.error for run in runs if run.error]:
                trials.append(Trial(point, -math.inf, scored_on, error=errors[0]))
                continue
            if runs[0].scores[score] is None:
                if not self.may_score_on_training:
                    raise UserError("--search needs a validation set: raise --val-fraction, or add images")
                score, scored_on = "train_acc", "the training images"
            caution = geometric_mean(run.scores.get("caution", 1.0) for run in runs)
            names = tuple(Path(run.folder).name for run in runs)
            on_val = round(mean(run.scores["val_acc"] or 0 for run in runs), 4) or None
            trials.append(Trial(point, mean(run.scores[score] for run in runs), scored_on, caution, names, "", on_val))
        return trials


class Range(NamedTuple):
    """From `low` to `high`, evenly on a logarithmic scale; if `relative`, as factors of the preset's value."""

    low: float
    high: float
    relative: bool = False


def random_points(ranges: Mapping[str, Range], preset: Options, count: int) -> list[Flags]:
    """The preset, then random draws. A method and its baseline draw the same values for the options that they share."""
    points = [{name: getattr(preset, name) for name in ranges}]
    for i in range(1, count):
        point = {}
        for name, (low, high, relative) in ranges.items():
            value = low * (high / low) ** random.Random(f"{name} {i}").random() * (points[0][name] if relative else 1)
            point[name] = round(value) if isinstance(points[0][name], int) else float(f"{value:.2g}")
        points.append(point)
    return points


def random_search(search: Search, points: list[Flags]) -> Planning[tuple[list[Trial], Trial]]:
    """Leaving a source out must leave the two that a domain loss needs. Baselines follow the same rule."""
    trials = yield from (search.on_held_out_sources if len(search.sources) > 2 else search.on_validation)(points)
    return trials, best_of(trials)


def follow(plans: Sequence[Planning[Flags]], run_jobs: RunJobs) -> list[Flags | UserError]:
    """Advances all plans round by round, and runs each job once."""
    ended: dict[int, Flags | UserError] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(plans)))
    known: dict[str, Outcome] = {}
    while replies:
        asked: dict[int, dict[str, Flags]] = {}
        order: dict[int, list[str]] = {}
        for i, reply in replies.items():
            try:
                jobs = plans[i].send(reply)
                order[i] = list(map(command_line, jobs))
                asked[i] = dict(zip(order[i], jobs, strict=True))
            except StopIteration as end:
                ended[i] = end.value
            except UserError as error:
                ended[i] = error
        if new := {key: job for jobs_of in asked.values() for key, job in jobs_of.items() if key not in known}:
            known.update(zip(new, run_jobs(list(new.values())), strict=True))
        replies = {i: [known[key] for key in keys] for i, keys in order.items()}
    return [ended[i] for i in range(len(plans))]
