"""The feature extractors: the papers', a modern small CNN, and timm's."""

from difflib import get_close_matches
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from config import BUILT_IN
from messages import UserError
from winograd import use_winograd


class _StemPool(torch.autograd.Function):
    WINDOW = ([3, 3], [2, 2], [1, 1], [1, 1], False)  # size, stride, padding, dilation, ceil_mode

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        pooled, winners = torch.ops.aten.max_pool2d_with_indices(x, *_StemPool.WINDOW)
        ctx.save_for_backward(winners)
        ctx.layout = x.shape, x.stride()
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        like_x = grad.new_empty_strided(*ctx.layout)  # only its layout is read
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, like_x, *_StemPool.WINDOW, *ctx.saved_tensors)


class StemPool(nn.Module):
    """ResNet's max pooling, without keeping its input for the backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        return _StemPool.apply(x)


class Magnitude(nn.Module):
    """In place of the first ReLU: an edge then looks the same whichever of its sides is the dark one."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class GlobalMax(nn.Module):
    """Unlike adaptive pooling, it has a deterministic gradient on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


def modern_cnn(channels: int) -> tuple[nn.Module, int]:
    """Each image is standardised, then passes five 3x3 convolutions with BatchNorm, and global max pooling."""

    def convolution(n_in: int, n_out: int, shifted: bool = True) -> list[nn.Module]:
        return [nn.Conv2d(n_in, n_out, 3, padding=1, bias=False), nn.BatchNorm2d(n_out, affine=shifted)]

    return nn.Sequential(
        nn.GroupNorm(1, channels, affine=False),
        *convolution(channels, 32, shifted=False), Magnitude(), nn.MaxPool2d(2),
        *convolution(32, 64), nn.ReLU(inplace=True),
        *convolution(64, 64), nn.MaxPool2d(2), nn.ReLU(inplace=True),
        *convolution(64, 128), nn.ReLU(inplace=True),
        *convolution(128, 128), GlobalMax(), nn.ReLU(),
    ), 128  # fmt: skip


def timm_config(name: str) -> Any:
    """How a timm model wants its input, and where its weights are. It reads no network."""
    import timm  # slow to import

    untagged = "." not in name
    if name not in (known := timm.list_models(include_tags=not untagged)):
        similar = get_close_matches(name, known, cutoff=0.7)
        hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
        raise UserError(f"--backbone: '{name}' is neither a timm model nor one of: {', '.join(BUILT_IN)}.{hint}")
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def timm_model(name: str, side: int, **loading: Any) -> nn.Module:
    """Without its classifier."""
    import timm

    config = timm_config(name)
    resized: dict[str, Any] = {"img_size": side} if config.fixed_input_size and side != config.input_size[-1] else {}
    return timm.create_model(name, num_classes=0, **resized, **loading)


def _timm_backbone(name: str, side: int) -> tuple[nn.Module, int]:
    try:
        network = timm_model(name, side)
        with torch.no_grad():
            return network, network.eval()(torch.zeros(1, 3, side, side)).shape[1]
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        own = timm_config(name).input_size[-1]
        raise UserError(f"--backbone {name} cannot take --image-size {side} ({error}). Its own is {own}.") from error


def build_backbone(name: str, shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """The backbone for inputs of `shape`, and the width of its output."""
    if name == "mlp":
        return nn.Flatten(), prod(shape)
    if name == "cnn":
        side = ((shape[-1] - 4) // 2 - 4) // 2
        return nn.Sequential(  # pooling before the ReLU gives the same values for a quarter of the work
            nn.Conv2d(shape[0], 32, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True),
            nn.Flatten(), nn.Linear(64 * side * side, 256), nn.ReLU(inplace=True),
        ), 256  # fmt: skip
    if name == "modern_cnn":
        return modern_cnn(shape[0])
    if name not in BUILT_IN:
        return _timm_backbone(name, shape[-1])
    from torchvision.models import get_model  # slow to import

    network = get_model(name)
    use_winograd(network)
    if name == "alexnet":  # F ends at pool5
        network.classifier = nn.Identity()
        if 223 <= shape[-1] <= 254:  # pool5 is 6x6 already, and adaptive pooling has no deterministic CUDA gradient
            network.avgpool = nn.Identity()
        return network, 256 * 6 * 6
    # As in the CNN, the ReLU moves behind the pooling. Nothing then keeps the largest activation: 0.6 GB at 192 images.
    network.relu, network.maxpool = nn.Identity(), nn.Sequential(StemPool(), nn.ReLU(inplace=True))
    width, network.fc = network.fc.in_features, nn.Identity()
    return network, width
