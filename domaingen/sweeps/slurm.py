"""Runs a list of jobs as a Slurm job array."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from domaingen.errors import UserError, note
from domaingen.runs import Choice, Job, Outcome
from domaingen.storage import write_json, write_text
from domaingen.sweeps.local import RunJob, attempt

PATHS = ("data_dir", "out", "cache_dir")
MAX_TASKS = 1000


def nodes_have_gpus(device: str) -> bool:
    """The login node's own hardware says nothing of theirs."""
    if device != "auto":
        return device.startswith("cuda")
    asks_for_gpus = any(name.startswith("SBATCH_GPUS") for name in os.environ)
    return asks_for_gpus or "gpu" in os.environ.get("SBATCH_GRES", "")


def array_limit() -> int:
    """The most tasks that this site allows in an array. Beyond it, each task takes several jobs."""
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=False).stdout
    limits = map(int, re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config))
    return max(1, min([MAX_TASKS, *limits]))


def run_on_slurm(jobs: list[Job], out: Path, at_a_time: int | None, worker: list[str]) -> list[Outcome]:
    """Submits one array and waits. `worker` is a command that calls `run_slurm_task` on the folder added to it."""
    if not (shutil.which("sbatch") and shutil.which("scontrol")):
        raise UserError("--slurm needs sbatch and scontrol on the PATH")
    (out / "slurm").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="array-", dir=out / "slurm")).resolve()
    write_text(folder / "jobs.json", json.dumps([asdict(job) for job in jobs], default=str))
    tasks = min(len(jobs), array_limit())
    note(f"submitting {len(jobs)} run(s) as {tasks} task(s); their logs go to {folder}")

    array = f"0-{tasks - 1}%{at_a_time}" if at_a_time else f"0-{tasks - 1}"
    logs = str(folder).replace("%", "%%") + "/task-%a.log"
    task = shlex.join([*worker, str(folder)])
    submission = ["sbatch", "--wait", "--job-name=domaingen", f"--array={array}", f"--output={logs}", "--wrap", task]
    status = subprocess.run(submission, check=False).returncode
    if status and not any(folder.glob("task-*.log")):
        raise UserError("sbatch did not start the array: see its message above, and the SBATCH_* variables")

    outcomes = []
    for index in range(len(jobs)):
        path = folder / f"outcome-{index}.json"
        if path.exists():
            outcomes.append(Outcome(*json.loads(path.read_bytes())))
        else:
            outcomes.append(Outcome(error=f"its task ended early: see {folder / f'task-{index % tasks}.log'}"))
    return outcomes


def run_slurm_task(folder: Path, run_job: RunJob) -> None:
    jobs = json.loads((folder / "jobs.json").read_bytes())
    first = int(os.environ["SLURM_ARRAY_TASK_ID"])
    tasks = int(os.environ["SLURM_ARRAY_TASK_COUNT"])
    has_failed = False
    for index in range(first, len(jobs), tasks):
        fields = jobs[index]
        fields["given"] = {name: Path(value) if name in PATHS else value for name, value in fields["given"].items()}
        fields["choice"] = Choice(**fields["choice"])
        outcome = attempt(run_job, Job(**fields))
        note(outcome.summary or outcome.error)
        write_json(folder / f"outcome-{index}.json", outcome)
        has_failed |= bool(outcome.error)
    sys.exit(has_failed)
