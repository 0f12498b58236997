"""Runs a list of jobs as a Slurm job array."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from domaingen.errors import UserError, note
from domaingen.options import Flags
from domaingen.selection import Outcome
from domaingen.storage import write_json
from domaingen.sweeps.local import Train, attempt


def array_limit() -> int:
    """The most tasks that this site allows in an array; beyond it each task takes several jobs."""
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=False).stdout
    return max(1, min([1000, *map(int, re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config))]))


def run_on_slurm(jobs: list[Flags], out: Path, wanted: int | None, worker: list[str]) -> list[Outcome]:
    """Submits one array and waits. `worker` is a command that calls `run_slurm_task` on the folder added to it."""
    if not (shutil.which("sbatch") and shutil.which("scontrol")):
        raise UserError("--slurm needs sbatch and scontrol on the PATH")
    (out / "slurm").mkdir(parents=True, exist_ok=True)
    folder, tasks = (
        Path(tempfile.mkdtemp(prefix="array-", dir=out / "slurm")).resolve(),
        min(len(jobs), array_limit()),
    )
    write_json(
        folder / "jobs.json", [{k: str(v) if isinstance(v, Path) else v for k, v in job.items()} for job in jobs]
    )
    note(f"submitting {len(jobs)} run(s) as {tasks} task(s); their logs go to {folder}")
    array, logs = f"0-{tasks - 1}" + (f"%{wanted}" if wanted else ""), str(folder).replace("%", "%%") + "/task-%a.log"
    task = shlex.join([*worker, str(folder)])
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


def run_slurm_task(folder: Path, train: Train) -> None:
    jobs, failed = json.loads((folder / "jobs.json").read_bytes()), False
    for i in range(int(os.environ["SLURM_ARRAY_TASK_ID"]), len(jobs), int(os.environ["SLURM_ARRAY_TASK_COUNT"])):
        paths = {name: Path(jobs[i][name]) for name in ("data_dir", "out", "cache_dir") if name in jobs[i]}
        outcome = attempt(train, jobs[i] | paths)
        note(outcome.summary or outcome.error)
        write_json(folder / f"outcome-{i}.json", outcome)
        failed |= bool(outcome.error)
    sys.exit(failed)
