"""Each update against the paper's equations, written out plainly in float64."""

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
)
from torch import nn

from domaingen.errors import UserError
from domaingen.networks.network import Problem
from models import ARCHITECTURES, Architecture, Head, StackedLinear

K, SIZES, AUX = 3, (30, 50, 20), 0.1


def head(stacks, i, z):
    """Head i, whether the heads are one stack of K or K stacks of one."""
    layer, row = (stacks[0][0], i) if len(stacks) == 1 else (stacks[i][0], 0)
    return z @ layer.weight[row] + layer.bias[row]


def class_loss(logits, y, balanced):
    losses = negative_log_likelihood(logits, y)
    return torch.stack([losses[y == c].mean() for c in y.unique()]).mean() if balanced else losses.mean()


def l_adv(discriminator, z, d):
    """Eq. 2: a log-likelihood, weighted by inverse domain size."""
    weights = 1 / torch.tensor(SIZES, dtype=torch.float64)[d]
    return -(weights * negative_log_likelihood(discriminator(z), d)).sum() / weights.sum()


def parts(model):
    heads = model.regularizer
    modules = (model.network.neck, model.network.head, heads.discriminator, heads.rivals, heads.experts)
    return [list(module.parameters()) for module in modules]


ALPHAS = [(0.0, 0.0, 0.0), (0.5, 0.0, 0.0), (0.0, 0.3, 0.0), (0.0, 0.0, 0.2), (0.5, 0.3, 0.2)]


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(("a1", "a2", "a3"), ALPHAS)
def test_joint_step_follows_equation_10(a1, a2, a3, balanced):
    method, sources = float64_method("er", a1=a1, a2=a2, a3=a3, class_weights=balanced), RandomSources()
    plain = deepcopy(method)
    theta, phi, psi, phi_prime, phi_i = parts(plain)
    heads = plain.regularizer
    for _ in range(2):  # the second step would show a gradient left over from the first
        metrics = method.update(sources)
        x, y, d = sources.drawn[-1]
        z = plain.network.neck(x)

        def over_domains(stacks, own, z=z, y=y, d=d):
            rows = [d == i if own else d != i for i in range(K)]
            return sum(class_loss(head(stacks, i, z[r]), y[r], balanced) for i, r in enumerate(rows)) / K

        if a3:
            descend((phi_i, AUX, over_domains(heads.experts, own=True)))  # Eq. 9, first term
        cls = negative_log_likelihood(plain.network.head(z), y).mean()  # Eq. 1
        adv = l_adv(heads.discriminator, z, d) if a1 else torch.zeros(())
        er = -over_domains(heads.rivals, own=True) if a2 else torch.zeros(())  # Eq. 7
        cel = over_domains(heads.experts, own=False) if a3 else torch.zeros(())  # Eq. 9, second term
        descend((theta, 1, cls + a1 * adv + a2 * er + a3 * cel), (phi, 1, cls), (psi, 1, -adv), (phi_prime, AUX, -er))

        assert_same_parameters(method, plain)
        for name, value in {"loss_cls": cls, "loss_adv": -adv, "loss_er": -er, "loss_cel_cross": cel}.items():
            assert metrics.get(name, torch.zeros(())).item() == pytest.approx(value.item())
    assert len(sources.drawn) == 2


@pytest.mark.parametrize(("a1", "a2", "a3"), ALPHAS)
def test_alg1_follows_the_printed_algorithm(a1, a2, a3):
    method, sources = float64_method("er", a1=a1, a2=a2, a3=a3, schedule="alg1"), RandomSources()
    plain = deepcopy(method)
    theta, phi, psi, _, _ = parts(plain)
    heads, features = plain.regularizer, plain.network.neck
    method.update(sources)

    batches = iter(sources.drawn)
    x, y, d = next(batches)
    assert d.unique().tolist() == [0, 1, 2]
    cls = negative_log_likelihood(plain.network.head(features(x)), y).mean()
    adv = l_adv(heads.discriminator, features(x), d) if a1 else 0
    descend((theta, 1, cls + a1 * adv), (phi, 1, cls), (psi, 1, -adv))
    for i in range(K if a2 or a3 else 0):
        x, y, d = next(batches)
        assert d.unique().tolist() == [i]
        if a3:
            descend(
                (list(heads.experts[i].parameters()), AUX, class_loss(head(heads.experts, i, features(x)), y, True) / K)
            )
        if a2:
            er = -class_loss(head(heads.rivals, i, features(x)), y, True) / K
            descend((theta, a2, er), (list(heads.rivals[i].parameters()), AUX, -er))
        if a3:
            x, y, d = next(batches)
            assert d.unique().tolist() == [j for j in range(K) if j != i]
            descend((theta, a3, class_loss(head(heads.experts, i, features(x)), y, True) / K))
    assert next(batches, None) is None
    assert_same_parameters(method, plain)


def test_each_parameter_is_in_one_optimizer_of_the_joint_step():
    method = float64_method("er")
    held = [
        id(p) for optimizer in method.optimizers.values() for group in optimizer.param_groups for p in group["params"]
    ]
    assert sorted(held) == sorted(map(id, method.parameters()))


def test_alg1_decays_the_features_once():
    method = float64_method("er", schedule="alg1", weight_decay=0.1)
    decays = {name: optimizer.param_groups[0]["weight_decay"] for name, optimizer in method.optimizers.items()}
    assert decays == {"main": 0.1, "experts": 0.1, "entropy": 0, "cross": 0}


def test_a_weight_of_zero_drops_its_heads():
    assert not list(float64_method("er", a1=0.0, a2=0.0, a3=0.0).regularizer.parameters())
    names = {name.split(".")[0] for name, _ in float64_method("er", a2=0.0).regularizer.named_parameters()}
    assert names == {"discriminator", "experts"}


def test_warm_up_and_decay_keep_their_shape_in_a_shortened_run():
    method = float64_method("er", lr=1e-3, warmup=0.1, decay_at=[0.6])
    schedule = [(method.anneal(step / 20), method.loss_scale) for step in range(20)]
    assert schedule == [(1e-3, 0.01)] * 2 + [(1e-3, 1)] * 10 + [(1e-4, 1)] * 8
    assert method.optimizers["experts"].param_groups[0]["lr"] == pytest.approx(1e-5)


def test_warm_up_scales_every_update():
    steps = []
    for progress in (0.0, 0.5):
        method = float64_method("er", warmup=0.1, lr=1e-6)
        before = nn.utils.parameters_to_vector(method.parameters())
        method.anneal(progress)
        method.update(RandomSources())
        steps.append(nn.utils.parameters_to_vector(method.parameters()) - before)
    torch.testing.assert_close(100 * steps[0], steps[1], rtol=1e-3, atol=1e-13)


def test_stacked_heads_equal_separate_ones():
    style, z = Head((7, 5), xavier_gain=0.1), torch.randn(3, 4, 6)
    torch.manual_seed(0)
    separate = [style.build(6, 2) for _ in range(3)]
    torch.manual_seed(0)
    torch.testing.assert_close(style.build_many(3, 6, 2)(z), torch.stack([h(z[i]) for i, h in enumerate(separate)]))


def widths(module):
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | StackedLinear)]
    return [layer.bias.shape[-1] for layer in layers]


@pytest.mark.parametrize(
    ("dataset", "backbone", "shape", "features", "task", "discriminator", "per_domain"),
    [
        ("rotated_mnist", "cnn", (1, 28, 28), 256, [7], [128, 64, 3], [7]),
        ("vlcs_decaf", "mlp", (4096,), 128, [7], [128, 64, 3], [7]),
        ("pacs", "alexnet", (3, 224, 224), 9216, [4096, 4096, 7], [4096, 4096, 3], [4096, 4096, 7]),
        ("pacs", "resnet18", (3, 224, 224), 512, [7], [1024, 256, 3], [1024, 256, 7]),
        ("pacs", "resnet50", (3, 224, 224), 2048, [7], [1024, 256, 3], [1024, 256, 7]),
    ],
)
def test_architectures_are_the_papers(dataset, backbone, shape, features, task, discriminator, per_domain):
    import torchvision  # noqa: F401  (its first import must not be on the meta device)

    with torch.device("meta"):
        method = build_method(
            options_for("er", dataset, shape[-1], backbone=backbone), Problem(tuple("abcdefg"), shape, SIZES)
        )
    heads = method.regularizer
    assert method.network.feature_dim == features
    assert [widths(part) for part in (method.network.head, heads.discriminator)] == [task, discriminator]
    assert widths(heads.experts) == widths(heads.rivals) == per_domain


def test_the_domain_losses_need_two_sources(train, clean):
    with pytest.raises(UserError, match="two sources"):
        train(clean, "er", sources=["pen"])
    assert train(clean, "deepall", sources=["pen"]).result["sources"] == ["pen"]


@pytest.mark.parametrize("schedule", ["joint", "alg1"])
@pytest.mark.parametrize("backbone", ["mlp", "cnn", "resnet18", "resnet50", "alexnet"])
def test_every_backbone_takes_steps(train, clean, monkeypatch, backbone, schedule):
    thin = Head((16, 16), dropout_before=(0, 1))  # eight full fc6-fc7 heads and their momentum need 4 GB
    monkeypatch.setitem(ARCHITECTURES, "alexnet", Architecture((), thin, thin, thin))
    size = 64 if backbone == "alexnet" else 32
    run = train(clean, backbone=backbone, schedule=schedule, weights="none", steps=2, batch_size=3, image_size=size)
    assert run.result["selected_step"] == 2
    assert "loss_cel_cross" in (run.folder / "metrics.csv").read_text()


@pytest.mark.parametrize("schedule", ["joint", "alg1"])
def test_it_learns(train, schedule):
    result = train("demo", target="ink", schedule=schedule, steps=100, batch_size=16).result
    assert result["val_acc"] > 80


def test_algorithm_1_trains_a_resnet_under_the_strong_recipe(train, clean, tmp_path):
    import torchvision

    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet.pth")
    flags = {"backbone": "resnet18", "weights": str(tmp_path / "resnet.pth"), "image_size": 32, "head_steps": 2}
    assert train(clean, recipe="strong", schedule="alg1", steps=1, batch_size=2, **flags).result["selected_step"] == 1
