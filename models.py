"""Every network that the papers name, and the classifier that a checkpoint rebuilds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from domaingen.data import viewing
from domaingen.errors import UserError
from domaingen.fast.winograd import use_winograd
from domaingen.networks.backbones import (
    DINOV2_BASE,
    Backbone,
    Built,
    Shape,
    build_timm,
    find_backbone,
    load_hidden_layers,
    load_torchvision,
    register,
)
from domaingen.networks.network import Network, Problem, build_backbone
from domaingen.networks.siglip import IMAGE_TOWER, embed_class_names, load_siglip
from domaingen.options import Options

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"


class Magnitude(nn.Module):
    """In place of the first ReLU: an edge then looks the same whichever of its sides is the dark one."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class GlobalMax(nn.Module):
    """Unlike adaptive pooling, it has a deterministic gradient on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


class StackedLinear(nn.Module):
    """K linear layers that run as one batched product."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))  # (K, in, out)
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, z: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, z, self.weight)


class Adapter(nn.Module):
    """Features of a fixed length, plus a correction that starts at zero (Gao et al., 2024)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, hidden)
        self.up = nn.Linear(hidden, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, z: Tensor) -> Tensor:
        z = normalize(z) * z.shape[1] ** 0.5
        return z + self.up(self.down(z).relu())


class SideBySide(nn.Module):
    """SigLIP 2 knows what things are called, and DINOv2 sees finer detail. Their features count equally."""

    gain: Tensor
    offset: Tensor

    def __init__(self, siglip: nn.Module, dinov2: nn.Module) -> None:
        super().__init__()
        self.siglip = siglip
        self.dinov2 = dinov2
        # The input is from -1 to 1, as SigLIP 2 wants it. DINOv2 wants ImageNet's mean and deviation.
        mean = torch.tensor(IMAGENET_MEAN).view(3, 1, 1)
        std = torch.tensor(IMAGENET_STD).view(3, 1, 1)
        self.register_buffer("gain", 127.5 / std, persistent=False)
        self.register_buffer("offset", (127.5 - mean) / std, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = (self.siglip(x), self.dinov2(x * self.gain + self.offset))
        return torch.cat([normalize(z.float()) * z.shape[1] ** 0.5 for z in parts], dim=1)


def side_by_side(shape: Shape, weights: str = "none") -> Built:
    if weights not in ("none", "pretrained"):
        raise UserError("siglip2+dinov2 has two files of weights. With --weights FILE, give --backbone siglip2.")
    siglip, first_width = build_backbone(find_backbone("siglip2"), shape, weights)
    dinov2, second_width = build_backbone(find_backbone(DINOV2_BASE), shape, weights)
    return SideBySide(siglip, dinov2), first_width + second_width


def flat(shape: Shape) -> Built:
    """For the MLPs, whose layers are all in the neck."""
    return nn.Flatten(), prod(shape)


def mnist_cnn(shape: Shape, width: int = 256) -> tuple[nn.Sequential, int]:
    """Pooling before the ReLU gives the same values for a quarter of the work."""
    side = ((shape[-1] - 4) // 2 - 4) // 2
    layers = nn.Sequential(
        nn.Conv2d(shape[0], 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(64 * side * side, width),
        nn.ReLU(inplace=True),
    )
    return layers, width


def wide_cnn(shape: Shape) -> Built:
    """The same with 1,024 units and dropout, as in TensorFlow's MNIST tutorial."""
    layers, width = mnist_cnn(shape, 1024)
    return layers.append(nn.Dropout(0.5)), width


def modern_cnn(shape: Shape, sees_polarity: bool = False, sees_brightness: bool = False) -> Built:
    """Each image is standardised, then passes five 3x3 convolutions with BatchNorm, and global max pooling."""

    def convolution(n_in: int, n_out: int, affine: bool = True) -> list[nn.Module]:
        return [nn.Conv2d(n_in, n_out, 3, padding=1, bias=False), nn.BatchNorm2d(n_out, affine=affine)]

    layers = nn.Sequential(
        nn.Identity() if sees_brightness else nn.GroupNorm(1, shape[0], affine=False),
        *convolution(shape[0], 32, affine=sees_polarity),
        nn.ReLU(inplace=True) if sees_polarity else Magnitude(),
        nn.MaxPool2d(2),
        *convolution(32, 64),
        nn.ReLU(inplace=True),
        *convolution(64, 64),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        *convolution(64, 128),
        nn.ReLU(inplace=True),
        *convolution(128, 128),
        GlobalMax(),
        nn.ReLU(),
    )
    return layers, 128


def colour_cnn(shape: Shape, sees_brightness: bool = False) -> Built:
    """The same with a ReLU first, so that it tells dark from light. It may also leave the image unstandardised."""
    layers, width = modern_cnn(shape, sees_polarity=True, sees_brightness=sees_brightness)
    use_winograd(layers)
    return layers, width


def from_torchvision(name: str) -> Any:
    from torchvision.models import get_model  # slow to import

    network = get_model(name)
    use_winograd(network)
    return network


def alexnet(shape: Shape) -> Built:
    """It ends at pool5."""
    network = from_torchvision("alexnet")
    network.classifier = nn.Identity()
    if 223 <= shape[-1] <= 254:  # pool5 is 6x6 already, and adaptive pooling has no deterministic CUDA gradient
        network.avgpool = nn.Identity()
    return network, 256 * 6 * 6


def resnet(name: str, shape: Shape) -> Built:
    from domaingen.fast.frozen_bn import use_folding  # it imports torchvision

    network = from_torchvision(name)
    network.relu = nn.Identity()  # as in the CNN, the ReLU moves behind the pooling
    network.maxpool = nn.Sequential(network.maxpool, nn.ReLU(inplace=True))
    width = network.fc.in_features
    network.fc = nn.Identity()
    use_folding(network)
    return network, width


register(Backbone("mlp", flat))
register(Backbone("cnn", mnist_cnn, min_size=16, gflop=0.015))
register(Backbone("wide_cnn", wide_cnn, min_size=16, gflop=0.02))
register(Backbone("modern_cnn", modern_cnn, min_size=8, gflop=0.06))
register(Backbone("colour_cnn", colour_cnn, min_size=8, gflop=0.06))
register(Backbone("plain_cnn", partial(colour_cnn, sees_brightness=True), min_size=8, gflop=0.06))

# These have torchvision's ImageNet weights, as in the paper.
from_imagenet = partial(
    Backbone, weights="imagenet", mean=IMAGENET_MEAN, std=IMAGENET_STD, image_size=224, download="its weights"
)
register(
    from_imagenet(
        "alexnet",
        alexnet,
        partial(load_torchvision, ALEXNET_URL),
        load_head=partial(load_hidden_layers, ALEXNET_URL),
        size_for_small_images=224,
        min_size=63,
    )
)
for depth, gflop in (("resnet18", 3.6), ("resnet50", 8.2)):
    loader = partial(load_torchvision, f"timm/{depth}.tv_in1k")
    register(from_imagenet(depth, partial(resnet, depth), loader, size_for_small_images=64, gflop=gflop))

register(
    Backbone(
        "siglip2",
        partial(build_timm, IMAGE_TOWER),
        load_siglip,
        weights="pretrained",
        image_size=224,
        size_for_small_images=224,
        interpolation="bicubic",
        text_embeddings=embed_class_names,
        lr_ratio=0.004,
        folds_batch_norm=False,
        gflop=35,
        download="1.5 GB from huggingface.co",
    )
)
register(
    replace(
        find_backbone("siglip2"),
        name="siglip2+dinov2",
        build=side_by_side,
        load=lambda _, shape, weights: side_by_side(shape, weights),
        gflop=81,
        download="1.9 GB from huggingface.co",
    )
)


@dataclass(frozen=True)
class Head:
    """Fully connected layers with ReLUs between them."""

    hidden: tuple[int, ...] = ()
    dropout_before: tuple[int, ...] = ()  # the layers, from 0, whose input is dropped with probability 0.5
    xavier_gain: float | None = None
    normalize_input: bool = False

    def build(self, n_in: int, n_out: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        if self.normalize_input:
            layers.append(nn.LayerNorm(n_in, elementwise_affine=False))
        for i, (below, above) in enumerate(pairwise((n_in, *self.hidden, n_out))):
            linear = nn.Linear(below, above)
            if self.xavier_gain:
                nn.init.xavier_uniform_(linear.weight, self.xavier_gain)
                nn.init.zeros_(linear.bias)
            if i in self.dropout_before:
                layers.append(nn.Dropout(0.5))
            layers += [linear, nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def build_many(self, count: int, n_in: int, n_out: int) -> nn.Sequential:
        """`count` independent heads that run as one: (count, N, n_in) -> (count, N, n_out)."""
        heads = [self.build(n_in, n_out) for _ in range(count)]
        stack = nn.Sequential()
        for layers in zip(*heads, strict=True):
            stack.append(StackedLinear(layers) if isinstance(layers[0], nn.Linear) else layers[0])
        return stack


class Architecture(NamedTuple):
    """The layers that Entropy Regularization puts above a backbone."""

    neck: tuple[int, ...] = ()
    task: Head = Head()  # T
    discriminator: Head = Head()  # D
    per_domain: Head = Head()  # each T_i and T'_i


FC6_FC7 = Head((4096, 4096), dropout_before=(0, 1))
THREE_LAYERS = Head((1024, 256), dropout_before=(2,), xavier_gain=0.1)
# The paper gives no D for its CNN. Against a linear one, F wins by inflating its features until training collapses.
STEADY_DISCRIMINATOR = Head((128, 64), normalize_input=True)
PLAIN = Architecture(discriminator=STEADY_DISCRIMINATOR)
# A hidden layer beats a linear head above timm's backbones. Above a frozen one, it gives F something to learn.
WITH_HIDDEN_LAYER = PLAIN._replace(neck=(512,))
ADAPTER_WIDTH = 128
ARCHITECTURES = {
    "mlp": Architecture(neck=(1024, 128), discriminator=Head((128, 64))),
    **dict.fromkeys(("cnn", "wide_cnn", "modern_cnn", "colour_cnn", "plain_cnn"), PLAIN),
    "alexnet": Architecture((), FC6_FC7, FC6_FC7, FC6_FC7),
    "resnet18": Architecture((), Head(), THREE_LAYERS, THREE_LAYERS),
    "resnet50": Architecture((), Head(), THREE_LAYERS, THREE_LAYERS),
}


@dataclass(frozen=True)
class Spec:
    """All that is needed to rebuild a `Classifier`."""

    classes: tuple[str, ...]
    input_shape: tuple[int, ...]  # (C, H, W) as decoded, or (D,) for precomputed features
    image_size: int  # what the backbone sees
    mean: tuple[float, ...]
    std: tuple[float, ...]
    backbone: str
    neck: tuple[int, ...] = ()  # the widths of fully connected layers
    domain_dim: int = 0  # extra units in the last of them, which hold DisEnt's domain-specific features
    head: Head = Head()
    head_reads_domain: bool = False
    adapter: int = 0  # in place of a neck: the width of a layer that corrects the backbone's output
    interpolation: str = "bilinear"  # these three say how files are read: see domaingen/data/images.py
    pad: bool = False
    viewer: int = viewing.PLAIN
    temperature: float = 1.0  # divides the logits, so that confidence matches accuracy


class Classifier(Network):
    """The feature extractor F, which is a backbone and a neck, and the classifier T, which is the head."""

    spec: Spec

    def __init__(self, spec: Spec, weights: str = "none", frozen: bool = False) -> None:
        super().__init__(spec, weights, frozen)
        self.invariant_dim = spec.neck[-1] if spec.neck else self.backbone_dim
        self.feature_dim = self.invariant_dim + spec.domain_dim
        self.neck = nn.Sequential()
        if spec.adapter:
            self.neck.append(Adapter(self.backbone_dim, spec.adapter))
        if spec.neck:
            self.neck = Head(spec.neck[:-1]).build(self.backbone_dim, self.feature_dim).append(nn.ReLU())
        self.head_reads = self.feature_dim if spec.head_reads_domain else self.invariant_dim
        self.head = spec.head.build(self.head_reads, len(spec.classes))
        if self.kind.load_head and weights != "none" and spec.head.hidden and not spec.neck:
            self.kind.load_head(self.head, weights)
        self.specified_layout = self.layout()

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.head_reads])

    def last_hidden(self, features: Tensor) -> Tensor:
        return self.head[:-1](features[:, : self.head_reads])

    def is_as_specified(self) -> bool:
        return type(self) is Classifier and self.layout() == self.specified_layout


def classifier_for(
    options: Options, problem: Problem, kind: type[Classifier] = Classifier, **layers: Any
) -> Classifier:
    """`layers` are the fields of `Spec` that a method chooses."""
    backbone = find_backbone(options.backbone)
    is_image = len(problem.input_shape) == 3
    spec = Spec(
        problem.classes,
        problem.input_shape,
        options.image_size,
        backbone.mean if is_image else (0.0,),
        backbone.std if is_image else (1.0,),
        backbone.name,
        interpolation=options.interpolation,
        pad=options.pad,
        viewer=problem.viewer,
    )
    return kind(replace(spec, **layers), options.weights, options.frozen)
