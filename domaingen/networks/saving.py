"""best.pt and last.pt. They hold tensors and plain values only, so loading one runs no code."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from domaingen.errors import UserError
from domaingen.networks.network import Network
from domaingen.storage import FORMAT_VERSION, atomic_write


def save_checkpoint(path: Path, network: Network, weights: dict[str, Tensor], **extra: Any) -> None:
    precision = "bf16" if network.bf16 else "fp32"
    content = {
        "format_version": FORMAT_VERSION,
        "spec": asdict(network.spec),
        "precision": precision,
        "weights": {name: value.cpu() for name, value in weights.items()},
    }
    with atomic_write(path) as file:
        try:
            torch.save(content | extra, file)
        except RuntimeError as error:  # PyTorch hides a full disk behind its own complaint
            raise error.__context__ or error from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}. The neural methods write best.pt in the run's folder.")
    with path.open("rb") as file:
        try:
            content: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
            version = content["format_version"]
        except Exception as error:  # damaged files raise many kinds
            raise UserError(
                f"{path} is damaged, or is not a checkpoint of this project. Restore it or train again."
            ) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    return content
