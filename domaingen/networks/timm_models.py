"""Any of timm's models as a backbone."""

from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from domaingen.errors import UserError
from domaingen.networks.network import Backbone, Network, Shape

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


def timm_config(name: str) -> Any:
    """How a timm model wants its input, and where its weights are. It reads no network."""
    import timm  # slow to import

    untagged = "." not in name
    if name not in (known := timm.list_models(include_tags=not untagged)):
        similar = get_close_matches(name, known, cutoff=0.7)
        hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
        raise UserError(f"--backbone: '{name}' is neither a timm model nor a backbone of models.py.{hint}")
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def timm_model(name: str, side: int, **loading: Any) -> nn.Module:
    """Without its classifier."""
    import timm

    config = timm_config(name)
    resized: dict[str, Any] = {"img_size": side} if config.fixed_input_size and side != config.input_size[-1] else {}
    return timm.create_model(name, num_classes=0, **resized, **loading)


def build_timm(name: str, shape: Shape) -> tuple[nn.Module, int]:
    side = shape[-1]
    try:
        network = timm_model(name, side)
        with torch.no_grad():
            return network, network.eval()(torch.zeros(1, 3, side, side)).shape[1]
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        own = timm_config(name).input_size[-1]
        raise UserError(f"--backbone {name} cannot take --image-size {side} ({error}). Its own is {own}.") from error


def _load(name: str, network: Network, weights: str) -> None:
    """timm's own loader, which also fits position embeddings to the image size."""
    source = {} if weights == "pretrained" else {"pretrained_cfg_overlay": {"file": weights, "custom_load": False}}
    try:
        network.backbone.load_state_dict(timm_model(name, network.image_size, pretrained=True, **source).state_dict())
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


@cache
def timm_backbone(name: str) -> Backbone:
    config = timm_config(name)
    size = 224 if "dinov2" in name else config.input_size[-1]  # it lists 518, the size of its last pretraining steps
    mean, std = (tuple(255.0 * value for value in values) for values in (config.mean, config.std))
    return Backbone(
        name, partial(build_timm, name), partial(_load, name), "pretrained", mean, std, size, size,
        interpolation="bilinear" if config.interpolation == "bilinear" else "bicubic",
        download="its weights, once", lr_ratio=0.004, plain_layers=False, fits_a_graph=name == DINOV2_SMALL,
    )  # fmt: skip
