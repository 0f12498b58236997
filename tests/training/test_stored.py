"""What is stored is never lost, and never passes for something else."""

import shutil

import pytest
import torch
from helpers import ROOT, noise, pictures, read_csv, same_weights, write_made
from PIL import Image

from domaingen.errors import UserError
from domaingen.reports.comparison import compare
from domaingen.reports.records import read_records
from domaingen.storage import write_csv
from predict import Predictor
from report import report


def test_the_published_runs_give_their_tables(tmp_path):
    assert "rotated_mnist: target accuracy" in report([ROOT / "results/runs.csv"], tmp_path)
    assert len(read_csv(tmp_path / "runs.csv")) == len(read_csv(ROOT / "results/runs.csv"))


def test_rerun_is_a_run_of_its_own_and_the_table_takes_the_newest(train, clean, tmp_path):
    first, second = train(clean), train(clean, rerun=True)
    assert first.result and second.folder != first.folder and train(clean).folder == second.folder
    (comparison,) = compare(records := read_records([tmp_path / "runs"]))
    assert len(records) == 2 and [record.name for record in comparison.records] == [second.folder.name]


def test_rows_are_only_ever_added(train, clean, tmp_path):
    runs, kept = tmp_path / "runs", tmp_path / "runs/report/runs.csv"
    first = train(clean)
    report([runs], kept.parent, figures=False)
    header, row = kept.read_text().splitlines()
    kept.write_text(f"\ufeff{header},note\r\n{row},mine\r\n", encoding="utf-8")
    shutil.rmtree(first.folder)
    second = train(clean, seed=1)
    assert "(n=2)" in report([runs], kept.parent, figures=False)
    assert [(row["run"], row["note"]) for row in read_csv(kept)] == [
        (first.folder.name, "mine"),
        (second.folder.name, ""),
    ]
    report([ROOT / "results/runs.csv"], kept.parent, figures=False)
    assert read_csv(kept)[0]["note"] == "mine"


def test_two_tables_that_disagree_name_the_run(train, clean, tmp_path):
    run = train(clean)
    report([tmp_path / "runs"], tmp_path, figures=False)
    write_csv(tmp_path / "other.csv", [row | {"test_acc": 1.5} for row in read_csv(tmp_path / "runs.csv")])
    with pytest.raises(UserError, match=run.folder.name):
        report([tmp_path / "runs.csv", tmp_path / "other.csv"], tmp_path / "both")


def test_the_report_survives_foreign_and_damaged_files(train, clean, tmp_path, capsys):
    (train(clean).folder / "sample.npz").unlink()
    (train(clean, "deepall").folder / "metrics.csv").write_text("")
    (tmp_path / "runs/theirs").mkdir()
    (tmp_path / "runs/theirs/result.json").write_text('{"loss": 1}')
    assert "minus deepall" in report([tmp_path / "runs"], tmp_path / "report")
    notes = capsys.readouterr().err
    assert "theirs/result.json" in notes and "sample.npz" in notes


def test_one_table_over_image_sizes_and_over_defaults_that_follow_them(train, folder, tmp_path):
    for path in pictures(folder):
        Image.open(path).resize((200, 200) if "pen" in path.parts else (24, 24)).save(path.with_suffix(".jpg"))
        path.unlink()
    for size in (4, 32):
        train(folder, "mlp", image_size=size)
    (comparison,) = compare(read_records([tmp_path / "runs"]))
    assert len(comparison.tested) == 2
    shutil.rmtree(folder / "print")
    runs = [
        train(folder, "deepall", target=it, weights="none", steps=1, out=tmp_path / "sides") for it in ("pen", "post")
    ]
    assert [run.options.backbone for run in runs] == ["cnn", "resnet18"]
    (comparison,) = compare(read_records([tmp_path / "sides"]))
    row, guessing = comparison.accuracy().grid()[1:]
    assert "missing" not in row
    assert guessing[0] == "always the commonest class"


def overwrite(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    path.write_bytes(content)


def test_a_damaged_checkpoint_is_refused_and_the_same_command_mends_it(train, clean, tmp_path):
    run = train(clean)
    sound = shutil.copytree(run.folder, tmp_path / "sound")
    overwrite(run.folder / "best.pt")
    with pytest.raises(UserError, match="damaged"):
        Predictor(run.folder)
    assert same_weights(train(clean), sound)
    (run.folder / "best.pt").unlink()
    (run.folder / "last.pt").write_bytes(b"cut")
    assert same_weights(train(clean), sound)


@pytest.mark.parametrize("kind", ["*.u8", "*.json", "*.npz"])
def test_a_damaged_cache_is_rebuilt(train, clean, tmp_path, image_text, kind):
    flags = {"cache_dir": tmp_path / "cache", "frozen": True, "backbone": "siglip2"}
    first = train(clean, **flags)
    damaged = list((tmp_path / "cache").rglob(kind))
    for path in damaged:
        overwrite(path)
    if kind == "*.u8":
        for path in (tmp_path / "cache").rglob("*.npz"):
            path.unlink()
    assert damaged and same_weights(first, train(clean, rerun=True, **flags))


def test_a_small_checkpoint_cannot_ask_for_huge_layers(train, clean, tmp_path):
    content = torch.load(train(clean).folder / "best.pt")
    torch.save(content | {"spec": content["spec"] | {"neck": (30_000, 30_000)}, "weights": {}}, tmp_path / "huge.pt")
    with pytest.raises(UserError, match="layers that it does not hold"):
        Predictor(tmp_path / "huge.pt")


def test_past_a_limit_is_refused(train, tmp_path):
    with pytest.raises(UserError, match="at most 256 classes"):
        train(write_made(tmp_path / "classes", map(str, range(260)), noise, 1, ["pen"]), "rf", target="none")


@pytest.mark.parametrize("flags", [{"recipe": "auto"}, {"search": True}])
def test_a_refusal_comes_before_any_trial(train, tmp_path, flags):
    many = write_made(tmp_path / "many", "ab", noise, 2, [f"site{i}" for i in range(51)])
    with pytest.raises(UserError, match="up to 50 sources"):
        train(many, target="none", **flags)
    with pytest.raises(UserError, match="needs two sources"):
        train(many, "coral", target="site0", sources=["site1"], **flags)
    assert not (tmp_path / "runs").exists()
