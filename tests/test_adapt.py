"""When the model meets a new site: it knows, it shows its mistakes, and it adapts."""

import argparse
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import DOMAINS, ROOT, pictures, read_csv, run_script, write_made
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist

import adapt
from adapt import LinearHead, with_labels, without_labels
from domaingen.errors import UserError
from domaingen.metrics import balanced_accuracy
from domaingen.networks.familiarity import SourceSummary
from domaingen.options import COLUMNS, Options
from predict import Predictor
from report import report

COLOURS = ("red", "green", "blue")
FITTED = {"frozen": True, "fit_head": True, "recipe": "strong"}


def tinted(label, rng):
    return rng.normal(90, 10, (8, 8, 3)) + rng.normal(0, 6, 3) + 40 * np.eye(3)[label]


@pytest.fixture
def site(train, tmp_path, image_text):
    """A model, and the class folders of a site whose red cast makes it say red too often."""
    root = write_made(tmp_path / "task", COLOURS, tinted, 30)
    for path in pictures(root / "post"):
        Image.fromarray(np.array(Image.open(path)) + np.array([45, 0, 0], np.uint8)).save(path)
    return train(root, "deepall", **FITTED), root / "post"


def adapted(run, images, out, **flags):
    usual = {name: getattr(Options, name) for name in COLUMNS} | {"unlabelled": False, "device": "cpu"}
    adapt.main(argparse.Namespace(checkpoint=getattr(run, "folder", run), images=images, out=out, **usual | flags))
    return Predictor(out, "cpu")


def accuracy(predictor, folder):
    return 100 * np.mean([f"/{it.label}/" in it.path for it in predictor(folder)])


def copied(paths, folder, with_classes=False):
    for path in paths:
        target = folder / path.parent.name / path.name if with_classes else folder / f"{path.parent.name}{path.name}"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return folder


def test_the_distance_is_mahalanobiss_to_the_nearest_class():
    rng = np.random.default_rng(0)
    labels = np.arange(6000) % 2
    spread = np.array([9.0, 4, 1, 1])
    z = torch.from_numpy(rng.normal(size=(6000, 4)) * spread + 20 * np.eye(4)[2 + labels]).float()
    summary = SourceSummary.fit([z[:4000]], labels[:4000], 0 * labels[:4000], [z[4000:]])
    expected = cdist(z[:50], 20 * np.eye(4)[2:], "mahalanobis", VI=np.diag(1 / spread**2)).min(1)
    np.testing.assert_allclose(summary([z[:50]])[:, 0] * summary.views[0].typical, expected, rtol=0.1, atol=0.1)
    assert summary.are_unfamiliar(summary([z[4000:]])).float().mean() == pytest.approx(0.03, abs=0.002)


@pytest.mark.parametrize("flags", [{"recipe": "paper"}, {"recipe": "strong", "image_size": 16}])
def test_a_small_cnn_marks_noise_and_is_unsure_of_it(train, flags):
    run = train("demo", "deepall", target="static", steps=120, batch_size=16, **flags)
    predictions = Predictor(run.folder, "cpu")(
        np.random.default_rng(0).integers(256, size=(100, 16, 16, 3), dtype=np.uint8)
    )
    assert np.mean([it.unfamiliar for it in predictions]) >= 0.95
    assert max(it.confidence for it in predictions) < 0.9
    assert (
        np.mean([int(row["unfamiliar"]) for row in read_csv(run.folder / "predictions.csv") if row["part"] == "val"])
        <= 0.05
    )


def test_a_stored_model_has_no_such_column_and_cannot_adapt(clean, tmp_path):
    (old,) = (ROOT / "tests/stored/format1").iterdir()
    assert run_script("predict.py", old, pictures(clean)[0]).stdout.startswith("path,label,confidence\n")
    assert Predictor(old)(pictures(clean)[0])[0].unfamiliar is None
    with pytest.raises(UserError, match="holds no summary"):
        adapted(old, clean / "post", tmp_path / "site.pt")


def test_many_unfamiliar_images_bring_a_command_that_works(train, tmp_path):
    root = write_made(tmp_path / "task", COLOURS, tinted, 15)
    run = train(root, "deepall", backbone="plain_cnn", image_size=8, steps=40)
    assert "adapt" not in run_script("predict.py", run.folder, root / "pen").stderr
    for path in pictures(root / "post"):
        Image.open(path).point(lambda level: level + 90).save(path)
    _, script, *arguments = shlex.split(
        run_script("predict.py", run.folder, root / "post", cwd=tmp_path).stderr.splitlines()[-1]
    )
    assert run_script(script, *arguments, cwd=tmp_path).stdout.splitlines()[-1] == "site.pt"
    assert np.mean([it.unfamiliar for it in Predictor(tmp_path / "site.pt")(root / "post")]) <= 0.05


def test_a_wrong_label_heads_the_gallery_of_the_sources_and_every_target_has_figures(train, tmp_path, image_text):
    root = write_made(tmp_path / "task", COLOURS, tinted)
    (root / "pen/red/003.png").rename(root / "pen/blue/wrong.png")
    runs = [train(root, "deepall", target=target, **FITTED) for target in ("post", "pen")]
    errors = np.load(runs[0].folder / "errors.npz")
    assert (errors["path"][0], errors["class"][0], errors["answer"][0]) == (f"{root}/pen/blue/wrong.png", "blue", "red")
    assert len(read_csv(runs[0].folder / "predictions.csv")) == 36 * len(DOMAINS)
    report([tmp_path / "runs"], tmp_path / "report")
    drawn = {path.stem for path in tmp_path.glob("report/*/*.png")}
    assert drawn >= {f"{name}-{target}" for name in ("errors", "confusion", "tsne_er") for target in ("post", "pen")}


def test_unlabelled_images_correct_the_shift_and_enter_no_table(site, tmp_path):
    run, images = site
    stored = (run.folder / "best.pt").read_bytes()
    assert run.result["test_acc"] < 70
    assert accuracy(adapted(run, copied(pictures(images), tmp_path / "flat"), tmp_path / "runs/site.pt"), images) > 95
    assert (run.folder / "best.pt").read_bytes() == stored
    assert report([tmp_path / "runs"], tmp_path / "report", figures=False).endswith("with the tables beside it")
    assert len(read_csv(tmp_path / "report/runs.csv")) == 1


@pytest.mark.parametrize("classes", [COLOURS, COLOURS[1:2]])
def test_a_few_labels_refit_the_head_also_of_only_some_classes(site, tmp_path, capsys, classes):
    run, images = site
    few = copied(
        [path for name in classes for path in pictures(images / name)[:5]], tmp_path / "few", with_classes=True
    )
    least = 90 if classes == COLOURS else run.result["test_acc"] + 10
    assert accuracy(adapted(run, few, tmp_path / "site.pt"), images) > least
    assert "is 100.0% after, by cross-validation" in capsys.readouterr().out
    (few / "labels.csv").write_text(
        "path,label\n" + "".join(f"{it},{it.parent.name.upper()}\n" for it in pictures(few))
    )
    assert accuracy(adapted(run, few / "labels.csv", tmp_path / "site.pt"), images) > least


def test_what_cannot_adapt_is_refused_and_nothing_is_overwritten(site, tmp_path):
    run, images = site
    with pytest.raises(UserError, match="needs at least 30"):
        adapted(run, copied(pictures(images)[::9], tmp_path / "ten"), tmp_path / "site.pt")
    with pytest.raises(UserError, match="exists"):
        adapted(run, images, run.folder / "best.pt")
    (images / "red").rename(images / "monday")
    with pytest.raises(UserError, match=r"lacks the class\(es\) monday.*--unlabelled"):
        adapted(run, images, tmp_path / "site.pt")
    assert not (tmp_path / "site.pt").exists()
    assert adapted(run, images, tmp_path / "site.pt", unlabelled=True).classes == ("blue", "green", "red")


def equal_spread(width):
    return torch.eye(width)[:1], torch.zeros(1)


def shifted_gaussians(seed, classes, shares):
    """The sources' head, a site's images with this mix of classes, and a test of a head on that site."""
    rng = np.random.default_rng(seed)
    means = torch.from_numpy(3 * np.eye(12)[:classes]).float()
    shift = rng.normal(size=12) * 0.4

    def draw(labels):
        return (means[labels] + torch.from_numpy(rng.normal(size=(len(labels), 12)) + shift)).float()

    labels = np.arange(3000) % classes
    test = draw(labels)
    drawn = rng.choice(classes, 300, p=shares)
    head = LinearHead(means, torch.zeros(classes), means, 1.0, *equal_spread(12))
    return head, draw(drawn), drawn, lambda it: balanced_accuracy(it.logits(test).argmax(1).numpy(), labels)


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([0.5, 0.7, 1.0]))
def test_a_site_with_another_mix_of_classes_does_no_harm(seed, classes, largest):
    head, z, _, score = shifted_gaussians(seed, classes, [largest] + [(1 - largest) / (classes - 1)] * (classes - 1))
    assert score(without_labels(head, z) or head) >= score(head) - 2.5  # the shift is estimated on 300 images


def test_the_cross_validated_score_of_random_labels_is_chance():
    head, z, _, _ = shifted_gaussians(0, 2, [0.5, 0.5])
    z = torch.cat([z[:40], 3 * torch.randn(40, 200, generator=torch.Generator().manual_seed(0))], dim=1)
    wide = torch.nn.functional.pad(head.weight, (0, 200))
    head = LinearHead(0 * wide, head.bias, wide, 1.0, *equal_spread(212))
    labels = np.arange(40) % 2
    assert (with_labels(head, z, labels).logits(z).argmax(1).numpy() == labels).all()
    assert (adapt.cross_validated_logits(head, z, labels).argmax(1).numpy() == labels).mean() < 0.7
