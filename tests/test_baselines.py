"""The baselines that are built on DeepAll against their equations, written out plainly in float64."""

import re
from copy import deepcopy
from itertools import combinations

import pytest
import torch
from helpers import (
    RandomSources,
    assert_same_parameters,
    build_method,
    descend,
    float64_method,
    negative_log_likelihood,
    options_for,
    resolved,
)
from torch.nn.functional import one_hot

from domaingen.errors import UserError
from domaingen.method import METHODS, settings_of
from domaingen.networks.network import Problem
from domaingen.networks.saving import read_checkpoint
from predict import Predictor
from report import report
from train_baselines import mix_styles
from train_er import DeepAll

K = 3


def start(name, strength):
    method = float64_method(name, strength=strength)
    return method, deepcopy(method), RandomSources()


def test_coral_matches_means_and_covariances_pair_by_pair():
    method, plain, sources = start("coral", 70.0)
    method.update(sources)
    x, y, d = sources.drawn[0]
    z = plain.network.neck(x)
    gaps = [
        (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()
        for a, b in combinations([z[d == i] for i in range(K)], 2)
    ]
    loss = negative_log_likelihood(plain.network.head(z), y).mean() + 70 * sum(gaps) / len(gaps)
    descend((list(plain.parameters()), 1, loss))
    assert_same_parameters(method, plain)


def test_cdann_opposes_an_adversary_that_knows_the_class():
    method, plain, sources = start("cdann", 0.3)
    method.update(sources)
    x, y, d = sources.drawn[0]
    z = plain.network.neck(x)
    cls = negative_log_likelihood(plain.network.head(z), y).mean()
    losses = negative_log_likelihood(plain.discriminator(z + plain.class_codes.weight[y]), d)
    adv = torch.stack([losses[y == c].mean() for c in y.unique()]).mean()
    heads = [*plain.network.head.parameters(), *plain.discriminator.parameters(), plain.class_codes.weight]
    descend((plain.network.encoder_parameters(), 1, cls - 0.3 * adv), (heads, 1, cls + adv))
    assert_same_parameters(method, plain)


def test_groupdro_raises_the_weight_of_the_worst_source():
    method, plain, sources = start("groupdro", 2.0)
    q = torch.ones(K, dtype=torch.float64) / K
    for _ in range(3):
        method.update(sources)
        x, y, d = sources.drawn[-1]
        losses = torch.stack([negative_log_likelihood(plain.network(x[d == i]), y[d == i]).mean() for i in range(K)])
        q = q * (2 * losses.detach()).exp()
        q /= q.sum()
        descend((list(plain.parameters()), 1, q @ losses))
        assert_same_parameters(method, plain)


def test_mixup_blends_images_and_labels_across_sources():
    method, plain, sources = start("mixup", 0.7)
    torch.manual_seed(3)
    method.update(sources)
    x, y, d = sources.drawn[0]
    torch.manual_seed(3)
    share, partner = plain.draw_blends(len(x), x.device)
    assert (d[partner] != d).all()
    share, labels = share[:, None], one_hot(y, 4)
    logits = plain.network(share * x + (1 - share) * x[partner])
    loss = -((share * labels + (1 - share) * labels[partner]) * logits.log_softmax(1)).sum(1).mean()
    descend((list(plain.parameters()), 1, loss))
    assert_same_parameters(method, plain)
    assert plain.draw_blends(30_000, x.device)[0].var() == pytest.approx(1 / (4 * (2 * 0.7 + 1)), rel=0.03)


def irm_penalty(logits, y):
    """As in the paper's appendix: the gradients of two halves' risks in a dummy classifier w = 1."""
    w = torch.ones((), dtype=torch.float64, requires_grad=True)
    risks = [negative_log_likelihood(w * logits[half::2], y[half::2]).mean() for half in (0, 1)]
    first, second = (torch.autograd.grad(risk, w, create_graph=True)[0] for risk in risks)
    return first * second


@pytest.mark.parametrize("name", ["irm", "vrex"])
@pytest.mark.parametrize(("steps_done", "weight"), [(499, 1), (500, 30)])
def test_irm_and_vrex_add_their_penalty_at_first_with_weight_one(name, steps_done, weight):
    method, plain, sources = start(name, 30.0)
    method.steps_done = steps_done
    method.update(sources)
    x, y, d = sources.drawn[0]
    parts = [(plain.network(x[d == i]), y[d == i]) for i in range(K)]
    risks = torch.stack([negative_log_likelihood(*part).mean() for part in parts])
    penalties = {"irm": sum(irm_penalty(*part) for part in parts) / K, "vrex": (risks - risks.mean()).square().mean()}
    descend((list(plain.parameters()), 1, risks.mean() + weight * penalties[name]))
    assert_same_parameters(method, plain)


def test_adam_starts_afresh_when_the_penalty_jumps():
    method = float64_method("irm", optimizer="adam", lr=1e-3, anneal_steps=3)
    for method.steps_done in range(5):
        method.update(RandomSources())
    assert {state["step"].item() for state in method.optimizers["main"].state.values()} == {2}


def test_mixstyle_is_equations_3_to_5_with_no_gradient_through_the_statistics():
    torch.manual_seed(0)
    x = (3 * torch.randn(6, 4, 5, 5, dtype=torch.float64) + 1).requires_grad_()
    share, partner = torch.rand(6, 1, 1, 1, dtype=torch.float64), torch.randperm(6)
    mu = x.detach().mean((2, 3), keepdim=True)
    sigma = (x.detach().var((2, 3), keepdim=True) + 1e-6).sqrt()
    gamma, beta = (share * it + (1 - share) * it[partner] for it in (sigma, mu))
    mixed = mix_styles(x, share, partner)
    torch.testing.assert_close(mixed, gamma * (x - mu) / sigma + beta)
    torch.testing.assert_close(torch.autograd.grad(mixed.sum(), x)[0], (gamma / sigma).expand_as(x))


def test_mixstyle_acts_on_half_of_the_batches_after_three_stages_and_only_in_training(monkeypatch):
    seen = []
    monkeypatch.setattr("train_baselines.mix_styles", lambda x, share, _: seen.append((x.shape[1], share)) or x)
    torch.manual_seed(0)
    network = build_method(options_for("mixstyle"), Problem(("a", "b"), (3, 64, 64), (5, 5))).network
    with torch.no_grad():
        network.eval()(torch.rand(2, 3, 64, 64))
        assert not seen
        for _ in range(200):
            network.train().backbone.layer1(torch.rand(8, 64, 2, 2))
        assert len(seen) == pytest.approx(100, abs=20)
        assert torch.cat([share for _, share in seen]).var() == pytest.approx(1 / (4 * (2 * 0.1 + 1)), rel=0.05)
        for _ in range(10):
            network(torch.rand(2, 3, 64, 64))
    assert {channels for channels, _ in seen} == {64, 128, 256}


def test_mixstyle_leaves_a_plain_resnet_and_refuses_other_networks(train, clean):
    run = train(clean, "mixstyle", weights="none", image_size=32, steps=2)
    assert "method" not in read_checkpoint(run.folder / "best.pt")
    assert len(Predictor(run.folder)(clean / "post")) == 30
    with pytest.raises(UserError, match="--backbone resnet18"):
        train(clean, "mixstyle", backbone="cnn")


@pytest.mark.parametrize("name", ["coral", "cdann", "groupdro", "mixup", "irm", "vrex"])
@pytest.mark.parametrize(("dataset", "side"), [("pacs", 227), ("rotated_mnist", 28), ("photos", 500)])
def test_they_take_deepalls_network_and_budget(name, dataset, side):
    ours, theirs = (settings_of(resolved(method, dataset, side)) for method in (name, "deepall"))
    assert theirs.items() < ours.items()


def test_a_new_class_is_a_method_with_a_paired_row(train, clean, tmp_path):
    class Halved(DeepAll):
        name = "halved"

        def step(self, sources):
            x, y, _ = self.draw(sources)
            self.descend(self.class_loss(self.network(x), y) / 2)

    try:
        for name in ("deepall", "er", "coral"):
            train(clean, name)
        train(clean, "halved", recipe="paper", batch_size=8, precision="fp32", steps=6)
        text = report([tmp_path / "runs"], tmp_path / "report", figures=False)
        assert re.findall(r"halved .* minus (\w+)", text) == ["deepall", "er"]
        assert re.findall(r"coral .* minus (\w+)", text) == ["deepall"]
    finally:
        del METHODS["halved"]


def test_coral_on_wide_features_takes_the_same_step_without_covariances(monkeypatch):
    method, through_samples, _ = start("coral", 70.0)
    method.update(RandomSources())
    monkeypatch.setattr("train_baselines.MAX_COVARIANCE_WIDTH", 1)
    through_samples.update(RandomSources())
    assert_same_parameters(method, through_samples)
