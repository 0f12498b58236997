"""Starts a head on a pretrained backbone's features, before the run's own steps."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from domaingen.data.batches import Pool, Sampler
from domaingen.data.camera import retaken
from domaingen.data.splits import SourceData, Split, equal_class_weights, labels_of
from domaingen.errors import UserError
from domaingen.fast.gpu import fastest_update
from domaingen.features import FeatureCache
from domaingen.method import Method
from domaingen.metrics import best_temperature
from domaingen.networks.backbones import find_backbone
from domaingen.networks.network import Network
from domaingen.options import Options

PULL = 5e-5  # the L2 penalty toward the starting weights, for features of length 1
CONSISTENCY = 0.15  # under --vary-camera, the penalty on how much the logits change with the camera
NAMES_CONSISTENCY = 1000.0  # the same for the class names' embeddings, against their distance from where they were
MAX_IMAGES = 20_000
RETAKEN_IMAGES = 240  # in all, which is enough to show the directions in which a camera moves the features
LOGIT_OFFSET = 8.0  # it lets the logits that matter pass a ReLU


def warm_start_head(method: Method, sources: SourceData, as_features: FeatureCache, has_encoder: bool) -> None:
    options = method.options
    if options.fit_head:
        fit_head(method, sources, as_features)
    elif options.anchored:
        z = head_input(method.network, list(map(as_features, sources.train)))
        weight = class_name_weights(method, z, labels_of(sources.train))
        set_logits(method.network, weight, -weight @ z.mean(0))
    # An untrained head would send the backbone large, random gradients (Kumar et al., 2022).
    if options.head_steps and not has_encoder:
        features = Sampler(list(map(as_features, sources.train)), options, as_features.device)
        update = fastest_update(method.train(), features)
        for _ in range(options.head_steps):
            update()


def fit_head(method: Method, sources: SourceData, as_features: FeatureCache) -> None:
    """Logistic regression that stays near the class names, and with --vary-camera ignores what a camera changes."""
    network = method.network
    options = method.options
    splits = [split.sample(MAX_IMAGES // method.k) for split in sources.train]
    labels = labels_of(splits)
    z = head_input(network, list(map(as_features, splits)))
    start = class_name_weights(method, z, labels)
    changes = None
    if uses_other_cameras(options):
        chosen = [by_hash(split, max(1, RETAKEN_IMAGES // method.k)) for split in splits]
        before = head_input(network, list(map(as_features, chosen)))
        after = head_input(network, [as_features(retaken(split)) for split in chosen])
        start = blind_to(start, (after - before) / z.norm(dim=1).mean())
        if options.vary_camera:
            changes = after - before
    weight, bias = logistic_regression(
        z, labels, start, torch.zeros(len(start)), changes, options.balance, options.label_smoothing
    )
    set_logits(network, weight, bias)


def uses_other_cameras(options: Options) -> bool:
    """A class's name never means a camera, though its images may. So the names always learn to ignore one."""
    return options.fit_head and (options.vary_camera or find_backbone(options.backbone).text_embeddings is not None)


def blind_to(weight: Tensor, changes: Tensor) -> Tensor:
    """The weights nearest to these whose logits hardly follow the (N, width) changes. It is ridge regression."""
    ridge = torch.eye(len(changes)) * len(changes) / NAMES_CONSISTENCY
    return weight - weight @ changes.T @ torch.linalg.solve(changes @ changes.T + ridge, changes)


def by_hash(split: Split, count: int) -> Split:
    """A sample that changes little with the seed's split, so that its features are mostly cached."""
    return split.take(np.argsort([split.hashes[row] for row in split.rows], kind="stable")[:count])


@torch.no_grad()
def head_input(network: Network, features: list[Split]) -> Tensor:
    """What the first of the linear layers above the backbone is given."""
    pool = Pool(features, torch.device("cpu"))
    z = torch.from_numpy(pool.gather(np.arange(len(pool))))
    return network.neck(z.to(network.scale.device)).cpu() if network.spec.adapter else z


def class_name_weights(method: Method, z: Tensor, labels: np.ndarray) -> Tensor:
    """The text embeddings, at the length that the sources bear out. For names like class_0 that is nearly zero."""
    network = method.network
    if not network.kind.text_embeddings:
        return torch.zeros(len(network.spec.classes), z.shape[1])
    names = network.kind.text_embeddings(network.spec.classes, method.options.weights, method.options.cache_dir)
    names = pad(names - names.mean(0), (0, z.shape[1] - names.shape[1]))  # a second backbone knows no names
    names = names * z.shape[1] ** 0.5 / z.norm(dim=1).mean()
    similarities = (z - z.mean(0)) @ names.T
    return names / best_temperature(similarities.numpy(), labels)


@torch.enable_grad()
def logistic_regression(
    z: Tensor,
    labels: np.ndarray,
    start_weight: Tensor,
    start_bias: Tensor,
    changes: Tensor | None = None,
    balance: bool = True,
    label_smoothing: float = 0.0,
    pull: float = PULL,
) -> tuple[Tensor, Tensor]:
    """Fits by L-BFGS, with a pull toward a starting head. `changes` are shifts of `z` that should leave the logits."""
    y = torch.from_numpy(labels)
    importance = torch.from_numpy(equal_class_weights(labels)).float() if balance else torch.ones(len(y))
    centre = (z * importance[:, None]).mean(0)
    length = z.norm(dim=1).mean().clamp(min=1e-6)
    centred = (z - centre) / length
    start_logits = z @ start_weight.T + start_bias
    extra_weight = torch.zeros_like(start_weight, requires_grad=True)
    extra_bias = torch.zeros_like(start_bias, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [extra_weight, extra_bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        logits = start_logits + centred @ extra_weight.T + extra_bias
        loss = (importance * cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing)).mean()
        loss = loss + pull * (extra_weight.square().sum() + extra_bias.square().sum())
        if changes is not None:
            loss = loss + CONSISTENCY * (changes @ (start_weight + extra_weight / length).T).square().mean()
        loss.backward()
        return loss

    optimizer.step(objective)
    added = extra_weight.detach() / length
    return start_weight + added, start_bias + extra_bias.detach() - added @ centre


@torch.no_grad()
def set_logits(network: Network, weight: Tensor, bias: Tensor) -> None:
    """Makes the network compute these logits. In hidden layers, the first units pass them on unchanged."""
    first, *later = [layer for layer in (*network.neck, *network.head) if isinstance(layer, nn.Linear)]
    classes = len(bias)
    if later and classes > min(network.invariant_dim, *(layer.in_features for layer in later)):
        raise UserError(f"this method's hidden layers are too narrow to fit a head of {classes} classes: use deepall")
    first.weight[:classes] = weight
    first.bias[:classes] = bias + LOGIT_OFFSET * bool(later)
    for layer in later:
        layer.weight[:classes] = torch.eye(classes, layer.in_features)
        layer.bias[:classes] = 0
