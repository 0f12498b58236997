"""The baselines of both papers, on the same splits and budgets as the methods.

Entropy Regularization's:  deepall, basic_adv
DisEnt's:                  mlp, dann, svm, rf, adaboost

python train_baselines.py --dataset digits_dg --target svhn --method svm
"""

from cli import trainer_main

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    trainer_main("train_baselines", __doc__)

from functools import partial

from torch import nn

from batches import Batch
from config import CLASSICAL, ER_FAMILY, Flags, Options
from engine import fit
from method import Method, Metrics, Problem, scale_gradient
from runs import Run, execute
from train_disent import domain_loss, hidden_layers, objective
from train_er import EntropyRegularization


class VanillaMLP(Method):
    """DisEnt's network with no domain features and no domain loss."""

    pooled = True

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem, neck=hidden_layers(options))
        self.domain_head: nn.Linear | None = None

    def step(self, batches: list[Batch]) -> Metrics:
        (batch,) = batches
        f = self.network.features(batch.x)
        metrics = self.class_loss(self.network.classify(f), batch.y)
        if self.domain_head:
            metrics |= domain_loss(self.domain_head(scale_gradient(f, -1.0)), batch.d)
        self.descend(objective(metrics, self.options.alpha))
        return metrics


class DANN(VanillaMLP):
    """The same, with a domain head on all features behind a gradient reversal (Ganin et al., 2016)."""

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__(options, problem)
        problem.require_two_sources("dann")
        self.domain_head = nn.Linear(self.network.invariant_dim, len(problem.domain_sizes))


# DeepAll and Basic-Adv are ER with the weights of the other terms left at 0.
NEURAL_BASELINES = {**dict.fromkeys(ER_FAMILY, EntropyRegularization), "mlp": VanillaMLP, "dann": DANN}


def train(flags: Flags) -> Run:
    if flags["method"] in CLASSICAL:
        from classical import fit_classical, refuse_oversize  # scikit-learn is slow to import

        return execute(flags, fit_classical, refuse_oversize)
    return execute(flags, partial(fit, build=NEURAL_BASELINES[flags["method"]]))
