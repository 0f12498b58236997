"""The record of a backbone, and the pretrained weights of torchvision's and timm's models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from domaingen.errors import UserError

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "vit_base_patch14_dinov2.lvd142m"
# With a commit, the weights never change unseen, and a cached file needs no request.
COMMITS = {
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/ViT-B-16-SigLIP2": "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    f"timm/{DINOV2_SMALL}": "4610ca143709d58a633b6397a74412c2c3842454",
    f"timm/{DINOV2_BASE}": "4685c99dabffe5affac90bd99dbffd25801ae58d",
}

Shape = tuple[int, ...]
Built = tuple[nn.Module, int]  # a backbone's layers, and the width of their output


@dataclass(frozen=True)
class Backbone:
    """The defaults are those of a small network that is trained from scratch."""

    name: str
    build: Callable[[Shape], Built]  # with random weights, for inputs of this shape
    load: Callable[["Backbone", Shape, str], Built] | None = None  # with those of --weights
    weights: str = "none"  # what --weights calls its own
    mean: tuple[float, ...] = (127.5,)  # of pixels from 0 to 255
    std: tuple[float, ...] = (127.5,)
    image_size: int = 32
    size_for_small_images: int = 32
    min_size: int = 4
    interpolation: str = "bilinear"
    load_head: Callable[[nn.Sequential, str], None] | None = None  # for AlexNet's fc6 and fc7
    text_embeddings: Callable[[Sequence[str], str, Path], Tensor] | None = None  # of names, given --weights and a cache
    gflop: float = 0.0  # for one image of `image_size`, where it is known
    download: str = ""
    lr_ratio: float = 0.15  # how gently the strong recipe fine-tunes it
    folds_batch_norm: bool = True  # timm's norms can hold an activation, or feed the next convolution
    fits_a_graph: bool = True  # some timm models consult the host, which a CUDA graph cannot record

    @property
    def is_pretrained(self) -> bool:
        return self.load is not None


BACKBONES: dict[str, Backbone] = {}  # models.py fills it


def register(backbone: Backbone) -> None:
    BACKBONES[backbone.name] = backbone


def find_backbone(name: str) -> Backbone:
    return BACKBONES.get(name) or timm_backbone(name)


def from_the_hub(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download  # slow to import

    return hf_hub_download(repository, file, revision=COMMITS[repository])


def torchvision_weights(origin: str, weights: str) -> dict[str, Tensor]:
    """`origin` is a URL, or a repository on huggingface.co."""
    if weights != "imagenet":
        return read_state_dict(Path(weights))
    is_url = origin.startswith("https://")
    try:
        if is_url:
            return torch.hub.load_state_dict_from_url(origin, check_hash=True, weights_only=True)
        return load_file(from_the_hub(origin, "model.safetensors"))
    except Exception as error:  # each client has its own kinds
        link = origin if is_url else f"https://huggingface.co/{origin} (model.safetensors)"
        raise UserError(
            f"could not download the ImageNet weights: {error}\n"
            f"Fetch them from {link} and pass --weights FILE, or train from scratch with --weights none."
        ) from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return {name.removeprefix("module."): value for name, value in state.get("state_dict", state).items()}
    except Exception as error:  # damaged files raise many kinds
        raise UserError(f"--weights: {path} is not a state dict in .pth or .safetensors format") from error


def fill(wanted: dict[str, Tensor], state: dict[str, Tensor], weights: str) -> None:
    for name, value in wanted.items():
        if "num_batches" in name:
            continue
        if name not in state or state[name].shape != value.shape:
            raise UserError(
                f"--weights: {weights} does not fit this --backbone: it has no {name} of shape {list(value.shape)}"
            )
        value.copy_(state[name])


def load_torchvision(origin: str, backbone: Backbone, shape: Shape, weights: str) -> Built:
    layers, width = backbone.build(shape)
    wanted = layers.state_dict()
    state = torchvision_weights(origin, weights)
    fill(wanted, state, weights)
    for name in state:
        if name.startswith("layer") and name not in wanted:
            raise UserError(f"--weights: {weights} is from a deeper network than {backbone.name}: it has {name}")
    return layers, width


def load_hidden_layers(origin: str, head: nn.Sequential, weights: str) -> None:
    fill(head[:-1].state_dict(prefix="classifier."), torchvision_weights(origin, weights), weights)


def timm_config(name: str) -> Any:
    """How a timm model wants its input, and where its weights are. It reads no network."""
    import timm  # slow to import

    known = timm.list_models(include_tags="." in name)
    if name not in known:
        similar = get_close_matches(name, known, cutoff=0.7)
        hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
        raise UserError(f"--backbone: '{name}' is neither a timm model nor a backbone of models.py.{hint}")
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def timm_model(name: str, side: int, **loading: Any) -> nn.Module:
    """It has no classifier."""
    import timm

    config = timm_config(name)
    if config.fixed_input_size and side != config.input_size[-1]:
        loading["img_size"] = side
    return timm.create_model(name, num_classes=0, **loading)


@torch.no_grad()
def with_width(name: str, layers: nn.Module, side: int) -> Built:
    try:
        return layers, layers.eval()(torch.zeros(1, 3, side, side)).shape[1]
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise wrong_size(name, side, error) from error


def wrong_size(name: str, side: int, error: Exception) -> UserError:
    own = timm_config(name).input_size[-1]
    return UserError(f"--backbone {name} cannot take --image-size {side} ({error}). Its own is {own}.")


def build_timm(name: str, shape: Shape) -> Built:
    try:
        layers = timm_model(name, shape[-1])
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise wrong_size(name, shape[-1], error) from error
    return with_width(name, layers, shape[-1])


def load_timm(backbone: Backbone, shape: Shape, weights: str) -> Built:
    """timm's own loader also fits position embeddings to the image size."""
    name = backbone.name
    config = timm_config(name)
    source: dict[str, Any] = {}
    if weights != "pretrained":
        source = {"file": weights, "custom_load": False}
    elif f"timm/{name}" in COMMITS:
        source = {"hf_hub_id": f"timm/{name}@{COMMITS[f'timm/{name}']}"}
    try:
        layers = timm_model(name, shape[-1], pretrained=True, pretrained_cfg_overlay=source)
    except Exception as error:  # each client and format has its own kinds
        build_timm(name, shape)  # it raises if the image size is at fault
        if weights != "pretrained":
            raise UserError(f"--weights: {weights} is not a timm state dict of {name}: {error!s:.300}") from error
        origin = f"https://huggingface.co/{config.hf_hub_id}" if config.hf_hub_id else config.url
        remedy = f"Fetch them from {origin} and pass" if origin else "Pass"
        raise UserError(
            f"could not download the weights of {name}: {error}\n{remedy} --backbone {name} --weights FILE."
        ) from error
    return with_width(name, layers, shape[-1])


@cache
def timm_backbone(name: str) -> Backbone:
    config = timm_config(name)
    size = 224 if "dinov2" in name else config.input_size[-1]  # it lists 518, the size of its last pretraining steps
    return Backbone(
        name,
        partial(build_timm, name),
        load_timm,
        weights="pretrained",
        mean=tuple(255.0 * value for value in config.mean),
        std=tuple(255.0 * value for value in config.std),
        image_size=size,
        size_for_small_images=size,
        interpolation="bilinear" if config.interpolation == "bilinear" else "bicubic",
        gflop={DINOV2_SMALL: 12, DINOV2_BASE: 46}.get(name, 20),  # for the others it is a guess
        download="its weights",
        lr_ratio=0.004,
        folds_batch_norm=False,
        fits_a_graph=name == DINOV2_SMALL,
    )
