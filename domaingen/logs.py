"""A run's TensorBoard events."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter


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
            writer.add_text("options", re.sub("(?m)^", "    ", json.dumps(config, indent=2, ensure_ascii=False)), 0)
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
    names = {"val_acc": "validation", "test_acc": held_out, "test_balanced_acc": f"{held_out}_balanced"}
    metrics = {f"final/{title}": result[name] for name, title in names.items() if result[name] is not None}
    settings = {name: str(value) if isinstance(value, list) else value for name, value in config.items()}
    with SummaryWriter(str(folder), filename_suffix=".hparams") as writer:
        writer.add_hparams(settings, metrics, run_name=".")
