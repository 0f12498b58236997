"""Domain Generalization via Entropy Regularization (Zhao, Gong, Liu, Fu and Tao, NeurIPS 2020).

python train_er.py --dataset pacs --target photo
"""

from domaingen.cli import parse_flags

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    arguments = parse_flags("train_er", __doc__)

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from domaingen.algorithm import Presets
from domaingen.data.batches import Batch, Sources
from domaingen.data.domains import Benchmark
from domaingen.errors import UserError
from domaingen.method import Method, Problem, accuracy, group, scale_gradient
from domaingen.networks.network import Network
from domaingen.options import Flags, Options
from domaingen.selection import Range
from experiment import run_trainer
from models import ADAPTER_WIDTH, ARCHITECTURES, PLAIN, WITH_HIDDEN_LAYER, Architecture, classifier_for

# The paper's symbols:
#   F     network.features   the feature extractor
#   T     network.classify   the classifier
#   D     discriminator      tells the K source domains apart; F opposes it
#   T'_i  rivals             classify domain i; F opposes them
#   T_i   experts            learn on domain i; F helps them on the other domains
# As in the released code, a1, a2 and a3 scale only the gradient that reaches F, and sums over domains are means.

MAX_SOURCES = 50  # every T_i sees every other domain, so memory grows as K squared

SGD = Options(optimizer="sgd", weight_decay=5e-4, batch_size=64, weights="pretrained", augment=True)
SMALL = Options(lr=1e-3, steps=2000, decay_at=(0.8,), a1=0.1, a2=0.005, a3=0.01)  # not in the paper
PRESETS: Presets = (
    ({"rotated", "small"}, Options(lr=1e-4, steps=3000, a1=0.5, a2=0.005, a3=0.01)),  # Table 1
    ({"rotated", "alexnet"}, Options(lr=1e-3, steps=2000, a1=0.5, a2=0.001, a3=0.1)),  # Table 2
    ({"features"}, replace(SGD, lr=1e-3, aux_lr_ratio=1.0, epochs=30, a1=0.1, a2=0.1, a3=0.1)),  # Table 3, MLP
    ({"vlcs", "alexnet"}, replace(SGD, lr=1e-4, aux_lr_ratio=1.0, epochs=60, a1=0.1, a2=0.001, a3=0.05)),  # Table 3
    ({"alexnet"}, replace(SGD, lr=1e-3, epochs=60, a1=0.5, a2=0.01, a3=0.05)),  # Table 4
    ({"small", "quick"}, replace(SMALL, steps=300)),
    ({"small"}, SMALL),
    (set(), replace(SGD, lr=1e-3, epochs=100, warmup=0.1, decay_at=(0.6,), a1=0.1, a2=0.001, a3=0.05)),  # Table 6
)


class PerHead(NamedTuple):
    """The samples that each of K heads is given."""

    z: Tensor  # (K, M, width) features
    y: Tensor  # (K, M) classes
    counted: Tensor  # (K, M): 1 where the sample is one of that head's


def in_blocks(z: Tensor, y: Tensor, heads: int) -> PerHead:
    """Consecutive samples, shared out equally."""
    y = y.view(heads, -1)
    return PerHead(z.reshape(*y.shape, -1), y, torch.ones_like(y, dtype=z.dtype))


def per_head_loss(logits: Tensor, samples: PerHead, balanced: bool) -> Tensor:
    """The mean over heads of their cross-entropy; if `balanced`, weighted by inverse class count in the batch."""
    weights = samples.counted
    if balanced:
        counts = weights.new_zeros(len(logits), logits.shape[2]).scatter_add_(1, samples.y, weights)
        weights = weights / counts.gather(1, samples.y).clamp(min=1)
    losses = cross_entropy(logits.flatten(0, 1), samples.y.flatten(), reduction="none").view_as(weights)
    return ((losses * weights).sum(1) / weights.sum(1).clamp(min=1)).mean()


class Regularizer(nn.Module):
    """D, the T'_i and the T_i, and their terms of Eq. 10. A term of weight 0 has no heads."""

    domain_sizes: Tensor
    other_domains: Tensor

    def __init__(self, method: Method, problem: Problem, heads: Architecture) -> None:
        super().__init__()
        options, width = method.options, method.network.invariant_dim
        self.options, self.k, self.log = options, method.k, method.log
        if options.a1 or options.a2 or options.a3:
            problem.require_two_sources(options.method)
        if (options.a2 or options.a3) and self.k > MAX_SOURCES:
            raise UserError(
                f"a2 and a3 take up to {MAX_SOURCES} sources, and there are {self.k}. Merge some, or use basic_adv."
            )
        # Algorithm 1 updates one domain's heads at a time; the joint step runs all K as one stack.
        stacks = [1] * self.k if options.schedule == "alg1" else [self.k]
        stack = partial(heads.per_domain.build_many, n_in=width, n_out=len(problem.classes))
        self.discriminator = heads.discriminator.build(width, self.k) if options.a1 else nn.Sequential()
        self.rivals = nn.ModuleList(stack(count) for count in stacks if options.a2)
        self.experts = nn.ModuleList(stack(count) for count in stacks if options.a3)
        self.register_buffer("domain_sizes", torch.tensor(problem.domain_sizes), persistent=False)
        self.register_buffer("other_domains", torch.tensor([self.others(i) for i in range(self.k)]), persistent=False)

    def others(self, i: int) -> list[int]:
        return [j for j in range(self.k) if j != i]

    def parameter_groups(self, main: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        lr, aux_lr = self.options.lr, self.options.lr * self.options.aux_lr_ratio
        adversaries = [group(self.discriminator.parameters(), lr), group(self.rivals.parameters(), aux_lr)]
        groups = {"main": main + [adversary for adversary in adversaries if adversary["params"]]}
        return groups | ({"experts": [group(self.experts.parameters(), aux_lr)]} if self.experts else {})

    def arrange(self, z: Tensor, batch: Batch, pooled: bool) -> tuple[PerHead, PerHead]:
        """For each i, the samples of domain i and those of the other domains."""
        if pooled:  # the domains' shares vary, so every head gets the whole batch and a mask
            is_own = (batch.d == torch.arange(self.k, device=z.device)[:, None]).to(z.dtype)
            own = PerHead(z.expand(self.k, -1, -1), batch.y.expand(self.k, -1), is_own)
            return own, own._replace(counted=1 - is_own)
        own = in_blocks(z, batch.y, self.k)
        index = self.other_domains.flatten()
        return own, in_blocks(own.z.index_select(0, index), own.y.index_select(0, index), self.k)

    def adversarial_loss(self, z: Tensor, d: Tensor) -> Tensor | float:
        """Eq. 2: D learns the domain, and F unlearns it. Each domain is weighted by its inverse size."""
        if not self.discriminator:
            return 0.0
        logits = self.discriminator(scale_gradient(z, -self.options.a1))
        loss = self.log("loss_adv", cross_entropy(logits, d, 1 / self.domain_sizes.to(z.dtype)))
        self.log("discriminator_acc", accuracy(logits, d))
        return loss

    def entropy_loss(self, i: int, own: PerHead, a2: float) -> Tensor:
        """Eq. 7, the game that stands for the conditional entropy of Eqs. 3-6: T'_i learns the class; F hides it."""
        return self.share("loss_er", self.rivals[i](scale_gradient(own.z, -a2)), own)

    def own_domain_loss(self, i: int, own: PerHead) -> Tensor:
        """Eq. 9, first term: T_i learns on domain i, with F fixed."""
        return self.share("loss_cel_own", self.experts[i](own.z.detach()), own)

    def cross_domain_loss(self, i: int, others: PerHead, a3: float) -> Tensor:
        """Eq. 9, second term: F makes the other domains readable to T_i, which is fixed."""
        self.experts[i].requires_grad_(False)
        logits = self.experts[i](scale_gradient(others.z, a3))
        self.experts[i].requires_grad_(True)
        return self.share("loss_cel_cross", logits, others)

    def share(self, name: str, logits: Tensor, samples: PerHead) -> Tensor:
        """What one stack of heads adds to the mean over all K."""
        stacks = self.k // len(logits)
        return self.log(name, per_head_loss(logits, samples, self.options.class_weights) / stacks)

    def joint_terms(self, method: Method, z: Tensor, batch: Batch) -> tuple[Tensor | float, ...]:
        """L_adv, L_er and L_cel on one batch. The T_i take their own step first."""
        l_adv = self.adversarial_loss(z, batch.d)
        if not (self.rivals or self.experts):
            return l_adv, 0.0, 0.0
        own, others = self.arrange(z, batch, method.pooled)
        l_er = self.entropy_loss(0, own, self.options.a2) if self.rivals else 0.0
        if not self.experts:
            return l_adv, l_er, 0.0
        method.descend(self.own_domain_loss(0, own), "experts")
        return l_adv, l_er, self.cross_domain_loss(0, others, self.options.a3)


class DeepAll(Method):
    """Eq. 1 alone: plain training on all the sources."""

    name, presets, recipe_for_own_images = "deepall", PRESETS, "auto"
    uses: ClassVar[tuple[str, ...]] = ("warmup", "anchored")

    @classmethod
    def papers_backbone(cls, benchmark: Benchmark, images_are_small: bool) -> str:
        return benchmark.backbone or ("cnn" if images_are_small else "resnet18")

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        return replace(preset, val_fraction=0.0) if "rotated" in traits else preset  # the paper keeps the last step

    def build_network(self, problem: Problem) -> Network:
        options = self.options
        if options.anchored:  # F must stay in the space of the class names' embeddings
            self.heads = PLAIN
            return classifier_for(options, problem, adapter=ADAPTER_WIDTH)
        self.heads = WITH_HIDDEN_LAYER if options.frozen else ARCHITECTURES.get(options.backbone, WITH_HIDDEN_LAYER)
        return classifier_for(options, problem, neck=self.heads.neck, head=self.heads.task)

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        self.descend(self.class_loss(self.network(x), y))


class BasicAdv(DeepAll):
    """Eq. 1 and Eq. 2."""

    name, in_print, uses = "basic_adv", "Basic-Adv", (*DeepAll.uses, "a1")
    ranges = DeepAll.ranges | {"a1": Range(0.01, 1)}

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        self.regularizer = Regularizer(self, problem, self.heads)

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        return self.regularizer.parameter_groups([group(self.network.parameters(), self.options.lr)])

    def step(self, sources: Sources) -> None:
        x, y, d = self.draw(sources)
        z = self.network.features(x)
        self.descend(self.class_loss(self.network.classify(z), y) + self.regularizer.adversarial_loss(z, d))


class EntropyRegularization(BasicAdv):
    name, in_print = "er", "ER"
    uses = (*BasicAdv.uses, "a2", "a3", "aux_lr_ratio", "class_weights", "schedule")
    ranges = BasicAdv.ranges | {"a2": Range(0.001, 0.1), "a3": Range(0.005, 0.5)}

    def step(self, sources: Sources) -> None:
        if self.options.schedule == "alg1":
            self.algorithm_1(sources)
        else:
            self.joint_step(sources)

    def joint_step(self, sources: Sources) -> None:
        """The released code's schedule: all of Eq. 10 on one batch. Signs and alphas are in each term's gradient."""
        batch = self.draw(sources)
        z = self.network.features(batch.x)  # (K * B, width)
        l_cls = self.class_loss(self.network.classify(z), batch.y)
        l_adv, l_er, l_cel = self.regularizer.joint_terms(self, z, batch)
        self.descend(l_cls + l_adv + l_er + l_cel)  # Eq. 10

    def algorithm_1(self, sources: Sources) -> None:
        """As printed, at about K + 1 times the cost. Here a2 and a3 are in the step sizes."""
        heads = self.regularizer

        def features_of(domains: list[int]) -> PerHead:
            x, y, _ = sources.from_each(domains)
            return in_blocks(self.network.features(x), y, heads=1)

        super().step(sources)  # sample from each source; update F, T and D by the first and second terms
        if not (heads.experts or heads.rivals):
            return
        for i in range(self.k):
            own = features_of([i])  # sample from S_i
            if heads.experts:
                self.descend(heads.own_domain_loss(i, own), "experts")  # update T_i by the fourth term
            if heads.rivals:
                self.descend(heads.entropy_loss(i, own, a2=1.0), "entropy")  # update F and T'_i by the third term
            if heads.experts:
                others = features_of(heads.others(i))  # sample from the other sources
                self.descend(heads.cross_domain_loss(i, others, a3=1.0), "cross")  # update F by the fourth term

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        options, groups = self.options, super().parameter_groups()
        if options.schedule != "alg1":
            return groups
        # One Adam state for all of F's updates collapses, and Adam would cancel an alpha in the gradient. So each
        # term has its own state, with its alpha in the step size. Only the main update decays F.
        encoder = partial(group, self.network.encoder_parameters(), weight_decay=0.0)
        if options.a2:
            *groups["main"], rivals = groups["main"]
            groups["entropy"] = [encoder(options.lr * options.a2), rivals]
        if options.a3:
            groups["cross"] = [encoder(options.lr * options.a3)]
        return groups


if __name__ == "__main__":
    run_trainer(arguments)
