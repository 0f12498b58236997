"""Pretrained weights, by name or from a file."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from backbones import timm_config, timm_model
from config import BUILT_IN
from messages import UserError
from models import Classifier

HUB = {"resnet18": "timm/resnet18.tv_in1k", "resnet50": "timm/resnet50.tv_in1k"}  # torchvision's, as the paper used
ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"


def _download(backbone: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    try:
        if backbone in HUB:
            return load_file(hf_hub_download(HUB[backbone], "model.safetensors"))
        return torch.hub.load_state_dict_from_url(ALEXNET_URL, check_hash=True, weights_only=True)
    except Exception as error:  # each client has its own kinds
        origin = f"https://huggingface.co/{HUB[backbone]} (model.safetensors)" if backbone in HUB else ALEXNET_URL
        raise UserError(
            f"could not download the ImageNet weights of {backbone}: {error}\n"
            f"Fetch them from {origin} and pass --weights FILE, or train from scratch with --weights none."
        ) from error


def _read(path: Path) -> dict[str, Tensor]:
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return {name.removeprefix("module."): value for name, value in state.get("state_dict", state).items()}
    except Exception as error:  # damaged files raise many kinds
        raise UserError(f"--weights: {path} is not a state dict in .pth or .safetensors format") from error


def _from_timm(name: str, side: int, weights: str) -> dict[str, Tensor]:
    """timm's own loader, which also fits position embeddings to the image size."""
    source = {} if weights == "pretrained" else {"pretrained_cfg_overlay": {"file": weights, "custom_load": False}}
    try:
        return timm_model(name, side, pretrained=True, **source).state_dict()
    except Exception as error:  # each client and format has its own kinds
        if source:
            raise UserError(f"--weights: {weights} is not a timm state dict of {name}: {error!s:.300}") from error
        config = timm_config(name)
        origin = f"https://huggingface.co/{config.hf_hub_id}" if config.hf_hub_id else config.url
        raise UserError(
            f"could not download the weights of {name}: {error}\n"
            + (f"Fetch them from {origin} and pass " if origin else "Pass ")
            + f"--backbone {name} --weights FILE."
        ) from error


def load_pretrained(network: Classifier, weights: str) -> None:
    """Fills the backbone, and AlexNet's fc6 and fc7. The built-in ones take torchvision's names."""
    if weights == "none":
        return
    backbone = network.spec.backbone
    if backbone not in BUILT_IN:
        network.backbone.load_state_dict(_from_timm(backbone, network.spec.image_size, weights))
        return
    state = _download(backbone) if weights == "imagenet" else _read(Path(weights))
    wanted = {name: value for name, value in network.backbone.state_dict().items() if "num_batches" not in name}
    if backbone == "alexnet" and not network.spec.neck:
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
