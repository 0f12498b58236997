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
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection, wait

import torch
from threadpoolctl import threadpool_limits

from domaingen.cli import command_line
from domaingen.errors import explain, note, progress_bar
from domaingen.hardware import usable_cores, usable_devices
from domaingen.options import Flags
from domaingen.runs import Run
from domaingen.selection import Outcome

SMALL_RUNS_PER_GPU = 4
GIB_PER_SMALL_RUN, GIB_PER_SVM, WHOLE_DEVICE = 2, 8, 0  # what a job needs

KILLED = Outcome(error="its process was killed, perhaps for lack of memory: try --jobs 1")

Train = Callable[[Flags], Run]


def outcome_of(run: Run) -> Outcome:
    return Outcome(str(run.folder), summary=run.summary().splitlines()[0], scores=run.result())


def attempt(train: Train, job: Flags) -> Outcome:
    try:
        return outcome_of(train(job))
    except Exception as error:
        return Outcome(error=explain(error) or traceback.format_exc())


class _Notes(io.StringIO):
    """A worker's standard error. Lines go to the parent, which shows each once; progress bars are dropped."""

    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self.parent = parent

    def write(self, text: str) -> int:
        if text.strip() and not text.startswith(("\r", "already done")):
            self.parent.send(text)
        return len(text)


def _work(train: Train, parent: Connection) -> None:
    """A worker imports PyTorch once and serves many runs. It ends with its parent, however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    for job, threads, shows_progress in iter(parent.recv, None):
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
            threadpool_limits(threads)
        with redirect_stderr(sys.stderr if shows_progress else _Notes(parent)):
            outcome = attempt(train, job)
        parent.send(outcome)


def plan_slots(jobs: int, need: int, wanted: int | None, device: str) -> list[str]:
    """The device of each worker."""
    gpus = [name for name in usable_devices() if name != "cpu" and (device == "auto" or name.startswith(device))]
    devices = ([device] if ":" in device else gpus) or [device]
    if not wanted:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**30
        fitting = min(usable_cores(), memory // (need or 1))
        wanted = len(devices) if need == WHOLE_DEVICE else min(fitting, SMALL_RUNS_PER_GPU * len(gpus) or fitting)
    return [devices[i % len(devices)] for i in range(max(1, min(wanted, jobs)))]


class Workers:
    """Processes that stay from one round of a search to the next, because starting one takes seconds."""

    def __init__(self, train: Train) -> None:
        self.train, self.idle, self.shown = train, list[Connection](), set[str]()

    def run(self, jobs: list[Flags], needs: list[int], wanted: int | None, device: str) -> list[Outcome]:
        """Small runs share the machine, a core each; large ones take it, or a GPU, in turn."""
        outcomes: dict[int, Outcome] = {}
        for need in dict.fromkeys(needs):
            waiting = deque(i for i in range(len(jobs)) if needs[i] == need)
            slots = plan_slots(len(waiting), need, wanted, device)
            self._drain(jobs, waiting, slots, outcomes)
            if slots[0].startswith("cuda"):  # an idle worker would keep its share of the GPU's memory
                self.close()
        return [outcomes[i] for i in range(len(jobs))]

    def close(self) -> None:
        while self.idle:
            with suppress(ConnectionError):
                self.idle.pop().send(None)

    def _take(self) -> Connection:
        while self.idle:
            if not (worker := self.idle.pop()).poll():  # otherwise it has ended meanwhile
                return worker
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(self.train, theirs), daemon=True).start()
        return ours

    def _drain(self, jobs: list[Flags], waiting: deque[int], slots: list[str], outcomes: dict[int, Outcome]) -> None:
        are_trials = jobs[waiting[0]].get("role") == "trial"
        note(f"{len(waiting)} {'trial' if are_trials else 'run'}(s), {len(slots)} at a time")
        bar = progress_bar(total=len(waiting), unit="trial", leave=False, disable=not are_trials)
        threads, busy = max(1, usable_cores() // len(slots)), dict[Connection, tuple[int, str]]()

        def assign(device: str) -> None:
            busy[worker := self._take()] = (index := waiting.popleft(), device)
            worker.send((jobs[index] | {"device": device}, threads, len(slots) == 1 and not are_trials))

        for device in slots:
            assign(device)
        while busy:
            ready = wait(list(busy))
            for worker in [worker for worker in busy if worker in ready]:
                try:
                    reply = worker.recv()
                except (EOFError, ConnectionError):
                    reply = KILLED
                if isinstance(reply, str):
                    if reply not in self.shown and not are_trials:
                        note(reply)
                        self.shown.add(reply)
                    continue
                index, device = busy.pop(worker)
                outcomes[index] = reply
                bar.update()
                if not are_trials:
                    note(f"[{len(outcomes)}/{len(jobs)}] {reply.summary or f'FAILED: {command_line(jobs[index])}'}")
                if reply is not KILLED:
                    self.idle.append(worker)
                if waiting:
                    assign(device)
        bar.close()
