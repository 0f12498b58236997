"""The baselines, on the same splits, networks and budgets as the papers' methods.

Entropy Regularization's:    deepall, basic_adv
DisEnt's:                    mlp, dann, svm, rf, adaboost
Others, built on deepall:    coral, cdann, groupdro, mixup

python train_baselines.py --dataset digits_dg --target svhn --method svm
"""

from domaingen.cli import answer_early, parse_keywords

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    answer_early("train_baselines", __doc__)

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from domaingen.classical import Candidate, Classical, Training
from domaingen.data.batches import Sources
from domaingen.method import accuracy, reverse_gradient
from domaingen.networks.network import Problem
from domaingen.options import Flags, Options, Range
from domaingen.options import Setting as Setting  # for a method's own settings: see CONTRIBUTING.md
from domaingen.runs import Run
from experiment import run_command, run_trainer
from train_disent import VanillaMLP
from train_er import DeepAll

# DeepAll, Basic-Adv and the MLP stand in train_er.py and train_disent.py, whose methods build on them.

MAX_COVARIANCE_WIDTH = 2048


class DANN(VanillaMLP):
    """A domain head on all features, behind a gradient reversal (Ganin et al., 2016)."""

    name = "dann"
    uses = ("alpha",)
    ranges = VanillaMLP.ranges | {"alpha": Range(0.01, 1)}

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        return replace(super().adapt(preset, traits, flags), alpha=0.05)

    @classmethod
    def compares_domains(cls, options: Options) -> bool:
        return True

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        self.domain_head = nn.Linear(self.network.invariant_dim, self.k)

    def step(self, sources: Sources) -> None:
        x, y, d = self.draw(sources)
        f = self.network.features(x)
        l_object = self.class_loss(self.network.classify(f), y)
        logits = self.domain_head(reverse_gradient(f))
        l_domain = self.log("loss_dom", cross_entropy(logits, d))
        self.log("discriminator_acc", accuracy(logits, d))
        self.descend(l_object + self.options.alpha * l_domain)


class WithStrength(DeepAll):
    """DeepAll and one more idea, which compares the sources. --strength says how much of it there is."""

    uses = (*DeepAll.uses, "strength")
    ranges = DeepAll.ranges | {"strength": Range(0.1, 10, relative=True)}
    strength: ClassVar[float]  # the default

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        return replace(super().adapt(preset, traits, flags), strength=cls.strength)

    @classmethod
    def compares_domains(cls, options: Options) -> bool:
        return True


class Coral(WithStrength):
    """Matches the features' means and covariances between each pair of sources (Sun and Saenko, 2016)."""

    name = "coral"
    title = "CORAL"
    strength = 1.0

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        z = self.network.features(x)
        by_source = z.reshape(self.k, -1, z.shape[1])  # (K, B, width)
        means = by_source.mean(1, keepdim=True)
        l_covariances = self.covariance_gap(by_source, means)
        l_coral = self.log("loss_coral", self.mean_gap(means) + l_covariances)
        self.descend(self.class_loss(self.network.classify(z), y) + self.options.strength * l_coral)

    def mean_gap(self, statistics: Tensor) -> Tensor:
        """The squared difference, averaged over entries and pairs of sources. That is twice the sample variance."""
        return 2 * (statistics - statistics.mean(0)).square().mean() * self.k / (self.k - 1)

    def covariance_gap(self, by_source: Tensor, means: Tensor) -> Tensor:
        k, count, width = by_source.shape
        degrees = max(1, count - 1)
        if width <= MAX_COVARIANCE_WIDTH:
            return self.mean_gap((by_source - means).mT @ (by_source - means) / degrees)
        # AlexNet's covariances would take 1 GB. The dot products between samples give the same gap.
        centred = (by_source - means).flatten(0, 1)
        dots = (centred @ centred.T / degrees).view(k, count, k, count)
        products = dots.square().sum((1, 3))  # of each pair of covariances, summed over their entries
        return 2 * (products.diagonal().mean() - products.mean()) / width**2 * k / (k - 1)


class CDANN(WithStrength):
    """An adversary that is told the class, so that F aligns the sources class by class (Li et al., 2018)."""

    name = "cdann"
    strength = 0.1

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        self.class_codes = nn.Embedding(len(problem.classes), self.network.invariant_dim)
        self.discriminator = self.heads.discriminator.build(self.network.invariant_dim, self.k)

    def step(self, sources: Sources) -> None:
        x, y, d = self.draw(sources)
        z = self.network.features(x)
        logits = self.discriminator(reverse_gradient(z, self.options.strength) + self.class_codes(y))
        weights = 1 / (y[:, None] == y).sum(1).to(z.dtype)  # each class of the batch counts the same
        l_adv = self.log("loss_adv", (weights * cross_entropy(logits, d, reduction="none")).sum() / weights.sum())
        self.log("discriminator_acc", accuracy(logits, d))
        self.descend(self.class_loss(self.network.classify(z), y) + l_adv)


class GroupDRO(WithStrength):
    """Shifts weight toward the sources whose loss stays highest (Sagawa et al., 2020, Algorithm 1)."""

    name = "groupdro"
    strength = 0.01  # the step size of the sources' weights q
    log_q: Tensor

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        self.register_buffer("log_q", torch.zeros(self.k))

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        logits = self.network(x)
        losses = cross_entropy(logits, y, reduction="none", label_smoothing=self.options.label_smoothing)
        by_source = losses.view(self.k, -1).mean(1)
        self.log_q.copy_((self.log_q + self.options.strength * by_source.detach()).log_softmax(0))
        self.descend(self.log("loss_cls", (self.log_q.exp() * by_source).sum()))
        self.log("batch_acc", accuracy(logits, y))


class Mixup(WithStrength):
    """Blends each image and its label with one from another source (Zhang et al., 2018; Yan et al., 2020)."""

    name = "mixup"
    strength = 0.2  # the share of a blend is drawn from Beta(strength, strength)
    quantiles: Tensor

    def __init__(self, options: Options, problem: Problem) -> None:
        from scipy.special import betaincinv  # slow to import

        super().__init__(options, problem)
        # Not every device can draw from a Beta distribution, but each can pick from a table of its quantiles.
        alpha = max(options.strength, 1e-3)
        levels = (torch.arange(1024) + 0.5) / 1024
        quantiles = torch.tensor(betaincinv(alpha, alpha, levels.numpy())).float()
        self.register_buffer("quantiles", quantiles, persistent=False)

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        share, partner = self.draw_blends(len(x), x.device)
        share_of_pixels = share.view(-1, *[1] * (x.ndim - 1))
        logits = self.network(torch.lerp(x[partner].to(share), x.to(share), share_of_pixels))
        loss = partial(cross_entropy, logits, reduction="none", label_smoothing=self.options.label_smoothing)
        self.descend(self.log("loss_cls", (share * loss(y) + (1 - share) * loss(y[partner])).mean()))
        self.log("batch_acc", accuracy(logits, torch.where(share > 0.5, y, y[partner])))

    def draw_blends(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each image, its own share, and the row in the same place of a random other source."""
        sources_ahead = torch.randint(1, self.k, (count,), device=device)
        partner = (torch.arange(count, device=device) + sources_ahead * (count // self.k)) % count
        return self.quantiles[torch.randint(len(self.quantiles), (count,), device=device)], partner


class SVM(Classical):
    name = "svm"
    max_images = 25_000  # the Gram matrix and the kernel take 12 bytes per pair: 7.5 GB

    @staticmethod
    def candidates(data: Training) -> Iterator[Candidate]:
        from domaingen.fast.estimators import svm_candidates  # scikit-learn is slow to import

        return svm_candidates(data)


class RandomForest(Classical):
    name = "rf"
    title = "Random forest"

    @staticmethod
    def candidates(data: Training) -> Iterator[Candidate]:
        from domaingen.fast.estimators import forest_candidates

        return forest_candidates(data)


class AdaBoost(Classical):
    name = "adaboost"
    reads_levels = True

    @staticmethod
    def candidates(data: Training) -> Iterator[Candidate]:
        from domaingen.fast.estimators import adaboost_candidates

        return adaboost_candidates(data)


def train(**flags: Any) -> Run:
    """The command as a function: `train(method="svm", dataset="digits_dg", target="svhn").result["test_acc"]`."""
    return run_command(parse_keywords("train_baselines", flags))


if __name__ == "__main__":
    run_trainer("train_baselines", __doc__)
