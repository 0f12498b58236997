"""What CONTRIBUTING.md promises of a new method, and the trainers as Python functions."""

import re
import shutil

import pytest
import torch
from helpers import ROOT, copy_checkout, read_csv, run_script

import train_baselines
import train_disent
import train_er
from domaingen.errors import UserError
from domaingen.method import METHODS
from domaingen.options import OWN_SETTINGS, Setting
from domaingen.reports import figures
from predict import Predictor
from report import report

EXAMPLES = "\n\n".join(re.findall(r"```python\n(class .*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL))
RELEASED_EXAMPLE = """
class AsReleased(WithStrength):
    name, strength = "as_released", 0.01

    def step(self, sources: Sources) -> None:
        x, y, _ = self.draw(sources)
        logits = self.network(x)
        self.descend(self.class_loss(logits, y) + self.options.strength * logits.square().mean())
"""
SHORT = {"recipe": "paper", "batch_size": 8, "precision": "fp32"}


@pytest.fixture
def examples(monkeypatch):
    """They are defined as a notebook would define them, in no file."""
    methods, settings = dict(METHODS), dict(OWN_SETTINGS)
    exec(EXAMPLES + RELEASED_EXAMPLE, vars(train_baselines) | {"__name__": "notebook"})
    yield
    for registry, before in ((METHODS, methods), (OWN_SETTINGS, settings)):
        registry.clear()
        registry.update(before)


def test_one_file_gives_a_flag_a_suite_a_table_and_a_model_that_predicts(clean, tmp_path):
    copy_checkout(tmp_path)
    script = tmp_path / "train_baselines.py"
    script.write_text(script.read_text().replace("class SVM(", f"{EXAMPLES}\n\nclass SVM("))
    sweep = ["rotated_mnist", "--dataset", clean, "--seeds", 0, "--targets", "post", "--steps", 6, "--delay", 3]
    done = run_script(tmp_path / "sweep.py", *sweep, "--methods", "deepall", "shrink", "distil", cwd=tmp_path)
    assert re.search(r"shrink \(cnn, steps=6, delay=3\) minus deepall", done.stdout), done.stderr
    assert list(tmp_path.glob("runs/report/*/tsne_shrink-post.png"))

    (run,) = tmp_path.glob("runs/*-distil-*")
    (scores,) = run_script(tmp_path / "predict.py", run, clean / "post", "--scores", cwd=tmp_path).stdout.splitlines()[
        1:2
    ]
    assert f'"test_acc": {scores.split(",")[2]}' in (run / "result.json").read_text()
    with pytest.raises(UserError, match="has layers of the method 'distil'"):
        Predictor(run)


def test_a_loss_that_starts_late_is_logged_and_plotted_under_its_own_name(
    examples, train, clean, tmp_path, monkeypatch
):
    run = train(clean, "shrink", steps=9, delay=5, **SHORT)
    rows = read_csv(run.folder / "metrics.csv")
    assert [bool(row["loss_shrink"]) for row in rows] == [False, True, True]
    assert float(rows[1]["loss_shrink"]) > float(rows[2]["loss_shrink"]) / 10  # the mean of the one step that had it
    titles = []
    monkeypatch.setattr(
        figures, "save_figure", lambda figure, path: titles.extend(a.get_title() for a in figure.axes) or path
    )
    monkeypatch.setattr(figures, "replace_images", lambda *_: None)
    report([tmp_path / "runs"], tmp_path / "report")
    assert "loss_shrink" in titles


def test_an_own_setting_is_a_keyword_and_is_searched(examples, clean, tmp_path):
    flags = {"method": "shrink", "dataset": clean, "target": "post", "steps": 2, "out": tmp_path, **SHORT}
    assert train_baselines.train(**flags, delay=7).result["overrides"]["delay"] == 7
    searched = train_baselines.train(**flags, search=True, trials=2)
    assert len({row["delay"] for row in read_csv(searched.folder / "search.csv")}) == 2


def test_a_method_in_no_file_is_never_taken_as_done(examples, train, clean):
    first, second = (train(clean, "as_released", steps=2, **SHORT) for _ in range(2))
    assert first.folder != second.folder
    assert train(clean, "as_released", steps=2, reuse=True, **SHORT).folder == second.folder


def test_a_layer_in_a_frozen_backbone_is_refused(examples, train, clean, image_text):
    with pytest.raises(UserError, match="changes the backbone"):
        train(clean, "distil", frozen=True, backbone="siglip2", steps=2, **SHORT)


def test_a_setting_cannot_take_an_options_name(examples):
    with pytest.raises(UserError, match="--alpha is an option already"):
        type("Clash", (train_er.DeepAll,), {"name": "clash", "alpha": Setting(0.1, "")})


def test_the_trainers_are_functions(clean, tmp_path, isolated):
    usual = {"dataset": clean, "target": "post", "out": str(tmp_path), "cache_dir": isolated / "domaingen"}
    runs = [
        train_er.train(**usual, steps=2, a1=0.5, recipe="paper", decay_at=[0.5], augment=False),
        train_disent.train(**usual, steps=2, variant="final", sources=("pen", "print"), epochs=None),
        train_baselines.train(**usual, method="rf"),
    ]
    assert [run.result["method"] for run in runs] == ["er", "disent_final", "rf"]
    assert runs[0].result["config"]["a1"] == 0.5
    assert torch.load(runs[0].folder / "best.pt")["spec"]["classes"] == ("four", "one", "seven")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"alpha1": 0.5}, "no setting 'alpha1'"),
        ({"help": True}, "no setting 'help'"),
        ({"lr": -1}, "at least 0"),
        ({"schedule": "both"}, "invalid choice"),
        ({"target": None}, "required: --target"),
        ({"target": "nowhere"}, "no domain 'nowhere'"),
    ],
)
def test_they_raise_and_never_exit(flags, message):
    with pytest.raises(UserError, match=message):
        train_er.train(**{"dataset": "demo", "target": "ink"} | flags)


def test_a_second_call_sees_the_files_as_they_are_then(folder, tmp_path):
    flags = {"method": "rf", "dataset": folder, "target": "post", "out": tmp_path, "cache_dir": tmp_path}
    before = train_baselines.train(**flags).result["n_test"]
    shutil.rmtree(folder / "post/one")
    assert train_baselines.train(**flags).result["n_test"] == before - 10
