"""Heads, and the classifier that joins them to a backbone. A `Spec` alone rebuilds a network."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

from backbones import build_backbone, timm_config
from config import BUILT_IN, FROM_SCRATCH

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # of pixels from 0 to 255


@dataclass(frozen=True)
class Head:
    """Fully connected layers with ReLUs between them."""

    hidden: tuple[int, ...] = ()
    dropout_before: tuple[int, ...] = ()  # the layers, from 0, whose input is dropped with probability 0.5
    xavier_gain: float | None = None
    normalize_input: bool = False

    def build(self, n_in: int, n_out: int) -> nn.Sequential:
        layers: list[nn.Module] = [nn.LayerNorm(n_in, elementwise_affine=False)] if self.normalize_input else []
        for i, (a, b) in enumerate(pairwise((n_in, *self.hidden, n_out))):
            linear = nn.Linear(a, b)
            if self.xavier_gain:
                nn.init.xavier_uniform_(linear.weight, self.xavier_gain)
                nn.init.zeros_(linear.bias)
            layers += [*[nn.Dropout(0.5)] * (i in self.dropout_before), linear, nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def build_many(self, count: int, n_in: int, n_out: int) -> nn.Sequential:
        """`count` independent heads that run as one: (count, N, n_in) -> (count, N, n_out)."""
        heads = [self.build(n_in, n_out) for _ in range(count)]
        layers = zip(*heads, strict=True)
        return nn.Sequential(*(StackedLinear(same) if isinstance(same[0], nn.Linear) else same[0] for same in layers))


class StackedLinear(nn.Module):
    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))  # (K, in, out)
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, z: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, z, self.weight)


@dataclass(frozen=True)
class Spec:
    """pixels -> backbone -> neck -> features -> head -> class logits."""

    classes: tuple[str, ...]
    input_shape: tuple[int, ...]  # (C, H, W) as decoded, or (D,) for precomputed features
    image_size: int  # what the backbone sees
    mean: tuple[float, ...]
    std: tuple[float, ...]
    backbone: str
    neck: tuple[int, ...] = ()  # widths of fully connected layers
    domain_dim: int = 0  # extra units in the last of them, which hold DisEnt's domain-specific features
    head: Head = Head()
    head_reads_domain: bool = False


def pixel_statistics(backbone: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation by which a backbone expects pixels from 0 to 255 to be normalised."""
    if backbone in BUILT_IN:
        return ((127.5,), (127.5,)) if backbone in FROM_SCRATCH else (IMAGENET_MEAN, IMAGENET_STD)
    config = timm_config(backbone)
    return tuple(255.0 * value for value in config.mean), tuple(255.0 * value for value in config.std)


def resized(x: Tensor, size: int) -> Tensor:
    """Generated domains are kept at their own size; decoded files and precomputed features pass through."""
    if x.ndim != 4 or x.shape[-1] == size:
        return x
    return interpolate(x, size, mode="bilinear", antialias=x.shape[-1] > size)


class Classifier(nn.Module):
    """The feature extractor F and the classifier T. It takes raw pixels, from 0 to 255, as (N, C, H, W)."""

    scale: Tensor
    shift: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, self.bf16, self.freeze_bn = spec, False, False
        self.is_image = len(spec.input_shape) == 3
        shape = (spec.input_shape[0], spec.image_size, spec.image_size) if self.is_image else spec.input_shape
        self.backbone, width = build_backbone(spec.backbone, shape)
        self.neck = nn.Sequential()
        if spec.neck:
            self.neck = Head(spec.neck[:-1]).build(width, spec.neck[-1] + spec.domain_dim).append(nn.ReLU())
        self.invariant_dim = spec.neck[-1] if spec.neck else width
        self.feature_dim = self.invariant_dim + spec.domain_dim
        self.head_reads = self.feature_dim if spec.head_reads_domain else self.invariant_dim
        self.head = spec.head.build(self.head_reads, len(spec.classes))
        mean, std = (torch.tensor(values).view(-1, *[1] * (len(shape) - 1)) for values in (spec.mean, spec.std))
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.backbone.to(memory_format=torch.channels_last)

    def _autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return torch.autocast(x.device.type, torch.bfloat16) if self.bf16 else nullcontext()

    def backbone_output(self, pixels: Tensor) -> Tensor:
        if self.is_image and pixels.ndim == 2:  # it was computed before: see frozen.py
            return pixels
        x = torch.addcmul(self.shift, pixels.to(self.scale.dtype), self.scale)  # grey broadcasts to ImageNet's RGB
        x = resized(x, self.spec.image_size)
        if self.spec.backbone != "mlp":
            x = x.to(memory_format=torch.channels_last)
        with self._autocast(x):
            return self.backbone(x)

    def features(self, pixels: Tensor) -> Tensor:
        """F(X), as (N, feature_dim). It runs in bf16 if asked; the heads and losses never do."""
        z = self.backbone_output(pixels)
        with self._autocast(z):
            return self.neck(z).to(self.scale.dtype)

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.head_reads])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def encoder_parameters(self) -> list[nn.Parameter]:
        return [*self.backbone.parameters(), *self.neck.parameters()]

    def fold_batch_norms(self) -> Self:
        """For inference only: each BatchNorm goes into the convolution before it, which saves a pass over memory."""
        if self.spec.backbone not in BUILT_IN:  # timm's norms can hold an activation, or feed the next convolution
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
