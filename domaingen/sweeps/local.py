"""Runs a list of jobs on this machine's cores or GPUs."""

import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple, Self

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from domaingen.cli import command_line
from domaingen.data.domains import Dataset
from domaingen.data.tasks import load_task
from domaingen.errors import UserError, explain, held_notes, note, note_once, progress_bar
from domaingen.hardware import usable_cores, usable_gpus
from domaingen.networks.backbones import find_backbone
from domaingen.options import LISTING, Flags, Options
from domaingen.presets import resolve
from domaingen.runs import Job, Outcome, Run, find_run

GIB = 2**30
WHOLE_DEVICE = 0
SMALL_RUN = 2 * GIB
SVM_RUN = 8 * GIB
MAX_RUNS_PER_GPU = 4
QUICKER_THAN_A_WORKER = 4  # this many quick trials take less time than a worker needs to start
QUICK_PIXELS = 4_000_000  # of each source, in all the steps of a quick trial from scratch
SAME_FEATURES = ("dataset", *LISTING, "backbone", "weights", "image_size", "interpolation", "pad", "max_images")

KILLED = Outcome(error="its process was killed, perhaps for lack of memory: try --jobs 1")

RunJob = Callable[[Job], Run]


class Slot(NamedTuple):
    """A worker's share of the machine."""

    device: str
    threads: int
    gpu_share: float = 1.0


def attempt(run_job: RunJob, job: Job) -> Outcome:
    try:
        run = run_job(job)
    except Exception as error:
        return Outcome(error=explain(error) or traceback.format_exc())
    return Outcome(str(run.folder), summary=run.summary(), result=run.result)


def job_key(job: Job) -> str:
    """Is the same for two jobs that ask for one run."""
    return command_line(job.flags)


class Workers:
    """Runs batches of jobs. Its processes stay from one batch to the next, because starting one takes seconds."""

    def __init__(
        self, run_job: RunJob, dataset_of: Callable[[Flags], Dataset], at_a_time: int | None, in_this_process: bool
    ) -> None:
        self.run_job = run_job
        self.dataset_of = dataset_of
        self.at_a_time = at_a_time
        self.in_this_process = in_this_process
        self.idle: list[ProcessPoolExecutor] = []
        self.finished_trials: dict[str, Outcome] = {}
        self.have_features: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_workers()

    def stop_workers(self) -> None:
        """Also those that are busy, which is safe because runs resume."""
        for process in () if self.in_this_process else multiprocessing.active_children():
            process.kill()
        self.idle = []

    def run_many(self, jobs: list[Job]) -> list[Outcome]:
        """Small runs share the machine, a core each. Large ones take all of it, or a GPU, in turn."""
        outcomes: dict[int, Outcome] = {}
        by_need: dict[int, list[int]] = {}
        for index, job in enumerate(jobs):
            if job.is_trial and job_key(job) in self.finished_trials:
                outcomes[index] = self.finished_trials[job_key(job)]
                continue
            try:
                with held_notes():
                    options = resolve(job.flags, self.dataset_of(job.flags))
                    is_best_here = self.is_best_run_here(job, options, len(jobs))
            except UserError as error:
                outcomes[index] = Outcome(error=str(error))
                continue
            if is_best_here:
                with held_notes() if job.is_trial else nullcontext():
                    outcome = attempt(self.run_job, job)
                self.keep(outcomes, jobs, index, outcome)
            else:
                by_need.setdefault(memory_needed(options, self.dataset_of(job.flags)), []).append(index)
        for need, indices in by_need.items():
            device = jobs[indices[0]].flags.get("device", Options.device)
            slots = plan_slots(len(indices), need, self.at_a_time, device)
            self.run_in_workers(jobs, indices, slots, outcomes)
            if slots[0].device.startswith("cuda"):  # an idle worker would keep its share of the GPU's memory
                self.stop_workers()
        return [outcomes[index] for index in range(len(jobs))]

    def is_best_run_here(self, job: Job, options: Options, batch_size: int) -> bool:
        if self.in_this_process:
            return True
        dataset = self.dataset_of(job.flags)
        if options.frozen:
            # The first run to need some features computes them with all cores. The others find them in the cache.
            domains = sorted({options.target, *dataset.sources_of(options)} & dataset.domains.keys())
            features = repr([domains, *(getattr(options, name) for name in SAME_FEATURES)])
            is_first = features not in self.have_features
            self.have_features.add(features)
            if is_first or (job.is_trial and (options.fit_head or batch_size <= QUICKER_THAN_A_WORKER)):
                return True
        elif job.is_trial and options.steps and options.weights == "none":
            is_quick = options.steps * options.batch_size * options.image_size**2 <= QUICK_PIXELS
            if is_quick and batch_size <= QUICKER_THAN_A_WORKER and not self.idle:
                return True
        return job.is_trial and find_run(job, dataset, options, load_task(dataset, options)).is_done()

    def keep(self, outcomes: dict[int, Outcome], jobs: list[Job], index: int, outcome: Outcome) -> None:
        outcomes[index] = outcome
        job = jobs[index]
        if job.is_trial:
            self.finished_trials[job_key(job)] = outcome
        else:
            note(f"[{len(outcomes)}/{len(jobs)}] {outcome.summary or f'FAILED: {command_line(job.given)}'}")

    def run_in_workers(
        self, jobs: list[Job], indices: list[int], slots: list[Slot], outcomes: dict[int, Outcome]
    ) -> None:
        are_trials = jobs[indices[0]].is_trial
        shows_progress = len(slots) == 1 and not are_trials
        note(f"{len(indices)} {'trial' if are_trials else 'run'}(s), {len(slots)} at a time")
        waiting = deque(indices)
        free = deque(slots)
        running: dict[Future[tuple[Outcome, list[str]]], tuple[int, Slot, ProcessPoolExecutor]] = {}
        with progress_bar(total=len(indices), unit="trial", leave=False, disable=not are_trials) as bar:
            while waiting or running:
                while waiting and free:
                    index = waiting.popleft()
                    slot = free.popleft()
                    worker, future = self.submit(jobs[index], slot, shows_progress)
                    running[future] = (index, slot, worker)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index, slot, worker = running.pop(future)
                    free.append(slot)
                    try:
                        outcome, notes = future.result()
                        self.idle.append(worker)
                    except BrokenExecutor:
                        outcome = KILLED
                        notes = []
                    for message in notes:
                        if not (are_trials or message.startswith("already done")):
                            note_once(message)
                    self.keep(outcomes, jobs, index, outcome)
                    bar.update()

    def submit(
        self, job: Job, slot: Slot, shows_progress: bool
    ) -> tuple[ProcessPoolExecutor, Future[tuple[Outcome, list[str]]]]:
        """Each worker is a pool of its own, so that one that is killed takes no other run with it."""
        while True:
            spawn = multiprocessing.get_context("spawn")
            worker = self.idle.pop() if self.idle else ProcessPoolExecutor(1, spawn, initializer=start_worker)
            try:
                return worker, worker.submit(work, self.run_job, job, slot, shows_progress)
            except BrokenExecutor:  # it was killed while it was idle
                continue


def start_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and ends with its parent, however that ends."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tqdm.set_lock(threading.RLock())  # its default lock would be reported as leaked when the worker is killed
    threading.Thread(target=end_with_parent, daemon=True).start()


def work(run_job: RunJob, job: Job, slot: Slot, shows_progress: bool) -> tuple[Outcome, list[str]]:
    """Runs in a worker. Its notes go to the parent, which shows each once."""
    if slot.threads != torch.get_num_threads():
        torch.set_num_threads(slot.threads)
        threadpool_limits(slot.threads)
    if slot.gpu_share < 1:
        torch.cuda.set_per_process_memory_fraction(slot.gpu_share, slot.device)
    job = replace(job, given=job.given | {"device": slot.device})
    with redirect_stderr(sys.stderr if shows_progress else io.StringIO()), held_notes() as notes:
        return attempt(run_job, job), notes


def memory_needed(options: Options, dataset: Dataset) -> int:
    if find_backbone(options.backbone).is_pretrained and not options.frozen:
        return WHOLE_DEVICE
    if options.method == "svm" and "quick" not in dataset.benchmark.traits:
        return SVM_RUN
    return SMALL_RUN


def plan_slots(jobs: int, need: int, wanted: int | None, device: str) -> list[Slot]:
    gpus = [name for name in usable_gpus() if device in ("auto", name, name.partition(":")[0])]
    devices = gpus or ["cpu" if device == "auto" else device]
    free_memory = {name: torch.cuda.mem_get_info(name) for name in gpus if name.startswith("cuda")}

    def room_on(name: str) -> int:
        if need == WHOLE_DEVICE:
            return 1
        if name in free_memory:
            free, _ = free_memory[name]
            return max(1, min(MAX_RUNS_PER_GPU, free // SMALL_RUN))
        return MAX_RUNS_PER_GPU if name in gpus else usable_cores()

    # Every device gets its first run before any gets a second.
    places = sorted((place, name) for name in devices for place in range(room_on(name)))
    if not wanted and need != WHOLE_DEVICE:
        host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        places = places[: max(1, min(usable_cores(), host_memory // need))]
    names = [name for _, name in islice(cycle(places), min(wanted or len(places), jobs))]

    slots = []
    for name in names:
        share = 1.0
        if name in free_memory and names.count(name) > 1:
            free, total = free_memory[name]
            share = free / total / names.count(name)
        slots.append(Slot(name, max(1, usable_cores() // len(names)), share))
    return slots
