"""The record of a backbone, and what training and prediction ask of the classifier in models.py."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

from domaingen.data.images import Reading
from domaingen.fast.int8 import use_int8
from domaingen.hardware import image_layout

Shape = tuple[int, ...]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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
    interpolation: str = "bilinear"
    # Of an image-text model: an embedding for each class name, given --weights and the cache folder
    describe: Callable[[Sequence[str], str, Path], Tensor] | None = None
    gflop: float = 0.0  # for one image of `image_size`, where it is known
    download: str = ""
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
    backbone: nn.Module
    backbone_dim: int
    neck: nn.Sequential
    head: nn.Sequential
    invariant_dim: int  # how many features come before DisEnt's domain-specific ones
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: Any, kind: Backbone, shares: "Network | None" = None) -> None:
        """With `shares`, it uses that network's backbone and builds none."""
        super().__init__()
        self.spec, self.kind, self.precision, self.freeze_bn = spec, kind, "fp32", False
        self.is_image, self.image_size = len(spec.input_shape) == 3, int(spec.image_size)
        shape = (spec.input_shape[0], spec.image_size, spec.image_size) if self.is_image else spec.input_shape
        self.backbone, self.backbone_dim = (shares.backbone, shares.backbone_dim) if shares else kind.build(shape)
        mean, std = (torch.tensor(values).view(-1, *[1] * (len(shape) - 1)) for values in (spec.mean, spec.std))
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.place(self.scale.device)

    def load_pretrained(self, weights: str) -> None:
        if self.kind.load and weights != "none":
            self.kind.load(self, weights)

    def place(self, device: torch.device) -> Self:
        self.backbone.to(memory_format=image_layout(device))
        return self.to(device)

    @property
    def reading(self) -> Reading:
        """How it wants its images."""
        spec = self.spec
        return Reading(spec.input_shape[1], spec.input_shape[0], spec.interpolation, spec.pad, spec.viewer)

    def _autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return torch.autocast(x.device.type, HALVES[self.precision]) if self.precision in HALVES else nullcontext()

    def backbone_output(self, pixels: Tensor) -> Tensor:
        if self.is_image and pixels.ndim == 2:  # it was computed before: see training/frozen.py
            return pixels
        x = torch.addcmul(self.shift, pixels.to(self.scale.dtype), self.scale)  # grey broadcasts to ImageNet's RGB
        x = resized(x, self.image_size)
        if not isinstance(self.backbone, nn.Flatten):
            x = x.to(memory_format=image_layout(x.device))
        with self._autocast(x):
            return self.backbone(x)

    def features(self, pixels: Tensor) -> Tensor:
        """F(X), as (N, feature_dim). It runs in half precision if asked; the heads and losses never do."""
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

    def for_inference(self) -> Self:
        """The same function, faster. It cannot be trained or saved afterwards."""
        self.eval().requires_grad_(False)
        if self.precision == "int8":
            use_int8(self.backbone)
        return self.fold_batch_norms()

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

    def probabilities(self, features: Tensor) -> Tensor:
        return (self.classify(features) / self.spec.temperature).softmax(1)
