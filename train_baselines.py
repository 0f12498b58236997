"""The baselines, on the same splits, networks and budgets as the papers' methods.

Entropy Regularization's:    deepall, basic_adv
DisEnt's:                    mlp, dann, svm, rf, adaboost
Others, built on deepall:    coral, cdann, groupdro, mixup, irm, vrex, mixstyle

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
from domaingen.data.domains import Benchmark, Dataset
from domaingen.errors import UserError
from domaingen.method import accuracy, reverse_gradient
from domaingen.networks.network import Problem
from domaingen.options import DOMAINBED, Flags, Options, Range, Space
from domaingen.options import Setting as Setting  # for a method's own settings: see CONTRIBUTING.md
from domaingen.runs import Run
from experiment import run_command, run_trainer
from train_disent import VanillaMLP
from train_er import AROUND_THE_PRESET, DeepAll

# DeepAll, Basic-Adv and the MLP stand in train_er.py and train_disent.py, whose methods build on them.

MAX_COVARIANCE_WIDTH = 2048
MIXSTYLE_PROBABILITY = 0.5  # for each stage and batch
RESNETS = ("resnet18", "resnet50")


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
    ranges = DeepAll.ranges | {"strength": AROUND_THE_PRESET}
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
    domainbed_ranges: ClassVar[Space] = {"strength": Range(0.01, 100)}

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        preset = super().adapt(preset, traits, flags)
        return replace(preset, strength=1.0) if preset.recipe == DOMAINBED else preset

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
    domainbed_ranges: ClassVar[Space] = {"strength": Range(0.1, 10)}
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


class WithPenalty(WithStrength):
    """The mean of the sources' risks, and a penalty whose weight is 1 at first and then jumps to --strength."""

    uses = (*WithStrength.uses, "anneal_steps")
    ranges = DeepAll.ranges | {"strength": Range(0.1, 1e5), "anneal_steps": Range(1, 1e4)}

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        """From (K, B, classes) logits and (K, B) labels."""
        raise NotImplementedError

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        logits = self.network(x)
        penalty = self.log(f"loss_{self.name}", self.penalty(logits.unflatten(0, (self.k, -1)), y.view(self.k, -1)))
        weight = 1.0 if self.steps_done < self.options.anneal_steps else self.options.strength
        if self.steps_done == self.options.anneal_steps and self.options.optimizer == "adam":
            self.optimizers["main"].state.clear()  # its moments are of gradients that were far smaller
        self.descend(self.class_loss(logits, y) + weight * penalty)


class IRM(WithPenalty):
    """No source should gain from scaling the logits (Arjovsky et al., 2019, IRMv1)."""

    name = "irm"
    strength = 100.0

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options) -> None:
        super().refuse(dataset, options)
        if options.batch_size < 2:
            raise UserError("irm compares two halves of each source's batch, so it needs a --batch-size of 2 or more")

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        # The slope of each image's cross-entropy in a factor on its logits, where that factor is 1.
        slopes = (logits.softmax(2) * logits).sum(2) - logits.gather(2, y[:, :, None])[:, :, 0]
        # The product of two halves' slopes estimates the squared slope without bias.
        return (slopes[:, ::2].mean(1) * slopes[:, 1::2].mean(1)).mean()


class VREx(WithPenalty):
    """The sources' risks should be equal, so their variance is the penalty (Krueger et al., 2021)."""

    name = "vrex"
    title = "V-REx"
    strength = 10.0

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        risks = cross_entropy(logits.mT, y, reduction="none").mean(1)
        return risks.var(correction=0)


class MixStyle(WithStrength):
    """After a ResNet's first three stages, each image takes part of another's style (Zhou et al., 2021)."""

    name = "mixstyle"
    strength = 0.1  # the share of a blend is drawn from Beta(strength, strength)
    recipe_for_own_images = "paper"

    @classmethod
    def papers_backbone(cls, benchmark: Benchmark, images_are_small: bool) -> str:
        return benchmark.backbone if benchmark.backbone in RESNETS else "resnet18"

    @classmethod
    def compares_domains(cls, options: Options) -> bool:
        return False

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options) -> None:
        if options.backbone not in RESNETS or options.frozen or options.recipe == "auto":
            raise UserError(
                "mixstyle works inside a ResNet that trains: give --backbone resnet18 or resnet50, "
                "without --frozen or --recipe auto"
            )

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        for stage in ("layer1", "layer2", "layer3"):  # a hook is no layer, so the checkpoint is a plain ResNet
            self.network.backbone.get_submodule(stage).register_forward_hook(
                partial(maybe_mix_styles, options.strength)
            )


def maybe_mix_styles(alpha: float, stage: nn.Module, _: object, x: Tensor) -> Tensor:
    if not (stage.training and alpha) or torch.rand(()) >= MIXSTYLE_PROBABILITY:
        return x
    share = torch.distributions.Beta(alpha, alpha).sample((len(x), 1, 1, 1))
    return mix_styles(x, share.to(x.device), torch.randperm(len(x)).to(x.device))


def mix_styles(x: Tensor, share: Tensor, partner: Tensor) -> Tensor:
    """A style is the mean and the deviation of each channel of (N, C, H, W) maps. No gradient flows through it."""
    variance, mean = torch.var_mean(x.detach().to(share), (2, 3), correction=min(1, x[0, 0].numel() - 1), keepdim=True)
    deviation = (variance + 1e-6).sqrt()
    mixed_mean = torch.lerp(mean[partner], mean, share)
    mixed_deviation = torch.lerp(deviation[partner], deviation, share)
    return torch.addcmul(mixed_mean, x - mean, mixed_deviation / deviation).to(x.dtype)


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
