"""Domain Generalization via Entropy Regularization (Zhao, Gong, Liu, Fu and Tao, NeurIPS 2020).

python train_er.py --dataset pacs --target photo
"""

from domaingen.cli import answer_early, parse_keywords

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    answer_early("train_er", __doc__)

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from domaingen.data.batches import Batch, Sources
from domaingen.data.domains import Benchmark, Dataset
from domaingen.errors import UserError
from domaingen.method import Groups, Method, Presets, accuracy, group, reverse_gradient, scale_gradient
from domaingen.networks.network import Network, Problem
from domaingen.options import DOMAINBED, Flags, Options, Range, Space
from domaingen.runs import Run
from experiment import run_command, run_trainer
from models import ADAPTER_WIDTH, ARCHITECTURES, PLAIN, WITH_HIDDEN_LAYER, Architecture, classifier_for

# The paper's symbols:
#   F     network.features   the feature extractor
#   T     network.classify   the classifier
#   D     discriminator      tells the K source domains apart; F opposes it
#   T'_i  rivals             classify domain i; F opposes them
#   T_i   experts            learn on domain i; F helps them on the other domains
# As in the released code, a1, a2 and a3 scale only the gradient that reaches F, and sums over domains are means.

MAX_SOURCES = 50  # every T_i sees every other domain, so memory grows as K squared
AROUND_THE_PRESET = Range(0.1, 10, relative=True)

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


class DeepAll(Method):
    """Eq. 1 alone: plain training on all the sources."""

    name = "deepall"
    presets = PRESETS
    recipe_for_own_images = "auto"
    uses: ClassVar[tuple[str, ...]] = ("warmup", "anchored")

    @classmethod
    def papers_backbone(cls, benchmark: Benchmark, images_are_small: bool) -> str:
        return benchmark.backbone or ("cnn" if images_are_small else "resnet18")

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        if (
            "rotated" in traits and preset.recipe != DOMAINBED
        ):  # the paper has no validation set there, and keeps the last step
            return replace(preset, val_fraction=0.0)
        return preset

    def build_network(self, problem: Problem) -> Network:
        options = self.options
        if options.anchored or options.fit_head:  # F must stay in the space of the class names' embeddings
            self.heads = PLAIN
            return classifier_for(options, problem, adapter=ADAPTER_WIDTH)
        usual = PLAIN if options.recipe == DOMAINBED else WITH_HIDDEN_LAYER
        self.heads = WITH_HIDDEN_LAYER if options.frozen else ARCHITECTURES.get(options.backbone, usual)
        return classifier_for(options, problem, neck=self.heads.neck, head=self.heads.task)

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        self.descend(self.class_loss(self.network(x), y))


class BasicAdv(DeepAll):
    """Eq. 1 and Eq. 2."""

    name = "basic_adv"
    title = "Basic-Adv"
    uses = (*DeepAll.uses, "a1")
    ranges = DeepAll.ranges | {"a1": Range(0.01, 1)}
    domainbed_ranges: ClassVar[Space] = {"a1": AROUND_THE_PRESET}

    @classmethod
    def compares_domains(cls, options: Options) -> bool:
        return bool(options.a1 or options.a2 or options.a3)

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        self.regularizer = Regularizer(self, problem, self.heads)

    def parameter_groups(self) -> dict[str, Groups]:
        return self.regularizer.parameter_groups([group(self.network.parameters(), self.options.lr)])

    def step(self, sources: Sources) -> None:
        x, y, d = self.draw(sources)
        z = self.network.features(x)
        l_cls = self.class_loss(self.network.classify(z), y)
        l_adv = self.regularizer.adversarial_loss(z, d)
        self.descend(l_cls + l_adv)


class EntropyRegularization(BasicAdv):
    """Eq. 10."""

    name = "er"
    title = "ER"
    uses = (*BasicAdv.uses, "a2", "a3", "aux_lr_ratio", "class_weights", "schedule")
    ranges = BasicAdv.ranges | {"a2": Range(0.001, 0.1), "a3": Range(0.005, 0.5)}
    domainbed_ranges = BasicAdv.domainbed_ranges | {"a2": AROUND_THE_PRESET, "a3": AROUND_THE_PRESET}

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options) -> None:
        super().refuse(dataset, options)
        refuse_too_many_sources(dataset, options)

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
        terms = self.regularizer

        def sample_from(domains: list[int]) -> PerHead:
            x, y, _ = sources.from_each(domains)
            return in_blocks(self.network.features(x), y, heads=1)

        super().step(sources)  # sample from each source; update F, T and D by the first and second terms
        if not (terms.experts or terms.rivals):
            return
        for i in range(self.k):
            own = sample_from([i])
            if terms.experts:  # update T_i by the fourth term
                self.descend(terms.own_domain_loss(terms.experts[i], own), "experts")
            if terms.rivals:  # update F and T'_i by the third term
                self.descend(terms.entropy_loss(terms.rivals[i], own, a2=1.0), "entropy")
            if terms.experts:  # update F by the fourth term
                others = sample_from(terms.others(i))
                self.descend(terms.cross_domain_loss(terms.experts[i], others, a3=1.0), "cross")

    def parameter_groups(self) -> dict[str, Groups]:
        groups = super().parameter_groups()
        options = self.options
        if options.schedule != "alg1":
            return groups
        # One Adam state for all of F's updates collapses, and Adam would cancel an alpha in the gradient. So each
        # term has its own state, with its alpha in the step size. Only the main update decays F.
        encoder = self.network.encoder_parameters()
        if options.a2:
            rivals = groups["main"].pop()
            groups["entropy"] = [group(encoder, options.lr * options.a2, weight_decay=0.0), rivals]
        if options.a3:
            groups["cross"] = [group(encoder, options.lr * options.a3, weight_decay=0.0)]
        return groups


class PerHead(NamedTuple):
    """The samples that each head of a stack is given."""

    z: Tensor  # (heads, M, width) features
    y: Tensor  # (heads, M) classes
    mask: Tensor  # (heads, M): 1 where the sample counts for that head


def in_blocks(z: Tensor, y: Tensor, heads: int) -> PerHead:
    """Shares consecutive samples out equally."""
    y = y.view(heads, -1)
    return PerHead(z.reshape(*y.shape, -1), y, torch.ones_like(y, dtype=z.dtype))


class Regularizer(nn.Module):
    """D, the T'_i and the T_i, and their terms of Eq. 10. A term of weight 0 has no heads.

    The joint step runs all K heads of a kind as one stack. Algorithm 1 updates them singly, so it has K stacks of one.
    """

    domain_sizes: Tensor
    other_domains: Tensor

    def __init__(self, method: Method, problem: Problem, heads: Architecture) -> None:
        super().__init__()
        self.options = method.options
        self.k = method.k
        self.log = method.log
        width = method.network.invariant_dim
        stack_sizes = [1] * self.k if self.options.schedule == "alg1" else [self.k]

        def stacks() -> nn.ModuleList:
            return nn.ModuleList(heads.per_domain.build_many(size, width, len(problem.classes)) for size in stack_sizes)

        self.discriminator = heads.discriminator.build(width, self.k) if self.options.a1 else nn.Sequential()
        self.rivals = stacks() if self.options.a2 else nn.ModuleList()
        self.experts = stacks() if self.options.a3 else nn.ModuleList()
        self.register_buffer("domain_sizes", torch.tensor(problem.domain_sizes), persistent=False)
        self.register_buffer("other_domains", torch.tensor([self.others(i) for i in range(self.k)]), persistent=False)

    def others(self, i: int) -> list[int]:
        return [j for j in range(self.k) if j != i]

    def adversarial_loss(self, z: Tensor, d: Tensor) -> Tensor | float:
        """Eq. 2: D learns the domain, and F unlearns it. Each domain is weighted by its inverse size."""
        if not self.discriminator:
            return 0.0
        logits = self.discriminator(reverse_gradient(z, self.options.a1))
        loss = self.log("loss_adv", cross_entropy(logits, d, weight=1 / self.domain_sizes.to(z.dtype)))
        self.log("discriminator_acc", accuracy(logits, d))
        return loss

    def entropy_loss(self, rivals: nn.Module, own: PerHead, a2: float) -> Tensor:
        """Eq. 7, the game that stands for the conditional entropy of Eqs. 3-6: T'_i learns the class; F hides it."""
        logits = rivals(reverse_gradient(own.z, a2))
        return self.log("loss_er", self.cross_entropy(logits, own))

    def own_domain_loss(self, experts: nn.Module, own: PerHead) -> Tensor:
        """Eq. 9, first term: T_i learns on domain i, with F fixed."""
        logits = experts(own.z.detach())
        return self.log("loss_cel_own", self.cross_entropy(logits, own))

    def cross_domain_loss(self, experts: nn.Module, others: PerHead, a3: float) -> Tensor:
        """Eq. 9, second term: F makes the other domains readable to T_i, which is fixed."""
        experts.requires_grad_(False)
        logits = experts(scale_gradient(others.z, a3))
        experts.requires_grad_(True)
        return self.log("loss_cel_cross", self.cross_entropy(logits, others))

    def cross_entropy(self, logits: Tensor, samples: PerHead) -> Tensor:
        """What this stack adds to the mean over all K heads. A class's weight is its inverse count in the batch."""
        heads, _, classes = logits.shape
        weights = samples.mask
        if self.options.class_weights:
            counts = weights.new_zeros(heads, classes).scatter_add_(1, samples.y, weights)
            weights = weights / counts.gather(1, samples.y).clamp(min=1)
        losses = cross_entropy(logits.flatten(0, 1), samples.y.flatten(), reduction="none").view_as(weights)
        per_head = (losses * weights).sum(1) / weights.sum(1).clamp(min=1)
        return per_head.mean() / (self.k // heads)

    def joint_terms(self, method: Method, z: Tensor, batch: Batch) -> tuple[Tensor | float, ...]:
        """L_adv, L_er and L_cel on one batch. The T_i take their own step first."""
        l_adv = self.adversarial_loss(z, batch.d)
        l_er: Tensor | float = 0.0
        l_cel: Tensor | float = 0.0
        if self.rivals or self.experts:
            own, others = self.arrange(z, batch, method.pooled)
        if self.rivals:
            (all_rivals,) = self.rivals
            l_er = self.entropy_loss(all_rivals, own, self.options.a2)
        if self.experts:
            (all_experts,) = self.experts
            method.descend(self.own_domain_loss(all_experts, own), "experts")
            l_cel = self.cross_domain_loss(all_experts, others, self.options.a3)
        return l_adv, l_er, l_cel

    def arrange(self, z: Tensor, batch: Batch, pooled: bool) -> tuple[PerHead, PerHead]:
        """For each i, the samples of domain i and those of the other domains."""
        if pooled:  # the domains' shares vary, so every head gets the whole batch and a mask
            is_own = (batch.d == torch.arange(self.k, device=z.device)[:, None]).to(z.dtype)
            own = PerHead(z.expand(self.k, -1, -1), batch.y.expand(self.k, -1), is_own)
            return own, own._replace(mask=1 - is_own)
        own = in_blocks(z, batch.y, self.k)
        index = self.other_domains.flatten()
        return own, in_blocks(own.z.index_select(0, index), own.y.index_select(0, index), self.k)

    def parameter_groups(self, of_the_network: Groups) -> dict[str, Groups]:
        """D and the T'_i share the main optimizer, in that order. The T_i have their own."""
        aux_lr = self.options.lr * self.options.aux_lr_ratio
        groups = {"main": of_the_network}
        if self.discriminator:
            groups["main"].append(group(self.discriminator.parameters(), self.options.lr))
        if self.rivals:
            groups["main"].append(group(self.rivals.parameters(), aux_lr))
        if self.experts:
            groups["experts"] = [group(self.experts.parameters(), aux_lr)]
        return groups


def refuse_too_many_sources(dataset: Dataset, options: Options) -> None:
    count = len(dataset.sources_of(options))
    if (options.a2 or options.a3) and count > MAX_SOURCES:
        raise UserError(
            f"a2 and a3 take up to {MAX_SOURCES} sources, and there are {count}. Merge some, or use basic_adv."
        )


def train(**flags: Any) -> Run:
    """The command as a function: `train(dataset="pacs", target="photo", a1=0.5).result["test_acc"]`."""
    return run_command(parse_keywords("train_er", flags))


if __name__ == "__main__":
    run_trainer("train_er", __doc__)
