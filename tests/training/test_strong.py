import json

import numpy as np
import pytest
import timm
import torch
from helpers import ON_ANY_BACKBONE, build_method, options_for, pictures, read_csv, resolved, same_weights
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from checkpoints import load_network
from domaingen.data import augment as style
from domaingen.engine import WeightAverage
from domaingen.errors import UserError
from domaingen.features import FeatureCache
from domaingen.networks.backbones import DINOV2_SMALL
from domaingen.networks.network import Problem
from domaingen.networks.saving import read_checkpoint
from domaingen.reports.comparison import compare
from domaingen.reports.records import read_records
from domaingen.sweeps.suites import VARIANTS
from models import modern_cnn
from predict import Predictor

VIT, CONVNET = "test_vit.r160_in1k", "test_efficientnet.r160_in1k"  # timm's smallest


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The flags for a small timm model, with a file of weights as timm publishes them."""
    folder = tmp_path_factory.mktemp("weights")

    def flags(name=VIT, seed=0):
        torch.manual_seed(seed)
        save_file(timm.create_model(name).state_dict(), path := folder / f"{name}-{seed}.safetensors")
        return {"recipe": "strong", "backbone": name, "weights": str(path), "image_size": 32}

    return flags


def default(method, dataset, side, **flags):
    options = resolved(method, dataset, side, **flags)
    return options.recipe, options.backbone


def test_own_folders_get_auto_and_benchmarks_the_papers():
    assert default("er", "photos", 500)[0] == default("coral", "glyphs", 28, frozen=True)[0] == "auto"
    assert default("deepall", "pacs", 227, recipe="strong") == default("er", "pacs", 227, frozen=True)
    assert default("er", "photos", 500, recipe="strong") == ("strong", DINOV2_SMALL)
    assert default("dann", "demo", 16, recipe="strong") == ("strong", "modern_cnn")
    assert {default(method, "photos", 500) for method in ("mlp", "dann", *VARIANTS)} == {("paper", "mlp")}
    assert default("er", "pacs", 227) == default("er", "photos", 500, recipe="paper") == ("paper", "resnet18")
    assert default("er", "rotated_mnist", 28) == ("paper", "wide_cnn")
    assert default("er", "rotated:glyphs", 28) == ("paper", "cnn")


@pytest.mark.parametrize("weights", ["imagenet", "none", "resnet18.pth"])
def test_weights_without_a_backbone_are_resnet18s(weights):
    assert default("er", "photos", 500, recipe="strong", weights=weights) == ("strong", "resnet18")


def test_a_backbone_without_weights_learns_at_the_full_rate():
    options = options_for("er", side=500, recipe="strong", weights="none")
    assert (options.backbone_lr_ratio, options.head_steps, options.freeze_bn) == (1, 0, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"backbone": "convnext_tinny"}, "Did you mean convnext_tiny"),
        ({"backbone": "hf-hub:someone/model"}, "neither a timm model"),
        ({"backbone": VIT, "weights": "imagenet"}, "--weights pretrained"),
        ({"backbone": VIT, "weights": "none", "image_size": 8}, "cannot take --image-size 8"),
        ({"backbone": VIT, "weights": __file__}, "not a timm state dict"),
        ({"backbone": "cnn", "frozen": True}, "need a pretrained one"),
        ({"frozen": True, "random_conv": 0.5}, "cannot have --random-conv"),
    ],
)
def test_what_cannot_work_is_refused(train, clean, flags, message):
    with pytest.raises(UserError, match=message):
        train(clean, **flags)


def test_a_failed_download_says_where_the_weights_are(train, clean, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(UserError, match=f"https://huggingface.co/timm/{VIT} and pass --backbone {VIT} --weights FILE"):
        train(clean, backbone=VIT)


@pytest.mark.parametrize("method", ON_ANY_BACKBONE)
def test_every_method_takes_the_recipe(train, clean, pretrained, method):
    for flags in ({"recipe": "strong"}, pretrained() | {"head_steps": 3}, pretrained() | {"frozen": True}):
        run = train(clean, method, **flags)
        assert (run.result["config"]["recipe"], run.result["selected_step"]) == ("strong", 6)


def test_the_small_recipe_learns(train, clean):
    assert train(clean, recipe="strong", steps=120, image_size=16).result["test_acc"] > 90


@pytest.mark.parametrize("name", [VIT, CONVNET])
def test_a_timm_model_predicts_as_timm_would(train, clean, pretrained, name):
    flags = pretrained(name) | {"image_size": 160, "backbone_lr_ratio": 0.0, "head_steps": 2}
    path = pictures(clean)[0]
    predictor, seen = Predictor(train(clean, "deepall", **flags).folder, "cpu"), []
    predictor.network.backbone.register_forward_hook(lambda *given: seen.append(given[2]))
    predictor(path)
    theirs = timm.create_model(name, checkpoint_path=flags["weights"]).eval()
    theirs.reset_classifier(0)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs) | {"crop_pct": 1.0})
    expected = theirs(prepare(Image.open(path).convert("RGB"))[None])[0].detach()
    np.testing.assert_allclose(seen[0][0], expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())


def test_the_backbone_waits_for_the_head_and_then_moves_slowly(train, clean, pretrained):
    flags = pretrained(CONVNET) | {"steps": 1, "head_steps": 40, "lr": 0.01, "backbone_lr_ratio": 0.01}
    before, after = load_file(flags["weights"]), load_network(train(clean, **flags).folder / "best.pt").backbone
    moved = max((value - before[name]).abs().max().item() for name, value in after.state_dict().items())
    assert 0 < moved <= 1.01e-4  # one step of Adam


def test_frozen_features_are_computed_once_for_all_methods_and_targets(
    train, folder, pretrained, monkeypatch, tmp_path
):
    computed, compute = [], FeatureCache.compute
    monkeypatch.setattr(FeatureCache, "compute", lambda *given: computed.append(len(given[1])) or compute(*given))
    flags = pretrained() | {"frozen": True, "cache_dir": tmp_path / "cache"}
    cold = train(folder, **flags)
    train(folder, "disent_latent", target="pen", seed=1, **flags)
    assert same_weights(cold, train(folder, out=tmp_path / "warm", **flags))
    assert sum(computed) == 90

    Image.new("L", (32, 32)).save(pictures(folder / "pen")[0])
    train(folder, **flags)
    assert sum(computed) == 91
    train(folder, **flags | pretrained(seed=1))
    assert sum(computed) == 181


def test_a_frozen_model_labels_files_as_it_labelled_their_features(train, clean, pretrained):
    run = train(clean, steps=200, frozen=True, **pretrained())
    right = [f"/{p.label}/" in p.path for p in Predictor(run.folder, "cpu")(clean / "post")]
    assert 100 * np.mean(right) == pytest.approx(run.result["test_acc"], abs=1e-3)
    assert np.mean(right) > 0.6


def test_training_drops_the_stated_share_of_the_backbones_output():
    options = options_for("deepall", dataset="vlcs_decaf", recipe="strong", feature_dropout=0.25)
    torch.manual_seed(0)
    network = build_method(options, Problem(("a", "b"), (4096,), (5, 5))).network
    network.neck = torch.nn.Identity()
    assert network.eval().features(torch.ones(8, 4096)).min() == 1
    x = network.train().features(torch.ones(8, 4096))
    assert ((x == 0).float().mean().item(), x.mean().item()) == pytest.approx((0.25, 1), abs=0.02)


def test_each_angle_has_features_of_its_own(train, clean, pretrained):
    sample = np.load(train(f"rotated:{clean / 'pen'}", target="0", frozen=True, **pretrained()).folder / "sample.npz")
    assert len({sample["features"][sample["domains"] == d].tobytes() for d in range(6)}) == 6


def test_the_model_is_the_mean_of_the_last_steps_with_statistics_of_its_own(train, clean, monkeypatch):
    seen, add = [], WeightAverage.add

    def remember(average, step):
        seen.append({name: p.detach().clone() for name, p in average.method.network.named_parameters()})
        add(average, step)

    monkeypatch.setattr(WeightAverage, "add", remember)
    run = train(clean, recipe="strong", steps=10, average=0.4)
    network = load_network(run.folder / "best.pt")
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(parameter, torch.stack([weights[name] for weights in seen[6:]]).mean(0))
    assert {v.item() for name, v in network.state_dict().items() if "num_batches" in name} == {4}
    assert float(read_csv(run.folder / "metrics.csv")[-1]["val_acc"]) == run.result["val_acc"]


@given(st.integers(0, 99))
def test_shifting_and_scaling_turn_no_line(seed):
    torch.manual_seed(seed)
    grid = torch.arange(33.0) - 16
    diagonal = torch.exp(-((grid - grid[:, None]) ** 2) / 4 - (grid + grid[:, None]) ** 2 / 40)
    image = style.shift_and_scale(diagonal[None, None], 0.1)[0, 0]
    places = torch.cartesian_prod(grid, grid).T
    spread = torch.cov(places, aweights=image.flatten())
    assert spread[0, 0] / spread[1, 1] == pytest.approx(1, abs=0.05)
    assert spread[0, 1] / spread[0, 0] > 0.7


@given(st.integers(0, 99), st.sampled_from([1, 3]), st.sampled_from(["shift_scale", "random_conv"]))
def test_each_part_changes_each_image_in_its_own_way(seed, channels, part):
    torch.manual_seed(seed)
    pixels = torch.randint(256, (1, channels, 12, 12), dtype=torch.uint8).repeat(16, 1, 1, 1)
    changed = style.restyle(pixels, options_for("er", **{part: 0.999}))
    assert changed.shape == pixels.shape
    assert len(changed.flatten(1).unique(dim=0)) > 8


@given(st.integers(0, 99), st.integers(4, 13))
def test_mixing_amplitudes_keeps_the_phases(seed, side):
    torch.manual_seed(seed)
    x = torch.rand(2, 3, side, side, dtype=torch.float64) * 255
    before, after = torch.fft.fft2(x), torch.fft.fft2(style.mix_amplitudes(x))
    torch.testing.assert_close(after.sgn(), before.sgn())
    assert (after.abs() >= before.abs().amin(0) * 0.99).all() and (after.abs() <= before.abs().amax(0)).all()
    assert not torch.allclose(after, before)


def test_only_the_stated_share_of_a_batch_is_changed():
    pixels = torch.randint(256, (20, 3, 8, 8), dtype=torch.uint8)
    changed = style.restyle(pixels, options_for("er", random_conv=0.25))
    assert (changed != pixels).flatten(1).any(1).sum() == 5


def test_the_small_network_starts_blind_to_brightness_contrast_and_inversion():
    network, x = modern_cnn((3, 16, 16))[0].eval(), torch.randn(4, 3, 16, 16)
    torch.testing.assert_close(network(x), network(7 - 3 * x))


@pytest.mark.parametrize("level", [0, 255])
def test_blank_images_stay_finite(level):
    pixels = torch.full((8, 3, 12, 12), level, dtype=torch.uint8)
    assert style.restyle(pixels, options_for("er", recipe="strong")).isfinite().all()


def test_runs_of_the_first_release_pool_with_new_ones(train, clean):
    old, new = train(clean, seed=0), train(clean, seed=1)
    result = old.result
    result["config"] = {k: v for k, v in result["config"].items() if k not in ("frozen", "average", "head_steps")}
    (old.folder / "result.json").write_text(json.dumps(result))
    (comparison,) = compare(read_records([new.folder.parent]))
    assert [len(setting.records) for setting in comparison.tested] == [2]
    assert read_checkpoint(new.folder / "best.pt")["format_version"] == 3
