"""Every network that the papers name, and the classifier that a checkpoint rebuilds."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domaingen.data import viewing
from domaingen.fast.winograd import use_winograd
from domaingen.method import Problem
from domaingen.networks.layers import Adapter, GlobalMax, Magnitude, StackedLinear
from domaingen.networks.network import Backbone, Network, Shape
from domaingen.networks.pretrained import load_torchvision
from domaingen.networks.siglip import IMAGE_TOWER, describe_classes, load_siglip
from domaingen.networks.timm_models import build_timm, timm_backbone
from domaingen.options import Options
from domaingen.storage import stamp

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def flat(shape: Shape) -> tuple[nn.Module, int]:
    """For the MLPs, whose layers are all in the neck."""
    return nn.Flatten(), prod(shape)


def mnist_cnn(shape: Shape, width: int = 256) -> tuple[nn.Sequential, int]:
    """Pooling before the ReLU gives the same values for a quarter of the work."""
    side = ((shape[-1] - 4) // 2 - 4) // 2
    return nn.Sequential(
        nn.Conv2d(shape[0], 32, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True),
        nn.Flatten(), nn.Linear(64 * side * side, width), nn.ReLU(inplace=True),
    ), width  # fmt: skip


def wide_cnn(shape: Shape) -> tuple[nn.Module, int]:
    """The same with 1,024 units and dropout, as in TensorFlow's MNIST tutorial."""
    layers, width = mnist_cnn(shape, 1024)
    return layers.append(nn.Dropout(0.5)), width


def modern_cnn(shape: Shape, sees_polarity: bool = False, sees_brightness: bool = False) -> tuple[nn.Module, int]:
    """Each image is standardised, then passes five 3x3 convolutions with BatchNorm, and global max pooling."""

    def convolution(n_in: int, n_out: int, shifted: bool = True) -> list[nn.Module]:
        return [nn.Conv2d(n_in, n_out, 3, padding=1, bias=False), nn.BatchNorm2d(n_out, affine=shifted)]

    return nn.Sequential(
        nn.Identity() if sees_brightness else nn.GroupNorm(1, shape[0], affine=False),
        *convolution(shape[0], 32, shifted=sees_polarity),
        nn.ReLU(inplace=True) if sees_polarity else Magnitude(), nn.MaxPool2d(2),
        *convolution(32, 64), nn.ReLU(inplace=True),
        *convolution(64, 64), nn.MaxPool2d(2), nn.ReLU(inplace=True),
        *convolution(64, 128), nn.ReLU(inplace=True),
        *convolution(128, 128), GlobalMax(), nn.ReLU(),
    ), 128  # fmt: skip


def colour_cnn(shape: Shape, sees_brightness: bool = False) -> tuple[nn.Module, int]:
    """The same with a ReLU first, so that it tells dark from light; it may also leave the image unstandardised."""
    layers, width = modern_cnn(shape, sees_polarity=True, sees_brightness=sees_brightness)
    use_winograd(layers)
    return layers, width


def from_torchvision(name: str) -> Any:
    from torchvision.models import get_model  # slow to import

    use_winograd(network := get_model(name))
    return network


def alexnet(shape: Shape) -> tuple[nn.Module, int]:
    """Up to pool5."""
    network = from_torchvision("alexnet")
    network.classifier = nn.Identity()
    if 223 <= shape[-1] <= 254:  # pool5 is 6x6 already, and adaptive pooling has no deterministic CUDA gradient
        network.avgpool = nn.Identity()
    return network, 256 * 6 * 6


def resnet(name: str, shape: Shape) -> tuple[nn.Module, int]:
    network = from_torchvision(name)
    # As in the CNN, the ReLU moves behind the pooling.
    network.relu, network.maxpool = nn.Identity(), nn.Sequential(network.maxpool, nn.ReLU(inplace=True))
    width, network.fc = network.fc.in_features, nn.Identity()
    return network, width


IMAGENET = partial(
    Backbone, weights="imagenet", mean=IMAGENET_MEAN, std=IMAGENET_STD, image_size=224, download="its weights, once"
)
RESNET = partial(IMAGENET, size_for_small_images=64)
ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
BACKBONES = {backbone.name: backbone for backbone in (
    Backbone("mlp", flat),
    Backbone("cnn", mnist_cnn, min_size=16, gflop=0.015),
    Backbone("wide_cnn", wide_cnn, min_size=16),
    Backbone("modern_cnn", modern_cnn, min_size=8, gflop=0.06),
    Backbone("colour_cnn", colour_cnn, min_size=8, gflop=0.06),
    Backbone("plain_cnn", partial(colour_cnn, sees_brightness=True), min_size=8, gflop=0.06),
    IMAGENET("alexnet", alexnet, partial(load_torchvision, ALEXNET_URL), size_for_small_images=224, min_size=63),
    *(  # torchvision's weights, as the paper used
        RESNET(name, partial(resnet, name), partial(load_torchvision, f"timm/{name}.tv_in1k"))
        for name in ("resnet18", "resnet50")
    ),
    Backbone(
        "siglip2", partial(build_timm, IMAGE_TOWER), load_siglip, "pretrained", image_size=224,
        size_for_small_images=224, interpolation="bicubic", describe=describe_classes, lr_ratio=0.004,
        plain_layers=False, gflop=35, download="1.5 GB from huggingface.co, once",
    ),
)}  # fmt: skip


def find_backbone(name: str) -> Backbone:
    return BACKBONES.get(name) or timm_backbone(name)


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
            if i in self.dropout_before:
                layers.append(nn.Dropout(0.5))
            layers += [linear, nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def build_many(self, count: int, n_in: int, n_out: int) -> nn.Sequential:
        """`count` independent heads that run as one: (count, N, n_in) -> (count, N, n_out)."""
        heads = [self.build(n_in, n_out) for _ in range(count)]
        layers = zip(*heads, strict=True)
        return nn.Sequential(*(StackedLinear(same) if isinstance(same[0], nn.Linear) else same[0] for same in layers))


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
# Above timm's backbones it beats a linear head; above a frozen one, F needs something to learn.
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
    neck: tuple[int, ...] = ()  # widths of fully connected layers
    domain_dim: int = 0  # extra units in the last of them, which hold DisEnt's domain-specific features
    head: Head = Head()
    head_reads_domain: bool = False
    adapter: int = 0  # in place of a neck: the width of a layer that corrects the backbone's output
    interpolation: str = "bilinear"  # these three say how files are read: see domaingen/data/images.py
    pad: bool = False
    viewer: int = viewing.PLAIN
    temperature: float = 1.0  # divides the logits, so that confidence matches accuracy


class Classifier(Network):
    """The feature extractor F and the classifier T."""

    spec: Spec

    def __init__(self, spec: Spec, shares: Network | None = None) -> None:
        super().__init__(spec, find_backbone(spec.backbone), shares)
        self.neck = nn.Sequential(Adapter(self.backbone_dim, spec.adapter)) if spec.adapter else nn.Sequential()
        if spec.neck:
            self.neck = Head(spec.neck[:-1]).build(self.backbone_dim, spec.neck[-1] + spec.domain_dim).append(nn.ReLU())
        self.invariant_dim = spec.neck[-1] if spec.neck else self.backbone_dim
        self.feature_dim = self.invariant_dim + spec.domain_dim
        self.head_reads = self.feature_dim if spec.head_reads_domain else self.invariant_dim
        self.head = spec.head.build(self.head_reads, len(spec.classes))

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.head_reads])


def classifier_for(options: Options, problem: Problem, **layers: Any) -> Classifier:
    """`layers` are the fields of `Spec` that a method chooses."""
    backbone = find_backbone(options.backbone)
    mean, std = (backbone.mean, backbone.std) if len(problem.input_shape) == 3 else ((0.0,), (1.0,))
    spec = Spec(
        problem.classes, problem.input_shape, options.image_size, mean, std, backbone.name,
        interpolation=options.interpolation, pad=options.pad, viewer=problem.viewer,
    )  # fmt: skip
    shares = None
    if options.frozen:
        shares = pretrained(replace(spec, classes=("",), pad=False), options.weights, *stamp(options.weights))
    return Classifier(replace(spec, **layers), shares)


@lru_cache(1)
def pretrained(spec: Spec, weights: str, *version: object) -> Classifier:
    """Nothing changes a frozen backbone, so all the runs of a process share one."""
    with torch.random.fork_rng([]):  # a run draws the same numbers whether or not it is the first
        network = Classifier(spec)
        network.load_pretrained(weights)
    return network
