"""best.pt and last.pt. They hold tensors and plain values only, so loading one runs no code."""

import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from domaingen.cli import program
from domaingen.data.viewing import DECLARED, PLAIN
from domaingen.errors import UserError
from domaingen.networks.network import Network
from domaingen.storage import FORMAT_VERSION, atomic_write

Weights = dict[str, Tensor]


def of_backbone(weights: Weights, inside: bool = True) -> Weights:
    return {name: value for name, value in weights.items() if name.startswith("backbone.") == inside}


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    weights = {name: value.cpu() for name, value in content["weights"].items()}
    with atomic_write(path) as file:
        try:
            torch.save(content | {"format_version": FORMAT_VERSION, "weights": weights}, file)
        except RuntimeError as error:  # PyTorch hides a full disk behind its own complaint
            raise error.__context__ or error from None


def save_checkpoint(path: Path, network: Network, weights: Weights, **extra: Any) -> None:
    write_checkpoint(path, {"spec": asdict(network.spec), "precision": network.precision, "weights": weights, **extra})


def read_checkpoint(path: Path, whole: bool = True) -> dict[str, Any]:
    """With `whole`, a frozen backbone that is stored in another file joins the weights."""
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}. The neural methods write best.pt in the run's folder.")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:  # PyTorch writes checksums, but does not read them
                if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size or archive.testzip():
                    raise ValueError("a checksum is wrong")
            file.seek(0)
            content: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
            version = int(content["format_version"])
        except Exception as error:  # damaged files raise many kinds
            raise Damaged(
                f"{path} is damaged, or is not a checkpoint of this project. Restore it or train again."
            ) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    if version < 3 and isinstance(content.get("spec"), dict):
        content["spec"]["viewer"] = DECLARED if content["spec"].pop("as_declared", False) else PLAIN
    if whole and "backbone_file" in content:
        if not (other := path.resolve().parent / content.pop("backbone_file")).is_file():
            raise Damaged(
                f"{path} needs its backbone, {os.path.normpath(other)}. Before moving a sweep's checkpoint, make "
                f"it whole: {' '.join(program('checkpoints'))} RUN/best.pt model.pt"
            )
        content["weights"] |= of_backbone(read_checkpoint(other, whole=False)["weights"])
    return content


class Damaged(UserError):
    """A checkpoint that training can write again."""


def read_if_sound(path: Path, whole: bool = True) -> dict[str, Any] | None:
    try:
        return read_checkpoint(path, whole) if path.exists() else None
    except Damaged:
        return None
