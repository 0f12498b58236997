"""Adapts a trained model to a new site, from some of its images.

python adapt.py runs/RUN new_site/ --out site.pt             a flat folder, without labels
python adapt.py runs/RUN labelled_or.csv --out site.pt       class folders or a table; a few of each class will do

This is domain adaptation, not generalization: the model sees the new site. So its scores enter no table.
"""

from pathlib import Path

from domaingen.cli import add_options, command_parser
from domaingen.options import COLUMNS, Options

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="Adapt this best.pt, or the one in this run's folder.")
    parser.add_argument("images", type=Path, help="Read the site's images from this folder or table.")
    parser.add_argument("--out", type=Path, required=True, metavar="SITE.pt", help="Write the adapted model here.")
    parser.add_argument(
        "--unlabelled", action="store_true", help="Ignore the subfolders' names, or the table's labels."
    )
    for name in ("device", *COLUMNS):
        add_options(parser, [name], default=getattr(Options, name))
    arguments = parser.parse_args()

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from checkpoints import checkpoint_path
from domaingen.data.domains import evenly
from domaingen.data.folders import is_table, walk
from domaingen.data.table import has_labels
from domaingen.errors import UserError, clear_errors, progress_bar
from domaingen.hardware import tune
from domaingen.heads import PULL, logistic_regression
from domaingen.metrics import balanced_accuracy, best_temperature
from domaingen.networks.familiarity import caution, limit_for
from domaingen.networks.network import HALVES, Network
from domaingen.networks.saving import read_checkpoint, read_if_sound, write_checkpoint
from domaingen.options import FOLDS
from predict import Predictor, Unreadable, class_index, image_paths, labelled_images

MIN_UNLABELLED = 30
MIN_UNLABELLED_PER_CLASS = 5
MAX_UNLABELLED = 3000  # more would change little
SHIFT_ROUNDS = 20
NEARLY_ALL = 0.82  # of the answers; some images of a single class are always taken for others
SELF_TRAINING_ROUNDS = 3
SELF_TRAINING_PULL = 3e-3
NEIGHBOURS = 8
NEIGHBOURS_SHARE = 0.4  # of an image's label
LABELLED_PULL = 0.02  # it is divided by the number of labelled images
SMOOTHING = 0.1  # of the labels that the head gives itself
TRUST = 0.6  # a head is too sure of itself at a new site, and a few labels could not overrule it
WHITENING = 0.7


@dataclass(frozen=True)
class LinearHead:
    """A network's last layer, which is all that adaptation changes, and the class means of its input."""

    weight: Tensor
    bias: Tensor
    means: Tensor
    temperature: float
    components: Tensor  # the directions in which images of one class differ most
    shrinkage: Tensor  # how much of each to remove, for its spread to be that of the others

    def logits(self, z: Tensor) -> Tensor:
        return z @ self.weight.T + self.bias

    def probabilities(self, z: Tensor) -> Tensor:
        return (self.logits(z) / self.temperature).softmax(1)

    def shifted(self, shift: Tensor) -> "LinearHead":
        """The same head, for features that have all moved by `shift`."""
        return replace(self, bias=self.bias - self.weight @ shift, means=self.means + shift)

    def stretched(self, rows: Tensor, power: int) -> Tensor:
        """With power 1, it shortens the directions in which the images of one class differ. Power -1 undoes that."""
        factors = (1 - WHITENING * self.shrinkage) ** power
        return rows + (rows @ self.components.T * (factors - 1)) @ self.components

    def refitted(
        self, z: Tensor, labels: np.ndarray, pull: float, trust: float = 1.0, smoothing: float = 0.0
    ) -> "LinearHead":
        """It stays near `trust` times this head. A class without images is represented by its mean, and so is kept."""
        absent = np.setdiff1d(np.arange(len(self.means)), labels)
        z = torch.cat([z, self.means[absent]])
        labels = np.concatenate([labels, absent])
        start = (trust * self.stretched(self.weight, -1), trust * self.bias)
        weight, bias = logistic_regression(self.stretched(z, 1), labels, *start, label_smoothing=smoothing, pull=pull)
        return replace(self, weight=self.stretched(weight, 1), bias=bias)


def without_labels(head: LinearHead, z: Tensor) -> LinearHead | None:
    """None if the images seem to be of one class. A shift of all classes cannot be told from that class's own."""
    variety = variety_of_classes(head, z)
    if not variety:
        return None
    # Plain centring would take the site's mix of classes for a shift. So each class has a say, whatever its size.
    shifted = head
    for _ in range(SHIFT_ROUNDS):
        shares = shifted.probabilities(z)
        sizes = shares.sum(0)
        class_shifts = shares.T @ z / sizes.clamp(min=1e-6)[:, None] - head.means
        say = sizes / (sizes + 0.2 * sizes.mean())
        shifted = head.shifted(say @ class_shifts / say.sum())
    if len(head.means) == 2:  # one boundary is all there is to move, and clusters of images need not be the classes
        return shifted

    adapted = shifted
    neighbours = neighbour_weights(z)
    for _ in range(SELF_TRAINING_ROUNDS):
        own = adapted.probabilities(z)
        agreed = own
        for _ in range(10):  # label propagation (Zhou et al., 2004)
            agreed = torch.lerp(own, neighbours @ agreed, NEIGHBOURS_SHARE)
        adapted = shifted.refitted(z, agreed.argmax(1).numpy(), SELF_TRAINING_PULL, smoothing=SMOOTHING)
    return replace(
        adapted, weight=head.weight.lerp(adapted.weight, variety), bias=head.bias.lerp(adapted.bias, variety)
    )


def variety_of_classes(head: LinearHead, z: Tensor) -> float:
    """How far to adapt: 1 while no class has twice its even share of the answers, down to 0 when one has nearly all."""

    def largest_share(model: LinearHead) -> float:
        return model.logits(z).argmax(1).bincount().max().item() / len(z)

    shifted = head
    for _ in range(SHIFT_ROUNDS):
        answers = shifted.logits(z).argmax(1)
        shifted = head.shifted((z - head.means[answers]).mean(0))
    twice_even = 2 / len(head.means)
    if twice_even >= NEARLY_ALL:  # with two classes, a shift alone can give one nearly all, so it must lead before too
        return float(largest_share(head) < 0.9 or largest_share(shifted) < NEARLY_ALL)
    return float(np.interp(largest_share(shifted), (twice_even, NEARLY_ALL), (1, 0)))


def neighbour_weights(z: Tensor) -> Tensor:
    """(N, N): each row averages over an image's nearest neighbours, and those whose neighbour it is."""
    directions = normalize(z - z.mean(0))
    similarities = (directions @ directions.T).fill_diagonal_(-1)
    links = torch.zeros_like(similarities).scatter_(1, similarities.topk(NEIGHBOURS).indices, 1)
    return normalize(links + links.T, p=1)


def with_labels(head: LinearHead, z: Tensor, labels: np.ndarray) -> LinearHead:
    shifted = head.shifted((z - head.means[labels]).mean(0))
    return shifted.refitted(z, labels, max(PULL, LABELLED_PULL / len(z)), TRUST)


def cross_validated_logits(head: LinearHead, z: Tensor, labels: np.ndarray) -> Tensor:
    """Each image's logits come from a head that was adapted without it."""
    folds = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
    logits = head.logits(z)
    for fold in np.unique(folds):
        held_out = np.flatnonzero(folds == fold).tolist()
        others = np.flatnonzero(folds != fold).tolist()
        logits[held_out] = with_labels(head, z[others], labels[others]).logits(z[held_out])
    return logits


@torch.no_grad()
def adapt(network: Network, observed: Tensor, labels: np.ndarray | None) -> str:
    """Changes the network's last layer and its summary of the sources, on the CPU. It returns what to tell the user."""
    summary = network.summary
    last = network.head[-1]
    assert summary and isinstance(last, torch.nn.Linear)
    views = network.views(observed)
    z = views[0]
    of_z, *of_texture = summary.views
    means, *spread = map(of_z.get_buffer, ("means", "components", "shrinkage"))
    before = LinearHead(last.weight.clone(), last.bias.clone(), means, network.spec.temperature, *spread)
    after = without_labels(before, z) if labels is None else with_labels(before, z, labels)
    if after is None:
        return "These images seem to be nearly all of one class, so they cannot show the shift. The model is unchanged."
    last.load_state_dict({"weight": after.weight, "bias": after.bias})

    # The site's images are the familiar ones from now on.
    of_z.means = after.means
    for gaussians, texture in zip(of_texture, views[1:], strict=True):
        means = gaussians.get_buffer("means")
        means += texture.mean(0) - means.mean(0)
    distances = summary(views)
    summary.limit = torch.maximum(summary.limit, limit_for(distances))

    if labels is None:
        changed = (after.logits(z).argmax(1) != before.logits(z).argmax(1)).float().mean()
        return f"Adapted on {len(z)} unlabelled images. The answer changed for {changed:.0%} of them."
    held_out = cross_validated_logits(before, z, labels)
    network.spec = replace(network.spec, temperature=best_temperature((held_out / caution(distances)).numpy(), labels))
    old = balanced_accuracy(before.logits(z).argmax(1).numpy(), labels)
    new = balanced_accuracy(held_out.argmax(1).numpy(), labels)
    return (
        f"Adapted on {len(z)} labelled images of {len(set(labels))} class(es). Their balanced accuracy was "
        f"{old:.1f}% before, and is {new:.1f}% after, by cross-validation."
    )


def site_images(given: argparse.Namespace, classes: Sequence[str]) -> tuple[list[str], np.ndarray | None]:
    """Their paths, and their labels if they have any."""
    source = given.images
    if not source.exists():
        raise UserError(f"there is no folder or table {source}")
    if is_table(source):
        is_labelled = has_labels(source, vars(given))
    else:
        is_labelled = source.is_dir() and any(image.folders for image in walk(str(source), read_splits=False).images)
    if given.unlabelled or not is_labelled:
        paths = image_paths([source], vars(given))
        needed = max(MIN_UNLABELLED, MIN_UNLABELLED_PER_CLASS * len(classes))
        if len(paths) < needed:
            raise UserError(f"{source} has {len(paths)} image(s). Without labels, this model needs at least {needed}.")
        return [paths[i] for i in evenly(len(paths), max(needed, MAX_UNLABELLED))], None

    images = labelled_images(source, vars(given))
    index = class_index(classes, {image.folders[1] for image in images})
    unknown = sorted(name for name, label in index.items() if label >= len(classes))
    if unknown:
        raise UserError(
            f"the model lacks the class(es) {', '.join(unknown[:9])}. It has: {', '.join(classes)}. "
            "If these names are not labels, give --unlabelled."
        )
    if len(images) < 2:
        raise UserError(
            f"{source} has one labelled image, and it takes two or more. Five of each class is a good start."
        )
    return [image.path for image in images], np.array([index[image.folders[1]] for image in images])


def observe(predictor: Predictor, paths: list[str]) -> Tensor:
    rows = []
    items = predictor.stream(paths, with_texture=True)
    for item in progress_bar(items, total=len(paths), desc="features", unit="img", leave=False):
        if isinstance(item, Unreadable):
            raise UserError(f"cannot read {item.path}: {item.reason}. Replace or remove it.")
        rows.append(item.features)
    return torch.from_numpy(np.stack(rows))


def main(given: argparse.Namespace) -> None:
    source = checkpoint_path(given.checkpoint)
    if given.out.exists():
        was_adapted = "adapted" in (read_if_sound(given.out) or {})
        if not was_adapted or (source.exists() and given.out.samefile(source)):
            raise UserError(f"{given.out} exists. Remove it, or give another --out.")
    predictor = Predictor(source, given.device)
    network = predictor.network
    if not network.summary:
        raise UserError(f"{source} is from before 0.4.0, and holds no summary of its sources. Train it again.")
    paths, labels = site_images(given, predictor.classes)
    tune(predictor.device, network.precision in HALVES)
    observed = observe(predictor, paths)
    message = adapt(network.cpu(), observed, labels)

    content = read_checkpoint(source)
    content["weights"] |= network.head.state_dict(prefix="head.")
    content["spec"]["temperature"] = network.spec.temperature
    content["summary"] = network.summary.as_stored()
    content["adapted"] = {"images": len(paths), "labelled": labels is not None}
    given.out.parent.mkdir(parents=True, exist_ok=True)
    write_checkpoint(given.out, content)
    print(message)
    print(given.out)


if __name__ == "__main__":
    with clear_errors():
        main(arguments)
