"""Domain Generalization via Entropy Regularization (Zhao, Gong, Liu, Fu and Tao, NeurIPS 2020).

python train_er.py --dataset pacs --target photo
"""

from cli import trainer_main

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    trainer_main("train_er", __doc__)

# The paper's symbols:
#   F     network.features   the feature extractor
#   T     network.head       the classifier
#   D     discriminator      tells the K source domains apart; F opposes it
#   T'_i  rivals             classify domain i; F opposes them
#   T_i   experts            learn on domain i; F helps them on the other domains
# As in the released code, a1, a2 and a3 scale only the gradient that reaches F, and sums over domains are means.

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from batches import Batch, Sources
from config import Flags, Options
from engine import fit
from method import Method, Metrics, Problem, accuracy, group, scale_gradient
from models import Head
from runs import Run, execute


class Architecture(NamedTuple):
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
ARCHITECTURES = {
    "mlp": Architecture(neck=(1024, 128), discriminator=Head((128, 64))),
    "cnn": PLAIN,
    "modern_cnn": PLAIN,
    "alexnet": Architecture((), FC6_FC7, FC6_FC7, FC6_FC7),
    "resnet18": Architecture((), Head(), THREE_LAYERS, THREE_LAYERS),
    "resnet50": Architecture((), Head(), THREE_LAYERS, THREE_LAYERS),
}


class PerHead(NamedTuple):
    """The samples that each of K heads is given."""

    z: Tensor  # (K, M, width) features
    y: Tensor  # (K, M) classes
    counted: Tensor  # (K, M): 1 where the sample is one of that head's


def per_head_loss(logits: Tensor, samples: PerHead, balanced: bool) -> Tensor:
    """The mean over heads of their cross-entropy; if `balanced`, weighted by inverse class count in the batch."""
    weights = samples.counted
    if balanced:
        counts = weights.new_zeros(len(logits), logits.shape[2]).scatter_add_(1, samples.y, weights)
        weights = weights / counts.gather(1, samples.y).clamp(min=1)
    losses = cross_entropy(logits.flatten(0, 1), samples.y.flatten(), reduction="none").view_as(weights)
    return ((losses * weights).sum(1) / weights.sum(1).clamp(min=1)).mean()


def adversarial_loss(discriminator: nn.Module, z: Tensor, d: Tensor, sizes: Tensor, a1: float) -> Metrics:
    """Eq. 2: D learns the domain, and F unlearns it. Each domain is weighted by its inverse size."""
    logits = discriminator(scale_gradient(z, -a1))
    return {"loss_adv": cross_entropy(logits, d, 1 / sizes.to(z.dtype)), "discriminator_acc": accuracy(logits, d)}


def entropy_loss(rivals: nn.Module, own: PerHead, a2: float, balanced: bool) -> Tensor:
    """Eq. 7, the game that stands for the conditional entropy of Eqs. 3-6: T'_i learns the class, and F hides it."""
    return per_head_loss(rivals(scale_gradient(own.z, -a2)), own, balanced)


def own_domain_loss(experts: nn.Module, own: PerHead, balanced: bool) -> Tensor:
    """Eq. 9, first term: T_i learns on domain i, with F fixed."""
    return per_head_loss(experts(own.z.detach()), own, balanced)


def cross_domain_loss(experts: nn.Module, others: PerHead, a3: float, balanced: bool) -> Tensor:
    """Eq. 9, second term: F makes the other domains readable to T_i, which is fixed."""
    experts.requires_grad_(False)
    logits = experts(scale_gradient(others.z, a3))
    experts.requires_grad_(True)
    return per_head_loss(logits, others, balanced)


def total(metrics: Metrics) -> Tensor:
    """Eq. 10 (Eq. 8 without the last term). The signs and the alphas are in each term's gradient."""
    return torch.stack([value for name, value in metrics.items() if name.startswith("loss_")]).sum()


class Regularizer(nn.Module):
    """D, the T'_i and the T_i over features of any origin. A term of weight 0 has no heads."""

    domain_sizes: Tensor
    other_domains: Tensor

    def __init__(self, options: Options, problem: Problem, width: int, heads: Architecture) -> None:
        super().__init__()
        self.options, self.k = options, len(problem.domain_sizes)
        if options.a1 or options.a2 or options.a3:
            problem.require_two_sources(options.method)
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

    def adversarial(self, z: Tensor, d: Tensor) -> Metrics:
        a1 = self.options.a1
        return adversarial_loss(self.discriminator, z, d, self.domain_sizes, a1) if a1 else {}

    def arrange(self, z: Tensor, batch: Batch, pooled: bool) -> tuple[PerHead, PerHead]:
        """For each i, the samples of domain i and those of the other domains."""
        if pooled:  # the domains' shares vary, so every head gets the whole batch and a mask
            is_own = (batch.d == torch.arange(self.k, device=z.device)[:, None]).to(z.dtype)
            own = PerHead(z.expand(self.k, -1, -1), batch.y.expand(self.k, -1), is_own)
            return own, own._replace(counted=1 - is_own)
        own = in_blocks(z, batch.y, self.k)
        index = self.other_domains.flatten()
        return own, in_blocks(own.z.index_select(0, index), own.y.index_select(0, index), self.k)

    def joint_terms(self, method: Method, z: Tensor, batch: Batch) -> tuple[Metrics, Metrics]:
        """Updates the T_i. Returns the terms for the main update, and the T_i's own loss."""
        options, terms, spent = self.options, self.adversarial(z, batch.d), {}
        if self.rivals or self.experts:
            own, others = self.arrange(z, batch, method.pooled)
        if self.rivals:
            terms["loss_er"] = entropy_loss(self.rivals[0], own, options.a2, options.class_weights)
        if self.experts:
            spent["loss_cel_own"] = own_domain_loss(self.experts[0], own, options.class_weights)
            method.descend(spent["loss_cel_own"], "experts")
            terms["loss_cel_cross"] = cross_domain_loss(self.experts[0], others, options.a3, options.class_weights)
        return terms, spent


def in_blocks(z: Tensor, y: Tensor, heads: int) -> PerHead:
    """Consecutive samples, shared out equally."""
    y = y.view(heads, -1)
    return PerHead(z.reshape(*y.shape, -1), y, torch.ones_like(y, dtype=z.dtype))


class EntropyRegularization(Method):
    """The released code's schedule. With a2 = a3 = 0 it is Basic-Adv, and with a1 = 0 too, DeepAll."""

    def __init__(self, options: Options, problem: Problem) -> None:
        heads = WITH_HIDDEN_LAYER if options.frozen else ARCHITECTURES.get(options.backbone, WITH_HIDDEN_LAYER)
        super().__init__(options, problem, neck=heads.neck, head=heads.task)
        self.regularizer = Regularizer(options, problem, self.network.invariant_dim, heads)

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        return self.regularizer.parameter_groups([group(self.network.parameters(), self.options.lr)])

    def classify_all_sources(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Eq. 1."""
        z = self.network.features(batch.x)  # (K * B, width)
        return z, self.class_loss(self.network.classify(z), batch.y)

    def step(self, batches: list[Batch]) -> Metrics:
        (batch,) = batches
        z, metrics = self.classify_all_sources(batch)
        terms, spent = self.regularizer.joint_terms(self, z, batch)
        self.descend(total(metrics | terms))
        return metrics | terms | spent


class Algorithm1(EntropyRegularization):
    """The printed algorithm, with fresh batches for each domain: about K + 1 times the cost."""

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        # One Adam state for all of F's updates collapses, and Adam would cancel an alpha in the gradient. So each
        # term has its own state, with its alpha in the step size. Only the main update decays F.
        options, groups = self.options, super().parameter_groups()
        encoder = partial(group, self.network.encoder_parameters(), weight_decay=0.0)
        if options.a2:
            groups["entropy"] = [encoder(options.lr * options.a2), groups["main"].pop()]  # the T'_i move here
        if options.a3:
            groups["cross"] = [encoder(options.lr * options.a3)]
        return groups

    def draw(self, sources: Sources) -> list[Batch]:
        """From all sources; then for each i, from domain i and from the others."""
        heads, batches = self.regularizer, super().draw(sources)
        for i in range(self.k if heads.experts or heads.rivals else 0):
            batches += [sources.from_each(domains) for domains in ([i], *[heads.others(i)] * bool(heads.experts))]
        return batches

    def step(self, batches: list[Batch]) -> Metrics:
        heads, balanced, (batch, *later) = self.regularizer, self.options.class_weights, batches
        z, metrics = self.classify_all_sources(batch)
        metrics |= heads.adversarial(z, batch.d)
        self.descend(total(metrics))

        def next_features() -> PerHead:
            fresh = later.pop(0)
            return in_blocks(self.network.features(fresh.x), fresh.y, 1)

        def descend_share(name: str, loss: Tensor, optimizer: str) -> None:
            self.descend(loss / heads.k, optimizer)
            metrics[name] = metrics.get(name, 0) + loss.detach() / heads.k

        for i in range(heads.k if heads.experts or heads.rivals else 0):
            own = next_features()
            if heads.experts:
                descend_share("loss_cel_own", own_domain_loss(heads.experts[i], own, balanced), "experts")
            if heads.rivals:
                descend_share("loss_er", entropy_loss(heads.rivals[i], own, 1.0, balanced), "entropy")
            if heads.experts:
                others = next_features()
                descend_share("loss_cel_cross", cross_domain_loss(heads.experts[i], others, 1.0, balanced), "cross")
        return metrics


def build(options: Options, problem: Problem) -> Method:
    return Algorithm1(options, problem) if options.schedule == "alg1" else EntropyRegularization(options, problem)


def train(flags: Flags) -> Run:
    return execute(flags, partial(fit, build=build))
