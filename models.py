"""Backbones and heads. A `Spec` alone rebuilds a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

from winograd import use_winograd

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

    def features(self, pixels: Tensor) -> Tensor:
        """F(X), as (N, feature_dim). It runs in bf16 if asked; the heads and losses never do."""
        x = torch.addcmul(self.shift, pixels.to(self.scale.dtype), self.scale)  # grey broadcasts to ImageNet's RGB
        x = resized(x, self.spec.image_size)
        if self.spec.backbone != "mlp":
            x = x.to(memory_format=torch.channels_last)
        if not self.bf16:
            return self.neck(self.backbone(x))
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.neck(self.backbone(x)).float()

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.head_reads])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def encoder_parameters(self) -> list[nn.Parameter]:
        return [*self.backbone.parameters(), *self.neck.parameters()]

    def fold_batch_norms(self) -> Self:
        """For inference only: each BatchNorm goes into the convolution before it, which saves a pass over memory."""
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
