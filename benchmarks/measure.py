"""Times a command in a process of its own. It imports no PyTorch, whose memory the child would inherit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Measured:
    started_at: float
    seconds: float
    peak_gb: float  # resident, mapped files included
    private_gb: float  # the part of it that the kernel cannot reclaim (Linux only)
    output: str

    def json(self) -> Any:
        return json.loads(self.output.splitlines()[-1])

    @property
    def folder(self) -> Path:
        """Of a trainer's run."""
        return Path(self.output.splitlines()[-1])

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes())


def _private_kb(pid: int) -> int:
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if sys.platform == "linux" else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def python(*arguments: object) -> Measured:
    """Runs this interpreter in the project's root."""
    clean = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}  # ours set it
    words = [sys.executable, *map(str, arguments)]
    private_kb = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started_at = time.time()
        process = subprocess.Popen(words, cwd=ROOT, env=clean, stdout=output, stderr=errors)
        while True:
            ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            if ended:
                break
            private_kb = max(private_kb, _private_kb(process.pid))
            time.sleep(0.02)
        seconds = time.time() - started_at
        process.returncode = os.waitstatus_to_exitcode(status)
        for stream in (output, errors):
            stream.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(words)} failed with status {process.returncode}:\n{errors.read()[-2000:]}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(started_at, seconds, peak_bytes / 1e9, private_kb * 1024 / 1e9, output.read())
