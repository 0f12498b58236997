"""Learning Disentangled Features for Domain Generalization (Du, Yin and Shen).

python train_disent.py --dataset digits_dg --target svhn --variant latent
"""

from cli import trainer_main

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    trainer_main("train_disent", __doc__)

# The features f are [invariant | domain-specific]; the paper also calls the first part the object features.
#   final      512 -> 128 -> [64 | domain_dim], with one head on each part
#   latent     512 -> [128 | domain_dim] -> swap -> 64, with both heads on those 64
#   finetune   the latent run's encoder, with a new head on the 128 invariant units
# A convolutional backbone takes the place of the first layer.

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from batches import Batch
from checkpoints import load_network
from config import Flags, Options
from engine import fit
from method import Method, Metrics, Problem, accuracy, group
from models import Classifier, Head
from presets import FINETUNE_DECAY_AT
from probes import probe_halves
from runs import Run, Scores, execute
from search import two_stage_search
from train_er import PLAIN, Regularizer

MIXED_WIDTH = 64


def hidden_layers(options: Options) -> tuple[int, ...]:
    """Section 3's three layers."""
    return (512, 128, MIXED_WIDTH) if options.backbone == "mlp" else (128, MIXED_WIDTH)


def domain_loss(logits: Tensor, d: Tensor) -> Metrics:
    """Eq. 2."""
    return {"loss_dom": cross_entropy(logits, d), "discriminator_acc": accuracy(logits, d)}


def objective(metrics: Metrics, alpha: float) -> Tensor:
    """Eq. 3."""
    return metrics["loss_cls"].add(metrics["loss_dom"], alpha=alpha) if "loss_dom" in metrics else metrics["loss_cls"]


def swap(f: Tensor, batch: Batch, invariant_dim: int, order: Tensor) -> Batch:
    """Section 3.2: the batch, then the batch with its domain features, and their labels, taken in `order`."""
    swapped = torch.cat([f[:, :invariant_dim], f[:, invariant_dim:].index_select(0, order)], dim=1)
    return Batch(torch.cat([f, swapped]), batch.y.repeat(2), torch.cat([batch.d, batch.d[order]]))


class DisEnt(Method):
    """What the variants share, with the paper's future work: an optional constraint on the invariant part."""

    pooled = True

    def __init__(self, options: Options, problem: Problem, domain_head_reads: int, **architecture: Any) -> None:
        super().__init__(options, problem, domain_dim=options.domain_dim, **architecture)
        if options.alpha:
            problem.require_two_sources(options.method)
        domains = len(problem.domain_sizes)
        self.domain_head = nn.Linear(domain_head_reads, domains) if domain_head_reads else nn.Identity()
        self.regularizer = Regularizer(options, problem, self.network.invariant_dim, PLAIN)

    def losses(self, f: Tensor, batch: Batch) -> Metrics:
        raise NotImplementedError

    def own_groups(self) -> list[dict[str, Any]]:
        return [group([*self.network.parameters(), *self.domain_head.parameters()], self.options.lr)]

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        return self.regularizer.parameter_groups(self.own_groups())

    def step(self, batches: list[Batch]) -> Metrics:
        (batch,) = batches
        f = self.network.features(batch.x)  # (B, invariant_dim + domain_dim)
        metrics = self.losses(f, batch)
        terms, spent = self.regularizer.joint_terms(self, f[:, : self.network.invariant_dim], batch)
        constraints = (value for name, value in terms.items() if name.startswith("loss_"))
        self.descend(sum(constraints, objective(metrics, self.options.alpha)))
        return terms | spent | metrics


class Final(DisEnt):
    """Section 3.1: each head reads only its own part of the last layer."""

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem, options.domain_dim, neck=hidden_layers(options))

    def losses(self, f: Tensor, batch: Batch) -> Metrics:
        domain_logits = self.domain_head(f[:, self.network.invariant_dim :])
        return self.class_loss(self.network.classify(f), batch.y) | domain_loss(domain_logits, batch.d)


class Latent(DisEnt):
    """Section 3.2: original and swapped features pass through one more layer, and both heads read all of it."""

    def __init__(self, options: Options, problem: Problem) -> None:
        neck, head = hidden_layers(options)[:-1], Head((MIXED_WIDTH,))
        super().__init__(options, problem, MIXED_WIDTH, neck=neck, head=head, head_reads_domain=True)

    def losses(self, f: Tensor, batch: Batch) -> Metrics:
        both = swap(f, batch, self.network.invariant_dim, torch.randperm(len(f), device=f.device))
        mixer, relu, class_head = self.network.head
        mixed = relu(mixer(both.x))  # (2B, 64)
        return self.class_loss(class_head(mixed), both.y) | domain_loss(self.domain_head(mixed), both.d)


class Finetune(DisEnt):
    """Section 3.3: a new class head on the invariant part, with the encoder slow or frozen."""

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem, domain_head_reads=0, neck=hidden_layers(options)[:-1])
        self.decay_at = FINETUNE_DECAY_AT
        if not options.encoder_lr:
            self.network.freeze_bn = True
            for parameter in self.network.encoder_parameters():
                parameter.requires_grad_(False)

    def own_groups(self) -> list[dict[str, Any]]:
        encoder = group(self.network.encoder_parameters(), self.options.encoder_lr)
        return [group(self.network.head.parameters(), self.options.lr), encoder]

    def losses(self, f: Tensor, batch: Batch) -> Metrics:
        return self.class_loss(self.network.classify(f), batch.y)


VARIANTS = {"disent_final": Final, "disent_latent": Latent, "disent_finetune": Finetune}


def fit_variant(flags: Flags, run: Run) -> Scores:
    if run.options.method != "disent_finetune":
        return fit(run, VARIANTS[run.options.method], measure=probe_halves)
    latent = train({name: value for name, value in flags.items() if name != "encoder_lr"} | {"method": "disent_latent"})

    def take_encoder(network: Classifier) -> None:
        trained = load_network(latent.folder / "best.pt")
        network.backbone.load_state_dict(trained.backbone.state_dict())
        network.neck.load_state_dict(trained.neck.state_dict())

    return fit(run, Finetune, take_encoder, probe_halves)


def train(flags: Flags) -> Run:
    if flags.get("search"):
        return two_stage_search(flags | {"search": False}, train)
    return execute(flags, partial(fit_variant, flags))
