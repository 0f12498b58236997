"""What training and prediction ask of the classifier in models.py."""

from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

from domaingen.data.images import Preprocessing
from domaingen.data.viewing import PLAIN
from domaingen.fast.int8 import use_int8
from domaingen.fast.packed import use_packed_weights
from domaingen.hardware import has_bf16, image_layout
from domaingen.networks.backbones import Backbone, Built, Shape, find_backbone
from domaingen.networks.familiarity import SourceSummary, caution, picture_statistics
from domaingen.storage import stamp

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Problem:
    """What a method and its network know of the sources when they are built."""

    classes: tuple[str, ...]
    input_shape: Shape
    domain_sizes: tuple[int, ...]
    viewer: int = PLAIN  # how the files were read: see data/viewing.py


def resized(x: Tensor, size: int) -> Tensor:
    """Generated domains are kept at their own size; decoded files and precomputed features pass through."""
    if x.ndim != 4 or x.shape[-1] == size:
        return x
    return interpolate(x, size, mode="bilinear", antialias=x.shape[-1] > size)


def build_backbone(kind: Backbone, shape: Shape, weights: str) -> Built:
    if kind.load and weights != "none":
        return kind.load(kind, shape, weights)
    return kind.build(shape)


@lru_cache(1)
def shared_backbone(kind: Backbone, shape: Shape, weights: str, *file_version: object) -> Built:
    """Nothing changes a frozen backbone, so all the runs of a process share one."""
    with torch.random.fork_rng([]):  # a run draws the same numbers whether or not it is the first
        return build_backbone(kind, shape, weights)


class Network(nn.Module):
    """pixels -> backbone -> neck -> features -> head -> class logits. Pixels are (N, C, H, W), from 0 to 255.

    A frozen network trains on the backbone's cached output. Its backbone waits in `frozen`, on the host.
    """

    neck: nn.Sequential
    head: nn.Sequential
    invariant_dim: int  # how many features come before DisEnt's domain-specific ones
    feature_dim: int
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: Any, weights: str = "none", frozen: bool = False) -> None:
        super().__init__()
        self.spec = spec  # the dataclass that rebuilds it
        self.kind = find_backbone(spec.backbone)
        self.precision = "fp32"
        self.freeze_bn = False
        self.dropout = 0.0  # on the backbone's output
        self.recomputes_activations = False  # see fast/gpu.py
        self.summary: SourceSummary | None = None  # a finished run has one, from format 3 on
        self.is_image = len(spec.input_shape) == 3
        self.image_size = int(spec.image_size)
        shape = (spec.input_shape[0], spec.image_size, spec.image_size) if self.is_image else spec.input_shape

        self.frozen: Built | None = None
        if frozen:
            self.frozen = shared_backbone(self.kind, shape, weights, *stamp(weights))
            self.backbone: nn.Module = nn.Identity()
            self.backbone_dim = self.frozen[1]
        else:
            self.backbone, self.backbone_dim = build_backbone(self.kind, shape, weights)

        per_channel = (-1, 1, 1) if self.is_image else (-1,)
        mean = torch.tensor(spec.mean).view(per_channel)
        std = torch.tensor(spec.std).view(per_channel)
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.place(self.scale.device)

    @property
    def is_plain_cnn(self) -> bool:
        """Whether its features come from one row of layers, and from no code of a method's own."""
        return isinstance(self.backbone, nn.Sequential) and type(self).features is Network.features

    @property
    def pretrained_layers(self) -> nn.Module:
        """The backbone, frozen or not."""
        return self.frozen[0] if self.frozen else self.backbone

    def whole_copy(self) -> Self:
        """A copy that takes pixels, even if this network is frozen."""
        copy = deepcopy(self)
        copy.backbone = copy.pretrained_layers
        copy.frozen = None
        return copy.place(self.scale.device)

    def place(self, device: torch.device) -> Self:
        self.backbone.to(memory_format=image_layout(device))
        return self.to(device)

    @property
    def preprocessing(self) -> Preprocessing:
        """How its images are preprocessed."""
        spec = self.spec
        return Preprocessing(spec.input_shape[1], spec.input_shape[0], spec.interpolation, spec.pad, spec.viewer)

    def _autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        if self.precision in HALVES:
            return torch.autocast(x.device.type, HALVES[self.precision])
        return nullcontext()

    def backbone_input(self, pixels: Tensor) -> Tensor:
        x = torch.addcmul(self.shift, pixels.to(self.scale.dtype), self.scale)  # grey broadcasts to ImageNet's RGB
        x = resized(x, self.image_size)
        if isinstance(self.backbone, nn.Flatten):
            return x
        return x.to(memory_format=image_layout(x.device))

    def backbone_output(self, pixels: Tensor) -> Tensor:
        if self.is_image and pixels.ndim == 2:  # it was computed before: see features.py
            return pixels
        x = self.backbone_input(pixels)
        with self._autocast(x):
            return self.backbone(x)

    def features(self, pixels: Tensor) -> Tensor:
        """F(X), as (N, feature_dim). It runs in half precision if asked; the heads and losses never do."""
        z = dropout(self.backbone_output(pixels), self.dropout, self.training)
        with self._autocast(z):
            return self.neck(z).to(self.scale.dtype)

    def classify(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def last_hidden(self, features: Tensor) -> Tensor:
        """The input of the head's last layer."""
        raise NotImplementedError

    def observe(self, pixels: Tensor) -> Tensor:
        """The features, and after them a small CNN's texture: statistics of the picture and of its first layers.

        Such a network's last layer keeps little but the classes, so even noise can look familiar there.
        """
        if self.kind.is_pretrained or not self.is_plain_cnn:
            return self.features(pixels)
        x = self.backbone_input(pixels)
        texture = [picture_statistics(pixels.to(self.scale.dtype))]
        with self._autocast(x):
            for layer in self.backbone.children():
                x = layer(x)
                if isinstance(layer, nn.MaxPool2d):
                    spread, mean = torch.std_mean(x.float(), (2, 3), correction=0)
                    texture += [mean, (spread + 1e-3).log()]
            return torch.cat([self.neck(x).to(self.scale.dtype), *texture], dim=1)

    def views(self, observed: Tensor) -> list[Tensor]:
        """What the summary of the sources describes: the last layer's input, and any texture."""
        features, texture = observed.tensor_split([self.feature_dim], dim=1)
        return [self.last_hidden(features), texture] if texture.shape[1] else [self.last_hidden(features)]

    def cautious_logits(self, observed: Tensor) -> tuple[Tensor, Tensor | None]:
        """Logits that shrink with the distance from the sources, and whether each input is unfamiliar."""
        logits = self.classify(observed[:, : self.feature_dim])
        if self.summary is None:
            return logits, None
        distances = self.summary(self.views(observed))
        return logits / caution(distances), self.summary.are_unfamiliar(distances)

    def answer(self, observed: Tensor) -> tuple[Tensor, Tensor | None]:
        """Calibrated probabilities, and whether each input is unfamiliar."""
        logits, unfamiliar = self.cautious_logits(observed)
        return (logits / self.spec.temperature).softmax(1), unfamiliar

    def encoder_parameters(self) -> list[nn.Parameter]:
        return [*self.backbone.parameters(), *self.neck.parameters()]

    def layout(self) -> list[str]:
        """Its layers and the names of its weights, whether or not a frozen backbone has joined them."""
        layers = [repr(layer) for name, layer in self.named_children() if name not in ("backbone", "summary")]
        names = [name for name in self.state_dict() if not name.startswith("backbone.")]
        return [*layers, *names, repr(self.pretrained_layers), *self.pretrained_layers.state_dict()]

    def is_as_specified(self) -> bool:
        """Whether its `spec` alone rebuilds it. A method may have added layers of its own."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        return self

    def fold_batch_norms(self) -> Self:
        """For inference only: each BatchNorm goes into the convolution before it, which saves a pass over memory."""
        for block in list(self.backbone.eval().modules()):
            for (first, conv), (second, norm) in pairwise(list(block.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    block.add_module(first, fuse_conv_bn_eval(conv, norm))
                    block.add_module(second, nn.Identity())
        return self

    def for_inference(self) -> Self:
        """The same function, faster. It cannot be trained or saved afterwards."""
        self.eval().requires_grad_(False)
        if self.kind.folds_batch_norm and self.is_as_specified():  # a method's own layers may run in any order
            self.fold_batch_norms()
        if self.precision == "int8":
            use_int8(self.backbone)
        device = self.scale.device
        if self.precision == "bf16" and device.type == "cpu" and has_bf16(device):
            use_packed_weights(self.backbone)
        return self.place(device)
