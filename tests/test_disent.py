from copy import deepcopy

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
    read_csv,
    same_weights,
)
from torch import nn

from domaingen.data.batches import Batch
from domaingen.errors import UserError
from domaingen.networks.network import Problem
from domaingen.networks.saving import read_checkpoint
from train_disent import swap


def nll(logits, labels):
    return negative_log_likelihood(logits, labels).mean()


@pytest.mark.parametrize(
    ("method", "layers"),
    [
        ("mlp", [(3072, 512), (512, 128), (128, 64), (64, 10)]),
        ("dann", [(3072, 512), (512, 128), (128, 64), (64, 10), (64, 3)]),
        ("disent_final", [(3072, 512), (512, 128), (128, 64 + 64), (64, 10), (64, 3)]),
        ("disent_latent", [(3072, 512), (512, 128 + 64), (128 + 64, 64), (64, 10), (64, 3)]),
        ("disent_finetune", [(3072, 512), (512, 128 + 64), (128, 10)]),
    ],
)
def test_layer_sizes(method, layers):
    built = build_method(options_for(method, "digits_dg"), Problem(tuple("0123456789"), (3, 32, 32), (9, 9, 9)))
    assert [(m.in_features, m.out_features) for m in built.modules() if isinstance(m, nn.Linear)] == layers


def test_the_domain_label_follows_the_swap_and_the_class_stays():
    f = torch.tensor([[1.0, 1, 10], [2, 2, 20], [3, 3, 30]])
    both = swap(f, Batch(f, torch.tensor([7, 8, 9]), torch.tensor([0, 1, 2])), 2, torch.tensor([2, 0, 1]))
    assert both.x.tolist() == [*f.tolist(), [1, 1, 30], [2, 2, 10], [3, 3, 20]]
    assert both.y.tolist() == [7, 8, 9, 7, 8, 9]
    assert both.d.tolist() == [0, 1, 2, 2, 0, 1]


@pytest.mark.parametrize(
    ("method", "reads"),
    [
        ("disent_final", {"loss_cls": (True, False), "loss_dom": (False, True)}),
        ("disent_latent", {"loss_cls": (True, True), "loss_dom": (True, True)}),
        ("disent_finetune", {"loss_cls": (True, False)}),
    ],
)
def test_what_each_head_may_read(method, reads):
    built, batch = float64_method(method, domain_dim=5), RandomSources().pooled()
    f = torch.randn(len(batch.y), built.network.feature_dim, dtype=torch.float64, requires_grad=True)
    found = {}
    for name, loss in zip(("loss_cls", "loss_dom"), built.losses(f, batch), strict=True):
        if torch.is_tensor(loss):
            (gradient,) = torch.autograd.grad(loss, f, retain_graph=True)
            found[name] = (bool(gradient[:, :-5].any()), bool(gradient[:, -5:].any()))
    assert found == reads


def one_update(method, **flags):
    built, sources = float64_method(method, **flags), RandomSources()
    plain = deepcopy(built)
    torch.manual_seed(5)
    built.update(sources)
    torch.manual_seed(5)
    return built, plain, sources.drawn[0]


def test_final_follows_equation_3():
    built, plain, (x, y, d) = one_update("disent_final", alpha=0.3)
    f = plain.network.neck(x)
    loss = nll(plain.network.head(f[:, :64]), y) + 0.3 * nll(plain.domain_head(f[:, 64:]), d)
    descend((list(plain.parameters()), 1, loss))
    assert_same_parameters(built, plain)


def test_latent_averages_over_original_and_swapped_features():
    built, plain, (x, y, d) = one_update("disent_latent", alpha=0.3)
    f, order, loss = plain.network.neck(x), torch.randperm(len(x)), 0
    for features, domains in ((f, d), (torch.cat([f[:, :128], f[order, 128:]], 1), d[order])):
        mixed = plain.network.head[0](features).relu()
        loss += (nll(plain.network.head[2](mixed), y) + 0.3 * nll(plain.domain_head(mixed), domains)) / 2
    descend((list(plain.parameters()), 1, loss))
    assert_same_parameters(built, plain)


@pytest.mark.parametrize("encoder_lr", [0.01, 0.0])
def test_finetune_has_two_learning_rates(encoder_lr):
    built, plain, (x, y, _) = one_update("disent_finetune", encoder_lr=encoder_lr)
    loss = nll(plain.network.head(plain.network.neck(x)[:, :128]), y)
    descend((list(plain.network.head.parameters()), 1, loss), (plain.network.encoder_parameters(), encoder_lr, loss))
    assert_same_parameters(built, plain)


def test_default_rates_and_their_decay():
    def rates(method, epoch):
        built = build_method(options_for(method, "digits_dg"), Problem(("a", "b"), (3, 4, 4), (9, 9)))
        built.prepare(torch.device("cpu"))
        built.anneal(epoch / 200)
        return pytest.approx([group["lr"] for group in built.optimizers["main"].param_groups])

    assert [rates("disent_latent", epoch) for epoch in (99, 100, 199)] == [[1e-3], [1e-4], [1e-4]]
    expected = [[1e-3, 1e-5], [1e-4, 1e-6], [1e-6, 1e-8]]
    assert [rates("disent_finetune", epoch) for epoch in (49, 50, 150)] == expected


def test_dann_reverses_the_domain_gradient():
    built, plain, (x, y, d) = one_update("dann")
    f = plain.network.neck(x)
    cls, dom = nll(plain.network.head(f), y), nll(plain.domain_head(f), d)
    heads = [*plain.network.head.parameters(), *plain.domain_head.parameters()]
    descend((plain.network.encoder_parameters(), 1, cls - 0.05 * dom), (heads, 1, cls + 0.05 * dom))
    assert_same_parameters(built, plain)


def test_er_terms_are_the_same_on_pooled_and_ordered_batches():
    heads = float64_method("er").regularizer
    batch, order = RandomSources().from_each(range(3)), torch.randperm(27)
    shuffled = Batch(*(column[order] for column in batch))
    for ordered, pooled in zip(
        heads.arrange(batch.x.repeat(1, 11)[:, :128], batch, False),
        heads.arrange(shuffled.x.repeat(1, 11)[:, :128], shuffled, True),
        strict=True,
    ):
        torch.testing.assert_close(*(heads.entropy_loss(heads.rivals[0], part, 1) for part in (ordered, pooled)))


@pytest.mark.parametrize("constraint", ["adv", "er"])
def test_a_constraint_acts_on_the_invariant_units_only(constraint):
    free, constrained = (float64_method("disent_final", constraint=name) for name in ("none", constraint))
    for method in (free, constrained):
        method.update(RandomSources())
    a, b = (method.network.neck[-2].weight for method in (free, constrained))
    assert not torch.allclose(a[:64], b[:64])
    torch.testing.assert_close(a[64:], b[64:])


def test_finetune_trains_the_latent_run_first_and_starts_from_its_best(train, clean, capsys):
    tuned = train(clean, "disent_finetune", epochs=2, encoder_lr=0.0)
    latent = train(clean, "disent_latent", epochs=2)
    assert "already done" in capsys.readouterr().err
    ours, theirs = (read_checkpoint(run.folder / "best.pt")["weights"] for run in (tuned, latent))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if name.startswith("neck"))
    assert [len(read_csv(run.folder / "metrics.csv")) for run in (tuned, latent)] == [2, 2]


def test_finetune_is_the_same_whether_or_not_the_latent_run_was_there(train, clean, tmp_path):
    train(clean, "disent_latent", out=tmp_path / "a")
    assert same_weights(*(train(clean, "disent_finetune", out=tmp_path / name) for name in "ab"))


@pytest.mark.parametrize(("backbone", "method"), [("cnn", "disent_finetune"), ("resnet18", "disent_latent")])
def test_other_backbones_with_the_er_constraint(train, clean, backbone, method):
    run = train(clean, method, backbone=backbone, weights="none", image_size=32, constraint="er", steps=2)
    assert {"loss_adv", "loss_er", "loss_cel_cross"} < set(read_csv(run.folder / "metrics.csv")[0])


def test_probes_find_the_class_and_the_domain_where_they_were_trained_in(train):
    probes = train("demo", "disent_final", target="ink", epochs=12, batch_size=64, alpha=1.0).result["probes"]
    assert set(probes) == {f"{a}_from_{b}" for a in ("class", "domain") for b in ("invariant", "specific")}
    assert probes["class_from_invariant"] > 70
    assert probes["domain_from_specific"] > 95


def test_search_fixes_alpha_then_the_width_and_chooses_on_validation(train, clean):
    chosen = train(clean, "disent_final", search=True, image_size=8)
    rows = read_csv(chosen.folder / "search.csv")
    first, second = ([row for row in rows if row["stage"] == stage] for stage in "12")

    def best(stage):
        return max(stage, key=lambda row: float(row["val_acc"]))

    assert [(row["domain_dim"], row["alpha"]) for row in first] == [(w, "0.5") for w in ("16", "32", "64", "128")]
    assert {row["domain_dim"] for row in second} == {best(first)["domain_dim"]}
    assert (best(second)["chosen"], float(best(second)["alpha"])) == ("True", chosen.options.alpha)


def test_er_weights_without_a_constraint_are_refused():
    with pytest.raises(UserError, match="--a2 needs --constraint er"):
        options_for("disent_latent", constraint="adv", a2=0.1)


def test_the_adversary_and_the_domain_head_have_an_accuracy_each(train, clean):
    last = read_csv(train(clean, "disent_final", constraint="adv", alpha=5.0, steps=60).folder / "metrics.csv")[-1]
    assert float(last["domain_head_acc"]) > 60 and float(last["discriminator_acc"]) <= 100
