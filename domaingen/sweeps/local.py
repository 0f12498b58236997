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
from contextlib import redirect_stderr
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from domaingen.cli import command_line
from domaingen.errors import explain, note
from domaingen.hardware import usable_cores, usable_devices
from domaingen.options import Flags
from domaingen.training.runs import Run

SMALL_RUNS_PER_GPU = 4
GIB_PER_SMALL_RUN, GIB_PER_SVM, WHOLE_DEVICE = 2, 8, 0  # what a job needs

Train = Callable[[Flags], Run]


class Outcome(NamedTuple):
    folder: str = ""  # the name of the finished run
    error: str = ""
    summary: str = ""


def attempt(train: Train, job: Flags) -> Outcome:
    try:
        run = train(job)
        return Outcome(run.folder.name, summary=run.summary().splitlines()[0])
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


def _work(train: Train, parent: Connection, alone: bool) -> None:
    """A worker imports PyTorch once and serves many runs. It ends with its parent, however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with redirect_stderr(sys.stderr if alone else _Notes(parent)):
        for job in iter(parent.recv, None):
            parent.send(attempt(train, job))


def plan_slots(jobs: int, need: int, wanted: int | None, device: str) -> list[str]:
    """The device of each worker."""
    gpus = [name for name in usable_devices() if name != "cpu" and (device == "auto" or name.startswith(device))]
    devices = ([device] if ":" in device else gpus) or [device]
    if not wanted:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**30
        fitting = min(usable_cores(), memory // (need or 1))
        wanted = len(devices) if need == WHOLE_DEVICE else min(fitting, SMALL_RUNS_PER_GPU * len(gpus) or fitting)
    return [devices[i % len(devices)] for i in range(max(1, min(wanted, jobs)))]


def run_locally(train: Train, jobs: list[Flags], needs: list[int], wanted: int | None, device: str) -> list[Outcome]:
    """Small runs share the machine, a core each; large ones take it, or a GPU, in turn."""
    outcomes: dict[int, Outcome] = {}
    for need in dict.fromkeys(needs):
        waiting = deque(i for i in range(len(jobs)) if needs[i] == need)
        _drain(train, jobs, waiting, plan_slots(len(waiting), need, wanted, device), outcomes)
    return [outcomes[i] for i in range(len(jobs))]


def _drain(
    train: Train, jobs: list[Flags], waiting: deque[int], slots: list[str], outcomes: dict[int, Outcome]
) -> None:
    note(f"{len(waiting)} run(s), {len(slots)} at a time")
    os.environ["OMP_NUM_THREADS"] = str(max(1, usable_cores() // len(slots)))  # the workers read it as they start
    context, shown = multiprocessing.get_context("spawn"), set()
    busy: dict[Connection, tuple[int, str]] = {}

    def start_worker() -> Connection:
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(train, theirs, len(slots) == 1), daemon=True).start()
        return ours

    def assign(worker: Connection, device: str) -> None:
        busy[worker] = (index := waiting.popleft(), device)
        worker.send(jobs[index] | {"device": device})

    for device in slots:
        assign(start_worker(), device)
    while busy:
        ready = wait(list(busy))
        for worker in [worker for worker in busy if worker in ready]:
            try:
                reply, alive = worker.recv(), True
            except (EOFError, ConnectionError):
                reply, alive = Outcome(error="its process was killed, perhaps for lack of memory: try --jobs 1"), False
            if isinstance(reply, str):
                if reply not in shown:
                    note(reply)
                shown.add(reply)
                continue
            index, device = busy.pop(worker)
            outcomes[index] = reply
            note(f"[{len(outcomes)}/{len(jobs)}] {reply.summary or f'FAILED: {command_line(jobs[index])}'}")
            if waiting:
                assign(worker if alive else start_worker(), device)
            elif alive:
                worker.send(None)
