"""What a run tells of itself while it goes: TensorBoard events, and where its time went."""

import json
import re
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from domaingen.hardware import synchronize

FIRST_SAVE_SECONDS = 1.0
LONGEST_SAVE_SECONDS = 60.0


def _quiet_about_disk_errors(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer thread raises its error again in the main thread, where it gets a clear message."""
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)


@contextmanager
def event_writer(folder: Path, config: Mapping[str, Any], resume_step: int = 0) -> Iterator[SummaryWriter]:
    threading.excepthook = _quiet_about_disk_errors
    # The purge hides whatever a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=resume_step + 1 if resume_step else 0, flush_secs=10) as writer:
        if not resume_step:
            as_code_block = textwrap.indent(json.dumps(config, indent=2, ensure_ascii=False), "    ")
            writer.add_text("options", as_code_block, 0)
        yield writer


def log_scalars(writer: SummaryWriter, row: Mapping[str, Any], step: int) -> None:
    for name, value in row.items():
        if isinstance(value, float) and name != "epoch":
            writer.add_scalar(re.sub("^(loss|val_acc)_", r"\1/", name), value, step)


def replace_images(folder: Path, paths: Iterable[Path]) -> None:
    """Shows these pictures in TensorBoard, in place of what `folder` has shown before."""
    for outdated in folder.glob("events.out.tfevents.*"):
        outdated.unlink()
    with SummaryWriter(str(folder)) as writer:
        for path in paths:
            writer.add_image(f"figures/{path.stem}", np.asarray(Image.open(path).convert("RGB")), 0, dataformats="HWC")


def log_hyperparameters(folder: Path, config: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    """For TensorBoard's HParams view. A trial's test set is a source that it left out."""
    held_out = "held_out_source" if result.get("trial") else "target"
    titles = {"val_acc": "validation", "test_acc": held_out, "test_balanced_acc": f"{held_out}_balanced"}
    metrics = {f"final/{title}": result[name] for name, title in titles.items() if result[name] is not None}
    settings = {name: str(value) if isinstance(value, list) else value for name, value in config.items()}
    # The first summary would fix the view's columns to those of one method. Without it, all runs' columns are merged.
    _, start, end = hparams(settings, metrics)
    with SummaryWriter(str(folder), filename_suffix=".hparams") as writer:
        assert writer.file_writer
        writer.file_writer.add_summary(start)
        writer.file_writer.add_summary(end)
        for name, value in metrics.items():
            writer.add_scalar(name, value)


class Clock:
    """Counts a run's seconds by phase, and says when it is time for a checkpoint."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)
        self.steps = 0
        self.saves = 0
        self.started_at = time.time()
        self.start = time.perf_counter()
        self.last_lap = self.start
        self.next_save = self.start

    def lap(self, phase: str) -> float:
        """Counts the time since the lap before toward `phase`."""
        synchronize(self.device)
        seconds = time.perf_counter() - self.last_lap
        self.last_lap += seconds
        self.seconds[phase] += seconds
        return seconds

    def start_steps(self) -> None:
        self.lap("set_up")
        self.next_save = self.last_lap + FIRST_SAVE_SECONDS

    def after_step(self) -> None:
        self.steps += 1
        if self.steps == 1:
            self.lap("first_step")

    @contextmanager
    def pause(self, phase: str) -> Iterator[None]:
        self.lap("other_steps")
        yield
        self.lap(phase)

    def save_is_due(self) -> bool:
        return time.perf_counter() >= self.next_save

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Saves come often at first, for the sake of short runs, and then cost a few percent at most."""
        self.lap("other_steps")
        yield
        cost = self.lap("checkpoints")
        wait = max(FIRST_SAVE_SECONDS, 15 * cost, (self.last_lap - self.start) / 3)
        self.next_save = self.last_lap + min(wait, LONGEST_SAVE_SECONDS)
        self.saves += 1

    def timing(self) -> dict[str, Any]:
        return {"started_at": self.started_at, "steps": self.steps, "saves": self.saves, "seconds": self.seconds}
