"""No edit to the code finds a result, a feature or a pixel from before it."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, copy_checkout, read_csv, run_script
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from domaingen.fingerprint import source_hash, without_comments
from domaingen.networks.saving import read_checkpoint
from predict import Predictor
from report import report

# It imports none of the hashed code, which would take seconds.
KEYS = """
import json, sys, types
from domaingen import fingerprint
for name in ("train_er", "models", "domaingen.data.images"):
    sys.modules[name] = types.SimpleNamespace(__file__=name.replace(".", "/") + ".py")
def keys():
    return {
        "run": fingerprint.code_of(["train_er"]),
        "features": fingerprint.cache_key("models"),
        "pixels": fingerprint.cache_key("domaingen.data.images"),
    }
"""


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", KEYS + code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_each_edit_changes_the_keys_that_depend_on_it_and_no_other(tmp_path):
    copy_checkout(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/losses.py").write_text("from . import scales\n")
    (tmp_path / "mine/scales.py").write_text("SCALE = 1\n")
    edits = [
        ("train_er.py", "# Eq. 10", "# the sum", set()),
        ("train_er.py", "Eq. 1 alone", "Only Eq. 1", set()),
        ("train_baselines.py", "strength = 0.2", "strength = 0.3", set()),
        ("domaingen/reports/plotting.py", "dpi=120", "dpi=90", set()),
        ("train_er.py", "MAX_SOURCES = 50", "from mine.losses import scales\nMAX_SOURCES = 50", {"run"}),
        ("mine/scales.py", "1", "2", {"run"}),
        ("domaingen/method.py", "= 0.01", "= 0.02", {"run"}),
        ("domaingen/engine.py", "LOG_EVERY = 100", "LOG_EVERY = 50", {"run"}),
        ("domaingen/data/augment.py", "rng.random(count) < 0.5", "rng.random(count) < 0.4", {"run"}),
        ("domaingen/options.py", "2**32", "2**31", {"run"}),
        ("models.py", "x.abs()", "x.square()", {"run", "features"}),
        ("domaingen/networks/network.py", '"bilinear"', '"bicubic"', {"run", "features"}),
        ("domaingen/data/viewing.py", '"white"', '"black"', {"run", "features", "pixels"}),
    ]
    before = python("print(json.dumps(keys()))", tmp_path)
    for file, old, new, expected in edits:
        edit(tmp_path / file, old, new)
        after = python("print(json.dumps(keys()))", tmp_path)
        assert {name for name in before if before[name] != after[name]} == expected, file
        before = after


def test_a_file_that_changed_after_its_import_matches_neither_version(tmp_path):
    copy_checkout(tmp_path)
    code = """
hashes = [keys()["run"]["train_er.py"]]
open("train_er.py", "a").write("EDITED = True")
for _ in range(2):
    fingerprint.read_code_again()
    hashes.append(keys()["run"]["train_er.py"])
print(json.dumps(hashes))
"""
    hashes = python(code, tmp_path)
    assert len({*hashes, python("print(json.dumps(keys()))", tmp_path)["run"]["train_er.py"]}) == 4


def test_the_hash_is_of_the_text_and_so_the_same_on_every_python():
    source = '"""About."""\n\ndef f(x):  # why\n    """What.\n    # more"""\n    return f"{x!r:>{3}} # kept"\n'
    assert without_comments(source) == 'def f(x):\n    return f"{x!r:>{3}} # kept"'
    assert source_hash(source.replace("\n", "\r\n").encode()) == source_hash(source.encode())


@given(st.text(st.characters(categories=["L", "N", "P", "Zs"])))
def test_a_comment_never_counts_and_a_string_always_does(text):
    assert without_comments(f"x = 1  # {text}\n#{text}") == "x = 1"
    assert without_comments(f"x = {'#' + text!r}") == f"x = {'#' + text!r}"


def test_after_an_edit_trials_and_run_train_again_and_the_file_is_named(clean, tmp_path):
    copy_checkout(tmp_path)
    flags = ["--dataset", clean, "--target", "post", "--recipe", "paper", "--steps", 2, "--search", "--trials", 1]

    def run(*extra):
        done = run_script(tmp_path / "train_er.py", *flags, "--jobs", 1, *extra, cwd=tmp_path)
        return done.stdout.splitlines()[-1], done.stderr, len(list(tmp_path.glob("runs/trials/*/result.json")))

    first, _, _ = run()
    edit(tmp_path / "domaingen/method.py", "loss * self.loss_scale", "-loss * self.loss_scale")
    assert run("--reuse")[::2] == (first, 1)
    folder, notes, trials = run()
    assert (folder, trials) == (f"{first}-r2", 2)
    assert "domaingen/method.py has changed" in notes and "--reuse" in notes


def test_rerun_trains_the_trials_again_too(train, clean, tmp_path):
    for rerun in (False, False, True):
        train(clean, search=True, trials=2, rerun=rerun)
    assert len(list(tmp_path.glob("runs/trials/*/result.json"))) == 4


@pytest.mark.parametrize(
    ("stored", "method", "confidence"), [("format1", "deepall", 0.49197), ("format2", "er", 0.54532)]
)
def test_a_run_of_an_earlier_release_reports_predicts_and_is_reused_on_request(
    train, tmp_path, stored, method, confidence
):
    (old,) = shutil.copytree(ROOT / "tests/stored" / stored, tmp_path / "runs").glob(f"demo-{method}-*")
    result = (old / "result.json").read_bytes()
    (prediction,) = Predictor(old, "cpu")(Image.linear_gradient("L"))
    assert (prediction.label, prediction.confidence) == ("4", pytest.approx(confidence, abs=1e-4))
    assert f"{json.loads(result)['test_acc']:.2f}" in report([tmp_path / "runs"], tmp_path / "report", figures=False)

    flags = {"target": "ink", "steps": 40, "batch_size": 32}
    assert train("demo", method, reuse=True, **flags).folder == old
    assert train("demo", method, **flags).folder.name == f"{old.name}-r2"
    assert (old / "result.json").read_bytes() == result
    assert "(n=2)" not in report([tmp_path / "runs"], tmp_path / "report", figures=False)


def test_a_half_finished_run_of_format_2_resumes_on_request(train, tmp_path, capsys):
    shutil.copytree(ROOT / "tests/stored/format2", tmp_path / "runs")
    flags = {"target": "ink", "steps": 12, "batch_size": 32, "optimizer": "sgd", "lr": 0.05}
    resumed = train("demo", "deepall", reuse=True, **flags)
    assert "resuming from step 5 of 12" in capsys.readouterr().err
    whole = train("demo", "deepall", **flags)
    assert whole.folder != resumed.folder  # a run that two versions of the code have trained counts for neither
    weights = [read_checkpoint(run.folder / "last.pt")["weights"] for run in (resumed, whole)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    losses = [float(read_csv(run.folder / "metrics.csv")[0]["loss_cls"]) for run in (resumed, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
