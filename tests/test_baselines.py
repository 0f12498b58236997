"""CORAL, CDANN, GroupDRO and Mixup against their equations, written out plainly in float64."""

import re
from copy import deepcopy
from itertools import combinations

import pytest
import torch
from helpers import RandomSources, assert_same_parameters, descend, float64_method, negative_log_likelihood, resolved
from torch.nn.functional import one_hot

from domaingen.method import METHODS, settings_of
from report import report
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


@pytest.mark.parametrize("name", ["coral", "cdann", "groupdro", "mixup"])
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
        train(clean, "deepall")
        train(clean, "halved", recipe="paper", batch_size=8, precision="fp32", steps=6)
        assert re.search("halved .* minus deepall", report([tmp_path / "runs"], tmp_path / "report", figures=False))
    finally:
        del METHODS["halved"]


def test_coral_on_wide_features_takes_the_same_step_without_covariances(monkeypatch):
    method, through_samples, _ = start("coral", 70.0)
    method.update(RandomSources())
    monkeypatch.setattr("train_baselines.MAX_COVARIANCE_WIDTH", 1)
    through_samples.update(RandomSources())
    assert_same_parameters(method, through_samples)
