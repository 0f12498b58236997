"""--recipe domainbed: its settings, splits, selection and search, its three further sets, and its tables."""

import json
import re
import shutil
from collections import namedtuple
from statistics import mean

import numpy as np
import pytest
from helpers import build_method, pictures, read_csv, resolved, write_folder
from torch import nn

from datasets import BENCHMARKS, open_dataset
from domaingen.data import cache
from domaingen.errors import UserError
from domaingen.method import settings_of
from domaingen.networks.network import Problem
from domaingen.reports.across import across_datasets
from domaingen.reports.comparison import compare
from domaingen.reports.published import DOMAINBED_ERM
from domaingen.reports.records import Record
from domaingen.reports.tables import as_latex
from domaingen.runs import Outcome
from domaingen.selection import choose

SMALL = {"recipe": "domainbed", "backbone": "cnn", "image_size": 16}
FOLDERS = {
    "office_home": ("Art", "Clipart", "Product", "Real World"),
    "terra_incognita": ("location_38", "location_43", "location_46", "location_100"),
    "domain_net": ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
}


@pytest.fixture
def pacs(tmp_path):
    """With an official split, and a small cartoon domain."""
    root = write_folder(tmp_path / "data/pacs", BENCHMARKS["pacs"].domains, ("train", "val"))
    for path in pictures(root / "cartoon"):
        if int(path.stem) > 1:
            path.unlink()
    return root


def test_the_recipe_has_domainbeds_network_and_settings():
    options = resolved("er", "pacs", 227, recipe="domainbed")
    expected = {"backbone": "resnet50", "weights": "imagenet", "freeze_bn": True, "optimizer": "adam", "lr": 5e-5}
    expected |= {"weight_decay": 0, "batch_size": 32, "steps": 5001, "val_every": 300, "val_fraction": 0.2}
    expected |= {"augment": True, "crop_area": 0.7, "jitter": 0.3, "greyscale": 0.1, "image_size": 224}
    expected |= {"a1": 0.1, "a2": 0.001, "a3": 0.05, "average": 0, "label_smoothing": 0, "decay_at": [], "warmup": 0}
    assert expected.items() < settings_of(options).items()
    assert resolved("deepall", "domain_net", 300, recipe="domainbed").val_every == 1000
    strengths = {"coral": 1, "groupdro": 0.01, "mixup": 0.2, "cdann": 1, "irm": 100, "vrex": 10, "mixstyle": 0.1}
    assert {name: resolved(name, "pacs", 227, recipe="domainbed").strength for name in strengths} == strengths

    network = build_method(options, Problem(("a", "b"), (3, 224, 224), (5, 5))).network.train()
    assert [type(layer) for layer in (*network.neck, *network.head)] == [nn.Linear]
    assert not any(layer.training for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
    with pytest.raises(UserError, match="deepall and the methods built on it"):
        resolved("disent_latent", "pacs", 227, recipe="domainbed")


def test_every_domain_is_split_80_20_by_the_seed_and_the_target_is_tested_on_its_80(train, pacs):
    run = train("pacs", "deepall", target="sketch", **SMALL)
    assert [len(split) for split in run.task.sources.val] == [12, 2, 12] and len(run.task.test) == 48
    assert [len(split) for split in run.task.sources.train] == [48, 10, 48]
    art = run.task.sources.val[0]
    assert {"/train/" in art.paths[row] for row in art.rows} == {True, False}

    other_target = train("pacs", "deepall", target="art_painting", **SMALL).task
    assert other_target.test.rows.tolist() == run.task.sources.train[0].rows.tolist()
    other_seed = train("pacs", "deepall", target="sketch", seed=1, **SMALL).task
    assert other_seed.sources.val[0].rows.tolist() != art.rows.tolist()


def test_the_unweighted_mean_of_the_sources_selects_at_fixed_intervals(train, pacs):
    run = train("pacs", "deepall", target="sketch", steps=23, val_every=5, lr=1e-3, **SMALL)
    rows = read_csv(run.folder / "metrics.csv")
    assert [int(row["step"]) for row in rows] == [5, 10, 15, 20, 23]
    means = [mean(float(row[f"val_acc_{name}"]) for name in run.result["sources"]) for row in rows]
    assert [float(row["val_acc"]) for row in rows] == pytest.approx(means, abs=1e-3)
    assert run.result["val_acc"] == pytest.approx(max(means), abs=1e-3)


def test_your_own_images_keep_their_guard(train, folder):
    shutil.copy(folder / "pen/one/000.png", folder / "post/one/copy.png")
    run = train(folder, "deepall", **SMALL)
    assert (run.result["n_test"], run.result["n_left_out"]["test"]) == (30, 1)


def searched(method, seed, tmp_path):
    flags = {"method": method, "dataset": "pacs", "target": "sketch", "data_dir": tmp_path / "data", "seed": seed}
    asked = []

    def run_many(jobs):
        asked.extend(job.flags for job in jobs)
        return [Outcome(result={"val_acc": float(number == 7)}) for number in range(len(jobs))]

    choice = choose(flags | {"recipe": "domainbed", "search": True}, open_dataset(flags), run_many, on_gpu=False)
    assert choice.flags.items() < asked[7].items()
    return asked


@pytest.mark.parametrize(
    ("method", "own"),
    [
        ("deepall", {}),
        ("er", {"a1": (0.01, 1), "a2": (1e-4, 0.01), "a3": (0.005, 0.5)}),
        ("coral", {"strength": (0.1, 10)}),
        ("groupdro", {"strength": (0.001, 0.1)}),
        ("mixup", {"strength": (0.1, 10)}),
        ("cdann", {"strength": (0.01, 100)}),
        ("vrex", {"strength": (0.1, 1e5), "anneal_steps": (1, 1e4)}),
    ],
)
def test_each_seed_searches_twenty_points_of_domainbeds_ranges_without_the_target(pacs, tmp_path, method, own):
    by_seed = [searched(method, seed, tmp_path) for seed in range(8)]
    for seed, trials in enumerate(by_seed):
        assert len(trials) == 20 and trials[0]["lr"] == 5e-5
        assert {(trial["target"], trial["seed"], "sketch" in trial["sources"]) for trial in trials} == {
            ("none", seed, False)
        }
    assert [trial["lr"] for trial in by_seed[0]] != [trial["lr"] for trial in by_seed[1]]
    drawn = [trial for trials in by_seed for trial in trials[1:]]
    assert {trial["feature_dropout"] for trial in drawn} == {0, 0.1, 0.5}
    for name, span in ({"lr": (1e-5, 10**-3.5), "weight_decay": (1e-6, 1e-2), "batch_size": (8, 45)} | own).items():
        values = np.log([trial[name] for trial in drawn])
        assert (values.min(), values.max()) == pytest.approx(np.log(span), abs=0.08 * np.ptp(np.log(span)))


def test_the_searchs_final_run_is_its_best_trial(train, pacs):
    run = train("pacs", "deepall", target="sketch", seed=2, search=True, trials=3, **SMALL)
    best = max(float(row["score"]) for row in read_csv(run.folder / "search.csv"))
    assert run.result["val_acc"] == best


@pytest.mark.parametrize("name", FOLDERS)
def test_the_further_sets_are_read_from_domainbeds_folders(train, tmp_path, name):
    root = write_folder(tmp_path / "data" / name, FOLDERS[name])
    for domain in FOLDERS[name]:
        (root / domain / "seven").rename(root / domain / "train")  # one of DomainNet's classes
    if name == "office_home":  # its archive has these beside the domains
        listed = [str(path.relative_to(root)) for path in pictures(root)]
        (root / "imagelist.txt").write_text("\n".join(listed))
        (root / "ImageInfo.csv").write_text("\n".join(f"{path},{path.split('/')[1]},http://a/b.jpg" for path in listed))
    run = train(name, "deepall", target=FOLDERS[name][3], **SMALL)
    assert sorted([*run.result["sources"], run.result["target"]]) == sorted(DOMAINBED_ERM[name].by_target)
    assert (run.result["classes"], run.result["n_test"]) == (["four", "one", "train"], 24)


def test_a_set_that_domainbed_assembles_points_to_its_script(train):
    with pytest.raises(UserError, match=r"download\.py.*terra_incognita/location_"):
        train("terra_incognita", target="L38")


def test_the_whole_caches_size_is_said_before_any_image_is_decoded(train, pacs, tmp_path, monkeypatch, capsys):
    flags = {"target": "sketch", "cache_dir": tmp_path / "cache", **SMALL, "image_size": 128, "steps": 1}
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"need 9 MB.*5 MB free"):
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(5e6))  # each domain alone would fit
        train("pacs", "deepall", **flags)
    assert not list(tmp_path.glob("cache/*/*"))
    monkeypatch.setattr(cache, "LARGE_BYTES", 5e6)
    for is_cold in (True, False):
        train("pacs", "deepall", **flags)
        assert ("images need 9 MB" in capsys.readouterr().err) == is_cold


def runs_of(dataset, method, score, **overrides):
    """Three seeds on the whole dataset. The first target scores `score` and the others 8 more, plus the seed."""
    domains = BENCHMARKS[dataset].domains
    settings = settings_of(resolved(method, dataset, 227, recipe="domainbed", **overrides))
    for seed in range(3):
        for number, target in enumerate(domains):
            identity = {"dataset": dataset, "method": method, "target": target, "seed": seed}
            result = {"format_version": 3, "test_acc": score + seed + 8 * bool(number), "data_hash": dataset}
            result |= {"n_train": 0.9 * DOMAINBED_ERM[dataset].images, "n_val": 100, "n_test": 500}
            result |= {"sources": [name for name in domains if name != target], "overrides": overrides}
            yield Record(json.dumps(identity), identity | result | {"config": settings | identity})


def test_the_table_across_datasets_has_standard_errors_the_worst_target_and_the_published_erm():
    records = [*runs_of("vlcs", "deepall", 70), *runs_of("pacs", "deepall", 80), *runs_of("pacs", "er", 81, a1=0.2)]
    table = across_datasets(compare([*records, *runs_of("pacs", "coral", 50, steps=20)]))
    assert table.grid()[0] == ["method", "PACS", "VLCS", "mean"]
    latex = as_latex(table, "tab")
    rows = [re.sub(r"\\raggedright |\\quad |\\textbf|[{}]| \\\\", "", line) for line in latex.splitlines()[7:-3]]
    assert rows == [
        r"DeepAll (resnet50, domainbed) & 87.0 $\pm$ 0.6 & 77.0 $\pm$ 0.6 & 82.0 $\pm$ 0.6",
        r"worst target & 81.0 $\pm$ 0.6 & 71.0 $\pm$ 0.6 & 76.0 $\pm$ 0.6",
        r"ER (resnet50, domainbed, a1=0.2) & 88.0 $\pm$ 0.6 & missing & missing",
        r"worst target & 82.0 $\pm$ 0.6 & missing & missing",
        "ERM as published (searched) & 85.5 & 77.5 & 81.5",
        "worst target & 79.3 & 64.3 & 71.8",
        "shortened or off-protocol: &  &  & ",
        r"CORAL (resnet50, domainbed, steps=20) & 57.0 $\pm$ 0.6 & missing & missing",
        r"worst target & 51.0 $\pm$ 0.6 & missing & missing",
    ]
    assert "standard error over 3 seeds" in latex


@pytest.mark.parametrize(
    ("change", "follows"), [({"lr": 1e-4}, True), ({"steps": 20}, False), ({"jitter": 0.1}, False)]
)
def test_the_published_erm_stands_only_beside_its_protocol(change, follows):
    (comparison,) = compare(runs_of("office_home", "deepall", 60, **change))
    for table in (comparison.accuracy(), across_datasets([comparison])):
        assert any(row[0].startswith("ERM as published") for row in table.grid()) == follows
        assert any("off-protocol" in row[0] for row in table.grid()) != follows


def test_each_published_mean_is_that_of_its_targets():
    for name, erm in DOMAINBED_ERM.items():
        assert mean(erm.by_target[target] for target in BENCHMARKS[name].domains) == pytest.approx(erm.mean, abs=0.06)
