"""Weights for torchvision's networks, downloaded or from a file."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from domaingen.errors import UserError
from domaingen.networks.network import Network


def _download(backbone: str, origin: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    is_url = origin.startswith("https://")
    try:
        if is_url:
            return torch.hub.load_state_dict_from_url(origin, check_hash=True, weights_only=True)
        return load_file(hf_hub_download(origin, "model.safetensors"))
    except Exception as error:  # each client has its own kinds
        link = origin if is_url else f"https://huggingface.co/{origin} (model.safetensors)"
        raise UserError(
            f"could not download the ImageNet weights of {backbone}: {error}\n"
            f"Fetch them from {link} and pass --weights FILE, or train from scratch with --weights none."
        ) from error


def _read(path: Path) -> dict[str, Tensor]:
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return {name.removeprefix("module."): value for name, value in state.get("state_dict", state).items()}
    except Exception as error:  # damaged files raise many kinds
        raise UserError(f"--weights: {path} is not a state dict in .pth or .safetensors format") from error


def load_torchvision(origin: str, network: Network, weights: str) -> None:
    """Fills the backbone, and AlexNet's fc6 and fc7. `origin` is a URL, or a repository on huggingface.co."""
    backbone = network.kind.name
    state = _download(backbone, origin) if weights == "imagenet" else _read(Path(weights))
    wanted = {name: value for name, value in network.backbone.state_dict().items() if "num_batches" not in name}
    if len(network.head) > 1 and not network.neck:
        wanted |= network.head[:-1].state_dict(prefix="classifier.")
    for name, value in wanted.items():
        if getattr(state.get(name), "shape", None) != value.shape:
            raise UserError(
                f"--weights: {weights} does not fit {backbone}: it has no {name} of shape {list(value.shape)}"
            )
        value.copy_(state[name])
    if extra := [
        name for name in state if name.startswith("layer") and name not in wanted and "num_batches" not in name
    ]:
        raise UserError(f"--weights: {weights} is from a deeper network than --backbone {backbone}: it has {extra[0]}")
