"""Learning Disentangled Features for Domain Generalization (Du, Yin and Shen).

python train_disent.py --dataset digits_dg --target svhn --variant latent
"""

from domaingen.cli import answer_early, parse_keywords

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    answer_early("train_disent", __doc__)

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from domaingen.data.batches import Batch, Pool, Sources
from domaingen.data.domains import Dataset
from domaingen.data.splits import SourceData, count
from domaingen.engine import infer
from domaingen.errors import UserError
from domaingen.method import Groups, Method, Presets, accuracy, group
from domaingen.metrics import Scores, probe_accuracy
from domaingen.networks.network import Network, Problem
from domaingen.options import Flags, Options, Range
from domaingen.runs import Run
from experiment import run_command, run_trainer
from models import PLAIN, Head, classifier_for
from train_er import Regularizer, refuse_too_many_sources

# The features f are [invariant | domain-specific]; the paper also calls the first part the object features.
#   final      512 -> 128 -> [64 | domain_dim], with one head on each part
#   latent     512 -> [128 | domain_dim] -> swap -> 64, with both heads on those 64
#   finetune   the latent run's encoder, with a new head on the 128 invariant units
# A convolutional backbone takes the place of the first layer.

MIXED_WIDTH = 64
MAX_PROBE_IMAGES = 4000  # to fit on, and as many to score on
RELEASED = Options(lr=1e-3, weight_decay=1e-3, batch_size=256, epochs=200, decay_at=(0.5,))
# Adam at 1e-3 would wipe out pretrained features.
PRETRAINED = replace(RELEASED, weights="pretrained", augment=True, lr=5e-5, weight_decay=0.0, batch_size=64, epochs=30)
PRESETS: Presets = (
    ({"small", "quick"}, replace(RELEASED, epochs=40, batch_size=64)),
    ({"small"}, RELEASED),
    ({"quick"}, replace(PRETRAINED, epochs=40)),
    (set(), PRETRAINED),
)
CONSTRAINT_OPTIONS = ("a1", "a2", "a3", "aux_lr_ratio", "class_weights")
CONSTRAINTS = {"none": (0.0, 0.0, 0.0), "adv": (0.1, 0.0, 0.0), "er": (0.1, 0.005, 0.01)}  # a1, a2, a3


def hidden_layers(options: Options) -> tuple[int, ...]:
    """Section 3's three layers."""
    return (512, 128, MIXED_WIDTH) if options.backbone == "mlp" else (128, MIXED_WIDTH)


def swap(f: Tensor, batch: Batch, invariant_dim: int, order: Tensor) -> Batch:
    """Section 3.2: the batch, then the batch with its domain features, and their labels, taken in `order`."""
    swapped = torch.cat([f[:, :invariant_dim], f[:, invariant_dim:].index_select(0, order)], dim=1)
    return Batch(torch.cat([f, swapped]), batch.y.repeat(2), torch.cat([batch.d, batch.d[order]]))


class VanillaMLP(Method):
    """The paper's network with no domain features and no domain loss."""

    name = "mlp"
    title = "MLP"
    presets = PRESETS
    pooled = True

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        if preset.recipe == "paper":
            return preset
        return replace(preset, batch_size=48)  # the other recipes give the size for each source

    def build_network(self, problem: Problem) -> Network:
        return classifier_for(self.options, problem, neck=hidden_layers(self.options))

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        self.descend(self.class_loss(self.network(x), y))


class DisEnt(VanillaMLP):
    """What the variants share, with the paper's future work: an optional constraint on the invariant part."""

    uses: ClassVar[tuple[str, ...]] = ("alpha", "domain_dim", "constraint", *CONSTRAINT_OPTIONS)
    ranges = VanillaMLP.ranges | {"alpha": Range(0.02, 2), "domain_dim": Range(16, 128)}
    ranges |= {"a1": Range(0.05, 5), "a2": Range(0.001, 0.1), "a3": Range(0.005, 0.5)}  # with --constraint
    stages = (  # section 4.3: the domain width at a fixed alpha, and then alpha
        [{"domain_dim": width, "alpha": 0.5} for width in (16, 32, 64, 128)],
        [{"alpha": alpha} for alpha in (0.05, 0.1, 0.5, 1.0)],
    )

    @classmethod
    def compares_domains(cls, options: Options) -> bool:
        return bool(options.alpha or options.a1 or options.a2 or options.a3)

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options) -> None:
        super().refuse(dataset, options)
        refuse_too_many_sources(dataset, options)

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        a1, a2, a3 = CONSTRAINTS[flags.get("constraint", "none")]
        for name, weight in (("a1", a1), ("a2", a2), ("a3", a3)):
            if flags.get(name) and not weight:
                raise UserError(f"--{name} needs --constraint {'adv or er' if name == 'a1' else 'er'}")
        return replace(super().adapt(preset, traits, flags), a1=a1, a2=a2, a3=a3)

    def __init__(self, options: Options, problem: Problem, domain_head_reads: int) -> None:
        super().__init__(options, problem)
        self.domain_head = nn.Linear(domain_head_reads, self.k) if domain_head_reads else nn.Identity()
        self.regularizer = Regularizer(self, problem, PLAIN)

    def network_with(self, problem: Problem, **layers: Any) -> Network:
        return classifier_for(self.options, problem, domain_dim=self.options.domain_dim, **layers)

    def losses(self, f: Tensor, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Eq. 1 and Eq. 2."""
        raise NotImplementedError

    def domain_loss(self, logits: Tensor, d: Tensor) -> Tensor:
        """Eq. 2."""
        loss = self.log("loss_dom", cross_entropy(logits, d))
        self.log("domain_head_acc", accuracy(logits, d))
        return loss

    def own_groups(self) -> Groups:
        return [group([*self.network.parameters(), *self.domain_head.parameters()], self.options.lr)]

    def parameter_groups(self) -> dict[str, Groups]:
        return self.regularizer.parameter_groups(self.own_groups())

    def step(self, sources: Sources) -> None:
        batch = self.draw(sources)
        f = self.network.features(batch.x)  # (B, invariant_dim + domain_dim)
        l_object, l_domain = self.losses(f, batch)
        constraints = self.regularizer.joint_terms(self, f[:, : self.network.invariant_dim], batch)
        self.descend(l_object + self.options.alpha * l_domain + sum(constraints))  # Eq. 3

    @staticmethod
    def measure(network: Network, data: SourceData, device: torch.device) -> Scores:
        """Does it disentangle? Linear probes read the class and the domain from each half of the features."""
        if not count(data.val):
            return {"probes": None}
        train = Pool([split.sample(MAX_PROBE_IMAGES // len(data.train)) for split in data.train], device)
        val = Pool([split.sample(MAX_PROBE_IMAGES // len(data.val)) for split in data.val], device)
        f_train = infer(network, train, network.features).double().numpy()
        f_val = infer(network, val, network.features).double().numpy()
        halves = {"invariant": slice(network.invariant_dim), "specific": slice(network.invariant_dim, None)}
        questions = {"class": (train.labels, val.labels), "domain": (train.domains, val.domains)}
        probes = {}
        for question, (known, answers) in questions.items():
            if len(np.unique(known)) < 2:
                continue
            for half, units in halves.items():
                probes[f"{question}_from_{half}"] = probe_accuracy(f_train[:, units], known, f_val[:, units], answers)
        return {"probes": probes}


class Final(DisEnt):
    """Section 3.1: each head reads only its own part of the last layer."""

    name = "disent_final"
    title = "DisEnt-final"

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem, domain_head_reads=options.domain_dim)

    def build_network(self, problem: Problem) -> Network:
        return self.network_with(problem, neck=hidden_layers(self.options))

    def losses(self, f: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        domain_logits = self.domain_head(f[:, self.network.invariant_dim :])
        return self.class_loss(self.network.classify(f), batch.y), self.domain_loss(domain_logits, batch.d)


class Latent(DisEnt):
    """Section 3.2: original and swapped features pass through one more layer, and both heads read all of it."""

    name = "disent_latent"
    title = "DisEnt-latent"

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem, domain_head_reads=MIXED_WIDTH)

    def build_network(self, problem: Problem) -> Network:
        neck = hidden_layers(self.options)[:-1]
        return self.network_with(problem, neck=neck, head=Head((MIXED_WIDTH,)), head_reads_domain=True)

    def losses(self, f: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        both = swap(f, batch, self.network.invariant_dim, torch.randperm(len(f), device=f.device))
        mixer, relu, class_head = self.network.head
        mixed = relu(mixer(both.x))  # (2B, 64)
        return self.class_loss(class_head(mixed), both.y), self.domain_loss(self.domain_head(mixed), both.d)


class Finetune(DisEnt):
    """Section 3.3: a new class head on the invariant part, with the encoder slow or frozen."""

    name = "disent_finetune"
    title = "DisEnt-finetune"
    uses = (*DisEnt.uses, "encoder_lr", "finetune_decay_at")
    starts_from = Latent.name

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        decay_at = flags.get("decay_at", preset.finetune_decay_at)  # the user's schedule holds for both phases
        return replace(super().adapt(preset, traits, flags), finetune_decay_at=decay_at)

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem, domain_head_reads=0)
        self.decay_at = options.finetune_decay_at
        if not options.encoder_lr:
            self.network.freeze_bn = True
            for parameter in self.network.encoder_parameters():
                parameter.requires_grad_(False)

    def build_network(self, problem: Problem) -> Network:
        return self.network_with(problem, neck=hidden_layers(self.options)[:-1])

    def own_groups(self) -> Groups:
        encoder = group(self.network.encoder_parameters(), self.options.encoder_lr)
        return [group(self.network.head.parameters(), self.options.lr), encoder]

    def losses(self, f: Tensor, batch: Batch) -> tuple[Tensor, float]:
        return self.class_loss(self.network.classify(f), batch.y), 0.0


def train(**flags: Any) -> Run:
    """The command as a function: `train(dataset="digits_dg", target="svhn", variant="final").result["test_acc"]`."""
    return run_command(parse_keywords("train_disent", flags))


if __name__ == "__main__":
    run_trainer("train_disent", __doc__)
