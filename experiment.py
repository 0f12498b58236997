"""Joins the datasets and the networks to the training code: from a command's flags to its finished run."""

import io
from contextlib import redirect_stderr
from dataclasses import replace
from functools import cache, partial
from typing import Any

from datasets import open_dataset
from domaingen.algorithm import METHODS, find_method
from domaingen.choosing import choose_job
from domaingen.classical import Classical, fit_classical
from domaingen.data.domains import Dataset
from domaingen.errors import UserError, clear_errors, note
from domaingen.fit import cache_features, fit
from domaingen.method import Method
from domaingen.networks.saving import Weights, read_checkpoint
from domaingen.options import LISTING, Flags, Options
from domaingen.presets import backbone_of
from domaingen.results import execute
from domaingen.runs import Run, prepare_run
from domaingen.selection import Outcome, Planning, follow
from domaingen.store import has_its_checkpoint
from domaingen.sweeps.local import GIB_PER_SMALL_RUN, GIB_PER_SVM, WHOLE_DEVICE, Workers, attempt
from models import BACKBONES, find_backbone

QUICKER_THAN_A_WORKER = 4  # trials on frozen features
SAME_LISTING = ("dataset", "data_dir", *LISTING)
SAME_FEATURES = ("target", "sources", "backbone", "weights", "image_size", "interpolation", "pad", "max_images")


class Experiment:
    """The jobs of one command, which share the datasets that they have listed."""

    def __init__(self) -> None:
        self.datasets: dict[str, Dataset] = {}
        self.cached: dict[str, str] = {}  # the frozen features that it has computed, or why it could not
        self.workers = Workers(self.run)
        self.say = cache(note)  # runs that share a choice announce it once

    def __getstate__(self) -> dict[str, Any]:
        return {"datasets": {}}  # a worker lists its own

    def dataset(self, flags: Flags) -> Dataset:
        key = repr([flags.get(name) for name in SAME_LISTING])
        known = self.datasets.get(key)
        if not known or (known.shared_images and known.seed != flags.get("seed", Options.seed)):
            self.datasets[key] = replace(open_dataset(flags), seed=flags.get("seed", Options.seed))
        return self.datasets[key]

    def plan(self, flags: Flags) -> Planning[Flags]:
        """The job that these flags stand for, once any search has chosen."""
        return (yield from choose_job(flags, self.dataset(flags), find_backbone, self.say))

    def run(self, job: Flags) -> Run:
        """Trains, resumes or finds one run."""
        method, run = find_method(job["method"]), prepare_run(job, self.dataset(job), find_backbone)
        if issubclass(method, Classical):
            return execute(run, partial(fit_classical, method=method), lambda _: True)
        assert issubclass(method, Method)
        is_needed = run.role != "trial" or any(getattr(m, "starts_from", "") == method.name for m in METHODS.values())
        execute(
            run, lambda _: fit(run, method, self.encoder_for(method, job)), has_its_checkpoint if is_needed else bool
        )
        for name in () if is_needed else ("best.pt", "last.pt"):
            (run.folder / name).unlink(missing_ok=True)
        return run

    def encoder_for(self, method: type[Method], job: Flags) -> Weights:
        if not method.starts_from:
            return {}
        own = {*method.uses, "rerun", "choice"} - set(find_method(method.starts_from).uses)
        flags = {name: job[name] for name in job if name not in own} | {"method": method.starts_from}
        earlier = self.run(flags | ({"role": "trial"} if "choice" in job else {}))
        weights = read_checkpoint(earlier.folder / "best.pt", whole=False)["weights"]
        return {name: value for name, value in weights.items() if not name.startswith("head.")}

    def run_here(self, jobs: list[Flags]) -> list[Outcome]:
        with redirect_stderr(io.StringIO()):
            return [attempt(self.run, job) for job in jobs]

    def without_a_worker(self, job: Flags, is_one_of_few: bool) -> Outcome | None:
        """Computes a job's frozen features, on the whole machine. A trial that is done, or quick, ends here."""
        is_trial, is_frozen = job.get("role") == "trial", job.get("frozen")
        if not (is_trial or is_frozen):
            return None
        key = repr([job.get(name) for name in SAME_LISTING + SAME_FEATURES])
        try:
            with redirect_stderr(io.StringIO()):
                method, run = find_method(job["method"]), prepare_run(job, self.dataset(job), find_backbone)
        except UserError as error:
            return Outcome(error=str(error))
        if is_frozen and issubclass(method, Method) and not run.result():
            if key not in self.cached:
                self.cached[key] = ""
                try:
                    cache_features(run, method)
                except UserError as error:
                    self.cached[key] = str(error)
            if self.cached[key]:
                return Outcome(error=self.cached[key])
        return self.run_here([job])[0] if is_trial and (run.result() or (is_frozen and is_one_of_few)) else None

    def run_in_parallel(self, jobs: list[Flags], at_a_time: int | None) -> list[Outcome]:
        outcomes = [self.without_a_worker(job, len(jobs) <= QUICKER_THAN_A_WORKER) for job in jobs]
        left = [job for job, outcome in zip(jobs, outcomes, strict=True) if not outcome]
        ran = iter(self.workers.run(left, list(map(self.need, left)), at_a_time, jobs[0].get("device", "auto")))
        return [outcome or next(ran) for outcome in outcomes]

    def need(self, job: Flags) -> int:
        dataset, method = self.dataset(job), find_method(job["method"])
        name = backbone_of(method, job, dataset.benchmark, dataset.side_of(list(dataset.domains)))
        if not job.get("frozen") and (name not in BACKBONES or BACKBONES[name].load):
            return WHOLE_DEVICE
        return GIB_PER_SVM if method.name == "svm" and "quick" not in dataset.benchmark.traits else GIB_PER_SMALL_RUN


def train(flags: Flags, parallel: bool = False) -> Run:
    experiment = Experiment()
    in_parallel = partial(experiment.run_in_parallel, at_a_time=flags.get("jobs"))
    (job,) = follow([experiment.plan(flags)], in_parallel if parallel else experiment.run_here)
    experiment.workers.close()
    if isinstance(job, UserError):
        raise job
    return experiment.run(job)


def run_trainer(flags: Flags) -> None:
    with clear_errors():
        print(train(flags, parallel=flags.get("jobs") != 1).summary())
