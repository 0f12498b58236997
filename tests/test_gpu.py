"""What only a CUDA device can show."""

from functools import partial

import pytest
import torch
from helpers import DOMAINS, ON_ANY_BACKBONE, build_method, options_for, same_weights, splits, write_made
from test_adapt import COLOURS, accuracy, adapted, tinted

from domaingen.data.batches import Restyled, Sampler
from domaingen.fast.gpu import SAME_EVERY_STEP, GraphedUpdate, fastest_update
from domaingen.networks.backbones import DINOV2_SMALL
from domaingen.networks.network import Problem
from predict import Predictor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def usual_settings_afterwards():
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        *((method, {}) for method in ON_ANY_BACKBONE if method in SAME_EVERY_STEP),
        ("er", {"schedule": "alg1"}),
        ("er", {"backbone": "resnet18", "augment": True, "image_size": 32}),
        ("coral", {"recipe": "domainbed", "backbone": "resnet18", "image_size": 32, "optimizer": "sgd"}),
        ("er", {"recipe": "strong"}),
        ("er", {"recipe": "strong", "backbone": DINOV2_SMALL, "image_size": 28, "optimizer": "sgd"}),
        ("disent_latent", {"constraint": "er", "recipe": "strong"}),
    ],
)
def test_a_graph_takes_the_steps_that_python_takes(method, flags):
    options = options_for(method, batch_size=4, precision="fp32", decay_at=(0.5,), **flags)

    def trained(graphed):
        torch.manual_seed(0)
        built = build_method(options, Problem(("a", "b"), (3, 32, 32), (5, 9, 7)))
        built.prepare(CUDA)
        built.train()
        sources, losses = Sampler(splits(), options, CUDA), []
        update = fastest_update(built, sources) if graphed else partial(built.update, Restyled(sources, options))
        assert isinstance(update, GraphedUpdate) == graphed
        for step in range(8):
            built.anneal(step / 8)
            losses.append(update()["loss_cls"].item())
        return losses, built.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        torch.testing.assert_close(trained(graphed=True), trained(graphed=False), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "flags", [{"recipe": "paper"}, {"recipe": "strong"}, {"backbone": "resnet18", "weights": "none"}]
)
def test_deterministic_runs_repeat_exactly(train, clean, tmp_path, flags):
    runs = [train(clean, device="cuda", precision="bf16", deterministic=True, out=tmp_path / n, **flags) for n in "ab"]
    assert same_weights(*runs)


def test_a_model_from_the_gpu_predicts_on_the_cpu(train, clean):
    run = train(clean, device="cuda", precision="bf16", recipe="strong", steps=100)
    predictions = Predictor(run.folder, "cpu")(clean / "post")
    assert sum(f"/{p.label}/" in p.path for p in predictions) >= 27


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("irm", {}),
        ("vrex", {}),
        ("mixstyle", {"backbone": "resnet18", "weights": "none"}),
        ("er", {"precision": "fp16"}),
    ],
)
def test_steps_that_no_graph_can_hold_learn(train, clean, method, flags):
    assert train(clean, method, device="cuda", steps=100, **flags).result["val_acc"] > 80


@pytest.mark.parametrize("sources", [2, 1])
def test_auto_chooses_and_its_model_adapts(train, tmp_path, image_text, sources):
    root = write_made(tmp_path / "task", COLOURS, tinted, 30, DOMAINS[: 1 + sources])
    run = train(root, "deepall", recipe="auto", device="cuda", precision="bf16")
    assert run.result["test_acc"] > 90
    for unlabelled in (False, True):
        predictor = adapted(run, root / "post", tmp_path / "site.pt", device="cuda", unlabelled=unlabelled)
        assert accuracy(predictor, root / "post") > 90


def test_a_step_that_would_not_fit_the_card_still_runs(train, clean, capsys):
    flags = {"backbone": DINOV2_SMALL, "weights": "none", "image_size": 224, "batch_size": 64, "steps": 2}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        run = train(clean, "deepall", device="cuda", precision="bf16", **flags)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "recomputes activations" in capsys.readouterr().err
    assert run.result["n_test"] == 30


def test_a_timm_model_is_measured_for_memory_and_then_trains_in_a_graph(train, clean):
    flags = {"backbone": DINOV2_SMALL, "weights": "none", "image_size": 28}
    assert train(clean, "deepall", device="cuda", precision="bf16", **flags).result["n_test"] == 30
