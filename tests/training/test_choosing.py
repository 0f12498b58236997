"""--search and --recipe auto."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    DOMAINS,
    ON_ANY_BACKBONE,
    pictures,
    read_csv,
    run_script,
    same_weights,
    write_folder,
    write_made,
    write_table,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import experiment
from datasets import open_dataset
from domaingen.data.camera import retake
from domaingen.data.tasks import load_task
from domaingen.errors import UserError
from domaingen.heads import blind_to, logistic_regression
from domaingen.options import Options
from domaingen.reports.comparison import compare
from domaingen.reports.records import read_records
from domaingen.runs import Job, Outcome
from domaingen.selection import choose
from domaingen.sweeps.local import KILLED
from domaingen.trials import Trials, best_of
from predict import Predictor
from report import report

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
    assert [("(n=1)" in row[header.index("mean")]) for row in rows] == [True, True, False]  # the last is a baseline
    assert "(n=1)" in comparison.without_a_target().grid()[1][1]


def exposure(label, rng):
    return rng.uniform(100, 255, (12, 12, 1)).repeat(3, 2) * (0.4 + 0.6 * label)


def length(label, rng):
    return np.ones((12, 12 + 14 * label, 3)) * rng.uniform(100, 255, 3)


@pytest.mark.parametrize(("draw", "keeps"), [(exposure, {"backbone": "plain_cnn"}), (length, {"pad": True})])
def test_auto_keeps_the_cue_that_the_classes_need(train, tmp_path, draw, keeps):
    root = write_made(tmp_path / "task", "ab", draw, 25)
    run = train(root, "deepall", recipe="auto", frozen=False, weights="none", steps=30, image_size=16)
    assert run.result["test_acc"] >= 95
    assert keeps.items() < run.config.items() and run.options.steps == 30
    assert "auto chose" in run.result["why"][0]
    assert all("post" not in trial["domain_hashes"] for trial in trials_in(tmp_path / "runs"))


def test_methods_share_autos_choice_which_is_one_row(train, tmp_path, image_text, capsys):
    root = write_made(tmp_path / "task", COLOURS, tinted)
    flags = {"recipe": "auto", "frozen": True, "cache_dir": tmp_path / "cache"}
    runs = [train(root, "deepall", target=target, **flags) for target in DOMAINS]
    assert "features of 180 images" in capsys.readouterr().err.splitlines()[0]  # with those of another camera
    count = len(trials_in(tmp_path / "runs"))
    runs += [train(root, "er", target=target, **flags) for target in DOMAINS]
    assert len(trials_in(tmp_path / "runs")) == count
    assert {(run.options.backbone, run.options.fit_head) for run in runs} == {("siglip2+dinov2", True)}
    (comparison,) = compare(read_records([tmp_path / "runs"]))
    assert len(comparison.tested) == 2 and "missing" not in comparison.paired_differences().grid()[1]


def test_auto_is_the_default_and_goes_on_without_a_download(tmp_path, isolated, capsys):
    root = write_made(tmp_path / "task", COLOURS, tinted, domains=DOMAINS[:2])
    flags = {"method": "deepall", "dataset": str(root), "target": "post", "steps": 3, "batch_size": 4, "device": "cpu"}
    run = experiment.run_command(flags | {"out": tmp_path / "runs", "cache_dir": isolated / "domaingen"})
    assert run.options.recipe == "auto" and run.options.weights == "none"
    assert "frozen siglip2+dinov2: failed: could not download" in capsys.readouterr().err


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
    assert run.result["candidate"].startswith("fine-tuned siglip2")
    assert run.result["test_acc"] > 90


def test_a_point_that_crashed_on_one_fold_cannot_win(tmp_path):
    flags = {"method": "deepall", "dataset": str(write_folder(tmp_path / "digits")), "target": "none"}
    scores = {0.1: [80, 80, None], 0.2: [90, 90, 50]}

    def run_many(jobs):
        found = [scores[job.flags["lr"]][DOMAINS.index(job.flags["target"])] for job in jobs]
        return [Outcome(result={"test_balanced_acc": it, "val_acc": 99}) if it else KILLED for it in found]

    trials = Trials(flags | {"cache_dir": tmp_path}, open_dataset(flags), run_many)
    one_at_a_time = [trial for lr in scores for trial in trials.run([{"lr": lr}], trials.held_out_sources())]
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


def choice_given(scores, images, tmp_path, domains=DOMAINS):
    """What auto makes of these scores, by backbone. It returns the choice, and the jobs that it asked for."""
    root = write_made(tmp_path / "task", "ab", lambda _, rng: rng.integers(256, size=(80, 80, 3)), 5, domains)
    flags = {"method": "deepall", "dataset": str(root), "target": "post", "cache_dir": tmp_path}
    asked = []

    def run_many(jobs):
        asked.extend(jobs)
        on_fold = [scores.get((job.flags["backbone"], job.flags["target"])) for job in jobs]
        found = [score or scores.get(job.flags["backbone"], 20) for job, score in zip(jobs, on_fold, strict=True)]
        names = ("val_acc", "val_balanced_acc", "test_balanced_acc")
        return [Outcome(result=dict.fromkeys(names, it) | {"effective_n": images}) for it in found]

    return choose(flags, open_dataset(flags), run_many, on_gpu=False), asked


@pytest.mark.parametrize(("images", "chosen"), [(10, "frozen siglip2+dinov2"), (1000, "modern_cnn")])
def test_a_later_candidate_wins_only_by_more_than_the_noise(tmp_path, images, chosen):
    choice, _ = choice_given({"siglip2+dinov2": 80, "modern_cnn": 90}, images, tmp_path)
    assert choice.candidate == chosen
    assert choice.held_out_acc == (80 if "frozen" in chosen else 90)


def test_an_easy_first_fold_does_not_shield_the_leader(tmp_path):
    choice, _ = choice_given({("siglip2+dinov2", "pen"): 99, "siglip2+dinov2": 60, "modern_cnn": 96}, 200, tmp_path)
    assert choice.candidate == "modern_cnn"


def test_candidates_that_cannot_win_get_one_fold_and_no_larger_images(tmp_path):
    choice, asked = choice_given({"siglip2+dinov2": 90}, 40, tmp_path, DOMAINS[:2])
    small = [job.flags for job in asked if not job.flags.get("frozen")]
    assert len(small) == 3 and {flags["fold"] for flags in small} == {1}
    assert choice.held_out_acc is None


def test_five_folds_validate_every_image_once_and_part_no_group(folder, tmp_path):
    header = ("path", "label", "domain", "group")
    table = write_table(folder, header=header, extra=lambda path: [f"{path.parts[-3:-1]} {int(path.stem) // 2}"])
    dataset = open_dataset({"dataset": str(table)})
    held_out = []
    for fold in range(1, 6):
        sources = load_task(dataset, Options(target="none", sources=("pen",), fold=fold, cache_dir=tmp_path)).sources
        groups = [{dataset.domains["pen"].groups[row] for row in part[0].rows} for part in (sources.train, sources.val)]
        assert not groups[0] & groups[1] and len(sources.train[0]) + len(sources.val[0]) == 30
        held_out += sources.val[0].rows.tolist()
    assert sorted(held_out) == list(range(30))


def test_with_one_source_a_colour_cue_survives_another_white_balance(train, tmp_path):
    def spot(label, rng):
        pixels = rng.normal(120, 3, (16, 16, 3))
        top, left = rng.integers(10, size=2)
        pixels[top : top + 6, left : left + 6] += (18, 0, -18) if label else (-18, 0, 18)
        return pixels

    root = write_made(tmp_path / "task", "ab", spot, 30, DOMAINS[:2])
    for path in pictures(root / "post"):
        Image.fromarray((np.array(Image.open(path)) * (1.08, 1, 0.92)).astype(np.uint8)).save(path)
    run = train(root, "deepall", recipe="auto", weights="none", steps=60, image_size=16)
    assert run.result["test_acc"] >= 95
    assert "another camera" in run.result["why"][0]
    assert run.summary().split(": ")[1].startswith("one source gives no estimate")


@pytest.mark.parametrize("method", ON_ANY_BACKBONE)
def test_every_methods_final_run_is_as_good_as_the_fitted_head(train, tmp_path, image_text, method):
    root = write_made(tmp_path / "task", ("class_0", "class_1", "class_2"), tinted)
    run = train(root, method, frozen=True, fit_head=True, vary_camera=True)
    assert (run.options.lr, run.result["test_acc"]) == (1e-5, 100)


def test_the_fit_is_logistic_regression_and_ignores_what_the_camera_changes():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    z = normalize(torch.from_numpy(rng.normal(size=(300, 6)) + np.eye(6)[labels] + np.eye(6)[3 + labels]).float())
    start = (torch.zeros(3, 6), torch.zeros(3))
    weight, _ = logistic_regression(z, labels, *start, pull=0.01)
    expected = LogisticRegression(tol=1e-8).fit(z, labels, sample_weight=np.full(len(z), 1 / 6))
    np.testing.assert_allclose(weight, expected.coef_, atol=0.01)
    steady, _ = logistic_regression(z, labels, *start, changes=4 * torch.eye(6)[3:], pull=0.01)
    assert steady[:, 3:].norm() < 0.2 * steady[:, :3].norm()


def test_the_class_names_lose_the_cameras_directions_and_keep_the_rest():
    names = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
    blind = blind_to(names, torch.eye(6)[4:])
    torch.testing.assert_close(blind, names * torch.tensor([1, 1, 1, 1, 0, 0]), atol=0.01, rtol=0)


@given(st.integers(0, 99), st.sampled_from([1, 3]), st.integers(4, 70))
def test_another_camera_changes_each_image_in_its_own_way_and_keeps_the_scene(seed, channels, side):
    ramp = torch.linspace(30, 200, side).expand(4, channels, side, side).byte()
    taken = retake(ramp, np.random.default_rng(seed))
    assert taken.shape == ramp.shape and len(taken.flatten(1).unique(dim=0)) == 4
    assert all(np.corrcoef(image[0].flatten(), ramp[0, 0].flatten())[0, 1] > 0.9 for image in taken)


def test_the_summary_and_the_table_say_what_to_expect(train, tmp_path, image_text, capsys):
    root = write_made(tmp_path / "task", COLOURS, tinted, (24, 12, 12))
    run = train(root, "deepall", recipe="auto", frozen=True)
    assert run.summary().split(": ")[1].startswith("held-out sources 100.0%")
    assert capsys.readouterr().err.startswith("This should take about 1 min")
    train(root, "deepall", recipe="auto", frozen=True)
    assert "should take" not in capsys.readouterr().err

    whole = train(root, "deepall", recipe="auto", backbone="cnn", image_size=16, target="none")
    assert "post: frozen siglip2+dinov2" in whole.other_candidates()
    for path in pictures(root / "post"):
        Image.fromarray(
            np.random.default_rng(list(path.name.encode())).integers(256, size=(12, 12, 3), dtype=np.uint8)
        ).save(path)
    assert "the target is no better than guessing" in train(root, "deepall", frozen=True, fit_head=True).summary()
    text = report([tmp_path / "runs"], tmp_path / "report", figures=False)
    assert re.search(r"chose +frozen siglip2\+dinov2", text) and re.search(r"commonest class +50.00", text)
    assert "not what every target above had" in text and "1 run(s) no better than guessing" in text
