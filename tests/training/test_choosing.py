"""--search and --recipe auto."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import DOMAINS, pictures, read_csv, run_script, same_weights, write_folder, write_made
from PIL import Image

import experiment
from datasets import open_dataset
from domaingen.errors import UserError
from domaingen.reports.comparison import compare
from domaingen.reports.records import read_records
from domaingen.runs import Job, Outcome
from domaingen.sweeps.local import KILLED
from domaingen.trials import Trials, best_of
from predict import Predictor

COLOURS = ("red", "green", "blue")


def tinted(label, rng):
    return rng.normal(90, 10, (12, 12, 3)) + 100 * np.eye(3)[label]


def trials_in(out):
    return [json.loads(path.read_text()) for path in out.glob("trials/*/result.json")]


def test_a_search_leaves_each_source_out_and_never_reads_the_target(train, tmp_path):
    root = write_folder(tmp_path / "digits", (*DOMAINS, "pulp"))
    run = train(root, search=True, trials=3)
    rows, trials = read_csv(run.folder / "search.csv"), trials_in(tmp_path / "runs")
    (winner,) = (row for row in rows if row["chosen"] == "True")
    assert (len(rows), len(trials), winner["scored_on"]) == (3, 9, "held-out sources")
    assert float(winner["score"]) == max(float(row["score"]) for row in rows)
    assert (run.options.lr, run.options.a1) == (float(winner["lr"]), float(winner["a1"]))
    assert all("post" not in trial["domain_hashes"] for trial in trials)
    assert run.result["sources"] == ["pen", "print", "pulp"]

    for path in pictures(root / "post"):
        Image.open(path).rotate(90).save(path)
    again = train(root, search=True, trials=3)
    assert again.folder != run.folder and same_weights(run, again)
    assert len(trials_in(tmp_path / "runs")) == 9


def test_a_searched_method_is_one_row_beside_its_equally_searched_baseline(train, clean, tmp_path):
    for method in ("deepall", "er"):
        runs = [train(clean, method, target=target, search=True, trials=2, lr=0.002) for target in DOMAINS]
        assert {run.options.lr for run in runs} == {0.002}
    train(clean, "deepall", lr=0.002)
    (comparison,) = compare(read_records([tmp_path / "runs"]))
    searched = [row for row in comparison.accuracy().grid() if "search=2" in row[0]]
    assert [row[0].split()[0] for row in searched] == ["deepall", "er"] and "missing" not in searched[1]
    assert [row[0] for row in comparison.paired_differences().grid()[1:]] == [f"{searched[1][0]} minus deepall"]


def test_the_folds_of_sources_have_a_mean(train, tmp_path):
    root = write_folder(tmp_path / "digits", (*DOMAINS, "pulp"))
    for target in DOMAINS:
        train(root, "deepall", target=target, sources=[name for name in DOMAINS if name != target])
    for target in ("print", "pulp"):
        train(root, "mlp", target=target, sources=["pen"])
    train(root, "mlp", target="none")
    (comparison,) = compare(read_records([tmp_path / "runs"]))
    header, *rows = comparison.accuracy().grid()
    assert len(rows) == 2 and all("(n=1)" in row[header.index("mean")] for row in rows)
    assert "(n=1)" in comparison.without_a_target().grid()[1][1]


def exposure(label, rng):
    return rng.uniform(100, 255, (12, 12, 1)).repeat(3, 2) * (0.4 + 0.6 * label)


def length(label, rng):
    return np.ones((12, 12 + 14 * label, 3)) * rng.uniform(100, 255, 3)


@pytest.mark.parametrize(("draw", "keeps"), [(exposure, {"pad": False}), (length, {"pad": True})])
def test_auto_keeps_the_cue_that_the_classes_need(train, tmp_path, draw, keeps):
    root = write_made(tmp_path / "task", "ab", draw, 25)
    run = train(root, "deepall", recipe="auto", frozen=False, weights="none", steps=30, image_size=16)
    assert run.result["test_acc"] >= 95
    assert keeps.items() < run.config.items() and run.options.steps == 30
    assert "auto chose" in run.result["why"][0]
    assert all("post" not in trial["domain_hashes"] for trial in trials_in(tmp_path / "runs"))


def test_methods_share_autos_choice_which_is_one_row(train, tmp_path, image_text, capsys):
    root = write_made(tmp_path / "task", COLOURS, tinted)
    runs = [train(root, "deepall", recipe="auto", frozen=True, target=target) for target in DOMAINS]
    assert "features of 108 images" in capsys.readouterr().err
    count = len(trials_in(tmp_path / "runs"))
    runs += [train(root, "er", recipe="auto", frozen=True, target=target) for target in DOMAINS]
    assert len(trials_in(tmp_path / "runs")) == count
    assert {(run.options.backbone, run.options.anchored) for run in runs} == {("siglip2", True)}
    (comparison,) = compare(read_records([tmp_path / "runs"]))
    assert len(comparison.tested) == 2 and "missing" not in comparison.paired_differences().grid()[1]


def test_auto_is_the_default_and_goes_on_without_a_download(tmp_path, isolated, capsys):
    root = write_made(tmp_path / "task", COLOURS, tinted, domains=DOMAINS[:2])
    flags = {"method": "deepall", "dataset": str(root), "target": "post", "steps": 3, "batch_size": 4, "device": "cpu"}
    run = experiment.run_command(flags | {"out": tmp_path / "runs", "cache_dir": isolated / "domaingen"})
    assert run.options.recipe == "auto" and run.options.weights == "none"
    assert "frozen siglip2: failed: could not download" in capsys.readouterr().err


def test_class_names_start_the_head_and_meaningless_ones_do_no_harm(train, tmp_path, image_text):
    named = write_made(tmp_path / "named", COLOURS, tinted)
    assert train(named, "deepall", frozen=True, anchored=True, lr=0.0).result["test_acc"] == 100
    numbered = write_made(tmp_path / "numbered", ("class_0", "class_1", "class_2"), tinted)
    assert train(numbered, "deepall", frozen=True, anchored=True, steps=100).result["test_acc"] == 100


def test_a_sweep_stores_a_frozen_backbone_once(train, tmp_path, image_text):
    root = write_made(tmp_path / "task", COLOURS, tinted)
    job = train(root, "deepall", frozen=True, anchored=True, out=tmp_path / "elsewhere").job
    flags = [job.given | {"seed": seed, "out": tmp_path / "runs"} for seed in (0, 1)]
    runs = [experiment.run_job(Job(given, shares_backbone=True)) for given in flags]
    (shared,) = (tmp_path / "runs/backbones").glob("*.pt")
    assert not any(name.startswith("backbone") for name in torch.load(runs[0].folder / "best.pt")["weights"])
    labels = [prediction.label for prediction in Predictor(runs[0].folder)(root / "post")]
    assert run_script("checkpoints.py", runs[0].folder, tmp_path / "model.pt").returncode == 0
    alone = train(root, "deepall", frozen=True, anchored=True, seed=0)
    shared.unlink()
    for path in (tmp_path / "model.pt", alone.folder):
        assert [prediction.label for prediction in Predictor(path)(root / "post")] == labels
    with pytest.raises(UserError, match="needs its backbone"):
        Predictor(runs[1].folder)


@pytest.mark.parametrize(("per_class", "flags"), [(1, {}), (5, {"val_fraction": 0.0})])
def test_auto_works_without_a_validation_set(train, tmp_path, image_text, per_class, flags):
    root = write_made(tmp_path / "task", COLOURS, tinted, per_class)
    result = train(root, "deepall", recipe="auto", frozen=True, **flags).result
    assert (result["n_val"], result["test_acc"]) == (0, 100)


def test_auto_looks_closer_when_downscaling_hides_the_classes(train, tmp_path):
    def stripes(label, rng):
        lines = np.indices((64, 64))[label] % 2 - 0.5
        return (rng.uniform(90, 160) + 80 * lines + rng.normal(0, 25, (64, 64)))[..., None].repeat(3, 2)

    root = write_made(tmp_path / "task", "ab", stripes, 30, DOMAINS[:2])
    run = train(root, "deepall", recipe="auto", weights="none", steps=20)
    assert (run.options.image_size, run.result["test_acc"]) == (64, 100)


@pytest.mark.parametrize("method", ["er", "disent_finetune"])
def test_auto_fine_tunes_where_the_flags_leave_nothing_else(train, tmp_path, image_text, method):
    root = write_made(tmp_path / "task", COLOURS, tinted)
    run = train(root, method, recipe="auto", frozen=False, backbone="siglip2", head_steps=30, steps=60, lr=0.01)
    assert (run.options.frozen, run.options.backbone) == (False, "siglip2")
    assert "with flips" in run.result["why"][0] and "on unchanged images" in run.result["why"][0]
    assert run.result["test_acc"] > 90


def test_a_point_that_crashed_on_one_fold_cannot_win(tmp_path):
    flags = {"method": "deepall", "dataset": str(write_folder(tmp_path / "digits")), "target": "none"}
    scores = {0.1: [80, 80, None], 0.2: [90, 90, 50]}

    def run_many(jobs):
        found = [scores[job.flags["lr"]][DOMAINS.index(job.flags["target"])] for job in jobs]
        return [Outcome(result={"test_balanced_acc": it, "val_acc": 99}) if it else KILLED for it in found]

    trials = Trials(flags | {"cache_dir": tmp_path}, open_dataset(flags), run_many)
    one_at_a_time = [trial for lr in scores for trial in trials.on_held_out_sources([{"lr": lr}])]
    assert best_of(one_at_a_time).point == {"lr": 0.2} and "killed" in one_at_a_time[0].error


def test_a_source_that_is_a_copy_of_another_is_held_out_for_no_point(train, tmp_path):
    root = write_folder(tmp_path / "digits", (*DOMAINS, "pulp"))
    shutil.copytree(root / "pen", root / "pen_again")
    train(root, "deepall", search=True, trials=2)
    assert sorted(trial["target"] for trial in trials_in(tmp_path / "runs")) == ["print", "print", "pulp", "pulp"]


def test_no_trial_of_fine_tuning_is_tested_on_the_target(train, clean, tmp_path):
    train(clean, "disent_finetune", search=True, trials=2, image_size=8)
    trials = trials_in(tmp_path / "runs")
    assert {trial["method"] for trial in trials} == {"disent_latent", "disent_finetune"}
    assert all("post" not in trial["domain_hashes"] for trial in trials)
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 1
