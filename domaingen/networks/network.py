"""The record of a backbone, and what training and prediction ask of the classifier in models.py."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Backbone:
    """The defaults are those of a small network that is trained from scratch."""

    name: str
    build: Callable[[Shape], tuple[nn.Module, int]]  # the module for inputs of this shape, and the width of its output
    load: Callable[["Network", str], None] | None = None  # fills it from --weights
    weights: str = "none"  # what --weights calls its own
    mean: tuple[float, ...] = (127.5,)  # of pixels from 0 to 255
    std: tuple[float, ...] = (127.5,)
    image_size: int = 32
    size_for_small_images: int = 32
    min_size: int = 4
    lr_ratio: float = 0.15  # how gently the strong recipe fine-tunes it
    plain_layers: bool = True  # timm's norms can hold an activation, or feed the next convolution
    fits_a_graph: bool = True  # some timm models consult the host, which a CUDA graph cannot record


def resized(x: Tensor, size: int) -> Tensor:
    """Generated domains are kept at their own size; decoded files and precomputed features pass through."""
    if x.ndim != 4 or x.shape[-1] == size:
        return x
    return interpolate(x, size, mode="bilinear", antialias=x.shape[-1] > size)


class Network(nn.Module):
    """pixels -> backbone -> neck -> features -> head -> class logits. Pixels are (N, C, H, W), from 0 to 255."""

    spec: Any  # a dataclass that rebuilds it
    neck: nn.Sequential
    head: nn.Sequential
    invariant_dim: int  # how many features come before DisEnt's domain-specific ones
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: Any, kind: Backbone) -> None:
        super().__init__()
        self.spec, self.kind, self.bf16, self.freeze_bn = spec, kind, False, False
        self.is_image, self.image_size = len(spec.input_shape) == 3, int(spec.image_size)
        shape = (spec.input_shape[0], spec.image_size, spec.image_size) if self.is_image else spec.input_shape
        self.backbone, self.backbone_dim = kind.build(shape)
        mean, std = (torch.tensor(values).view(-1, *[1] * (len(shape) - 1)) for values in (spec.mean, spec.std))
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.backbone.to(memory_format=torch.channels_last)

    def _autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return torch.autocast(x.device.type, torch.bfloat16) if self.bf16 else nullcontext()

    def backbone_output(self, pixels: Tensor) -> Tensor:
        if self.is_image and pixels.ndim == 2:  # it was computed before: see training/frozen.py
            return pixels
        x = torch.addcmul(self.shift, pixels.to(self.scale.dtype), self.scale)  # grey broadcasts to ImageNet's RGB
        x = resized(x, self.image_size)
        if not isinstance(self.backbone, nn.Flatten):
            x = x.to(memory_format=torch.channels_last)
        with self._autocast(x):
            return self.backbone(x)

    def features(self, pixels: Tensor) -> Tensor:
        """F(X), as (N, feature_dim). It runs in bf16 if asked; the heads and losses never do."""
        z = self.backbone_output(pixels)
        with self._autocast(z):
            return self.neck(z).to(self.scale.dtype)

    def encoder_parameters(self) -> list[nn.Parameter]:
        return [*self.backbone.parameters(), *self.neck.parameters()]

    def fold_batch_norms(self) -> Self:
        """For inference only: each BatchNorm goes into the convolution before it, which saves a pass over memory."""
        if not self.kind.plain_layers:
            return self
        for block in list(self.backbone.eval().modules()):
            for (first, conv), (second, norm) in pairwise(list(block.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    block.add_module(first, fuse_conv_bn_eval(conv, norm))
                    block.add_module(second, nn.Identity())
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        return self

    def classify(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))
