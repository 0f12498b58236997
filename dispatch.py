"""Runs a list of jobs on this machine's cores or GPUs, or as a Slurm job array."""

import io
import json
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import deque
from contextlib import redirect_stderr
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from cli import command, train
from config import FROM_SCRATCH, Flags, Options, command_line
from datasets import open_dataset
from hardware import usable_cores, usable_devices
from messages import UserError, explain, note
from presets import backbone_of
from storage import write_json

MAX_ARRAY_TASKS = 1000  # Slurm's default MaxArraySize; beyond it each task takes several jobs
GIB_PER_SMALL_RUN, GIB_PER_SVM = 2, 8
SMALL_RUNS_PER_GPU = 4


class Outcome(NamedTuple):
    folder: str = ""  # the name of the finished run
    error: str = ""
    summary: str = ""


def attempt(job: Flags) -> Outcome:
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


def _work(parent: Connection, alone: bool) -> None:
    """A worker imports PyTorch once and serves many runs. It ends with its parent, however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with redirect_stderr(sys.stderr if alone else _Notes(parent)):
        for job in iter(parent.recv, None):
            parent.send(attempt(job))


@cache
def _side(name: str, data_dir: Path) -> int:
    dataset = open_dataset(name, data_dir)
    return dataset.side_of(list(dataset.domains))


def _is_large(job: Flags) -> bool:
    """Whether one run already fills the machine, or its memory."""
    return backbone_of(job, _side(job["dataset"], job.get("data_dir", Options.data_dir))) not in FROM_SCRATCH


def plan_slots(jobs: list[Flags], wanted: int | None, device: str) -> list[str]:
    """The device of each worker."""
    gpus = [name for name in usable_devices() if name != "cpu" and (device == "auto" or name.startswith(device))]
    devices = ([device] if ":" in device else gpus) or [device]
    if not wanted:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**30
        has_svm = any(job["method"] == "svm" and job["dataset"] != "demo" for job in jobs)
        fitting = min(usable_cores(), memory // (GIB_PER_SVM if has_svm else GIB_PER_SMALL_RUN))
        wanted = len(devices) if _is_large(jobs[0]) else min(fitting, SMALL_RUNS_PER_GPU * len(gpus) or fitting)
    return [devices[i % len(devices)] for i in range(max(1, min(wanted, len(jobs))))]


def run_locally(jobs: list[Flags], wanted: int | None, device: str) -> list[Outcome]:
    """Small runs share the machine, a core each; large ones take it, or a GPU, in turn."""
    groups: dict[bool, deque[int]] = {False: deque(), True: deque()}
    for i, job in enumerate(jobs):
        groups[_is_large(job)].append(i)
    outcomes: dict[int, Outcome] = {}
    for waiting in filter(None, groups.values()):
        _drain(jobs, waiting, plan_slots([jobs[i] for i in waiting], wanted, device), outcomes)
    return [outcomes[i] for i in range(len(jobs))]


def _drain(jobs: list[Flags], waiting: deque[int], slots: list[str], outcomes: dict[int, Outcome]) -> None:
    note(f"{len(waiting)} run(s), {len(slots)} at a time")
    os.environ["OMP_NUM_THREADS"] = str(max(1, usable_cores() // len(slots)))  # the workers read it as they start
    context, shown = multiprocessing.get_context("spawn"), set()
    busy: dict[Connection, tuple[int, str]] = {}

    def start_worker() -> Connection:
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(theirs, len(slots) == 1), daemon=True).start()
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


def run_on_slurm(jobs: list[Flags], out: Path, wanted: int | None) -> list[Outcome]:
    """Submits one array and waits for it. The nodes must share this folder, the data and the environment."""
    if not shutil.which("sbatch"):
        raise UserError("--slurm needs sbatch, which is not on the PATH")
    (out / "slurm").mkdir(parents=True, exist_ok=True)
    folder, tasks = (
        Path(tempfile.mkdtemp(prefix="array-", dir=out / "slurm")).resolve(),
        min(len(jobs), MAX_ARRAY_TASKS),
    )
    write_json(
        folder / "jobs.json", [{k: str(v) if isinstance(v, Path) else v for k, v in job.items()} for job in jobs]
    )
    program = ["-m", __name__] if __package__ else [__file__]
    note(f"submitting {len(jobs)} run(s) as {tasks} task(s); their logs go to {folder}")
    array, logs = f"0-{tasks - 1}" + (f"%{wanted}" if wanted else ""), str(folder).replace("%", "%%") + "/task-%a.log"
    task = shlex.join([sys.executable, *program, str(folder)])
    submission = ["sbatch", "--wait", "--job-name=domaingen", f"--array={array}", f"--output={logs}", "--wrap", task]
    status = subprocess.run(submission, check=False).returncode
    if status and not any(folder.glob("task-*.log")):
        raise UserError("sbatch did not start the array: see its message above, and the SBATCH_* variables")
    return [
        Outcome(*json.loads(path.read_bytes()))
        if (path := folder / f"outcome-{i}.json").exists()
        else Outcome(error=f"its task ended early: see {folder / f'task-{i % tasks}.log'}")
        for i in range(len(jobs))
    ]


def run_slurm_task(folder: Path) -> None:
    jobs, failed = json.loads((folder / "jobs.json").read_bytes()), False
    for i in range(int(os.environ["SLURM_ARRAY_TASK_ID"]), len(jobs), MAX_ARRAY_TASKS):
        paths = {name: Path(jobs[i][name]) for name in ("data_dir", "out", "cache_dir") if name in jobs[i]}
        outcome = attempt(jobs[i] | paths)
        note(outcome.summary or outcome.error)
        write_json(folder / f"outcome-{i}.json", outcome)
        failed |= bool(outcome.error)
    sys.exit(failed)


if __name__ == "__main__":
    with command():
        run_slurm_task(Path(sys.argv[1]))
