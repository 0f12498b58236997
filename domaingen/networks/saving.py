"""best.pt and last.pt. They hold tensors and plain values only, so loading one runs no code.

A frozen backbone is stored once. A checkpoint that lacks it names the file that has it, as `backbone_file`.
"""

import os
import zipfile
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from domaingen.cli import program
from domaingen.data.viewing import DECLARED, PLAIN
from domaingen.errors import UserError
from domaingen.features import hash_of
from domaingen.method import Method, settings_of
from domaingen.networks.network import Network
from domaingen.storage import FORMAT_VERSION, atomic_write, exclusive, slug, stamp

Weights = dict[str, Tensor]
Checkpoint = dict[str, Any]


class Damaged(UserError):
    """A checkpoint that training can write again."""


def backbone_part(weights: Weights) -> Weights:
    return {name: value for name, value in weights.items() if name.startswith("backbone.")}


def frozen_weights(network: Network) -> Weights:
    return network.pretrained_layers.state_dict(prefix="backbone.")


def checkpoint_of(method: Method, weights: Weights) -> Checkpoint:
    network = method.network
    content = {"spec": asdict(network.spec), "precision": network.precision, "weights": weights}
    if network.frozen:
        content["backbone_file"] = "best.pt"  # it gets there when the run ends
    if not network.is_as_specified():
        content["method"] = {"name": method.name, "settings": settings_of(method.options), **asdict(method.problem)}
    return content


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    weights = {name: value.cpu() for name, value in content["weights"].items()}
    with atomic_write(path) as file:
        try:
            torch.save(content | {"format_version": FORMAT_VERSION, "weights": weights}, file)
        except RuntimeError as error:  # PyTorch hides a full disk behind its own complaint
            raise error.__context__ or error from None


def write_shared_backbone(network: Network, out: Path) -> str:
    """Stores it for all the runs under `out`, and returns its path from a run's folder."""
    path = out / "backbones" / f"{slug(network.kind.name)}-{hash_of(network.pretrained_layers)}.pt"
    with exclusive(path.parent):
        if not is_sound(path):
            write_checkpoint(path, {"weights": frozen_weights(network)})
    return f"../backbones/{path.name}"


def read_file(path: Path) -> Checkpoint:
    """The content of this one file, in the present format."""
    if not path.is_file():
        raise Damaged(f"there is no checkpoint {path}. The neural methods write best.pt in the run's folder.")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:  # PyTorch writes checksums, but does not read them
                unpacked_size = sum(entry.file_size for entry in archive.infolist())
                if unpacked_size > path.stat().st_size or archive.testzip():
                    raise ValueError("a checksum is wrong")
            file.seek(0)
            content: Checkpoint = torch.load(file, "cpu", weights_only=True)
            version = int(content["format_version"])
        except Exception as error:  # damaged files raise many kinds
            raise Damaged(
                f"{path} is damaged, or is not a checkpoint of this project. Restore it or train again."
            ) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    if version < 3 and isinstance(content.get("spec"), dict):
        migrate_to_format_3(content)
    return content


def migrate_to_format_3(content: Checkpoint) -> None:
    spec = content["spec"]
    spec["viewer"] = DECLARED if spec.pop("as_declared", False) else PLAIN
    if "progress" in content:  # every step logged every metric
        progress = content["progress"]
        names = progress.pop("names")
        steps = progress["step"] - (progress["rows"][-1]["step"] if progress["rows"] else 0)
        progress["sums"] = dict(zip(names, progress["sums"], strict=True)) if steps else {}
        progress["counts"] = dict.fromkeys(progress["sums"], steps)


def read_checkpoint(path: Path) -> Checkpoint:
    """With all of its weights, from whichever files they lie in."""
    content = read_file(path)
    holder = content
    for _ in range(2):  # last.pt may point to best.pt, and that to a shared backbone
        if "backbone_file" not in holder:
            break
        other = Path(os.path.normpath(path.resolve().parent / holder["backbone_file"]))
        if not other.is_file():
            raise Damaged(
                f"{path} needs its backbone, {other}. Before moving a sweep's checkpoint, make it whole: "
                f"{' '.join(program('checkpoints'))} RUN/best.pt model.pt"
            )
        holder = read_file(other)
    if "backbone_file" in holder:
        raise Damaged(f"{path} has no backbone yet, because its run has not finished. Run its command again.")
    content["weights"] |= backbone_part(holder["weights"])
    content.pop("backbone_file", None)
    return content


def read_if_sound(path: Path) -> Checkpoint | None:
    try:
        return read_file(path)
    except Damaged:
        return None


def is_sound(path: Path) -> bool:
    return _is_sound(path, *stamp(path))


@cache
def _is_sound(path: Path, *file_version: object) -> bool:
    return read_if_sound(path) is not None
