import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from urllib.parse import quote

import numpy as np
import pytest
import torch
from helpers import pictures, read_csv, same_weights
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from domaingen import engine
from domaingen.errors import UserError
from domaingen.logs import Clock
from domaingen.networks.saving import read_checkpoint


@pytest.mark.parametrize("method", ["er", "disent_finetune"])
def test_the_target_cannot_affect_the_weights(train, folder, method):
    before = train(folder, method, epochs=3, augment=True)
    rng, files = np.random.default_rng(0), pictures(folder / "post")
    for name in ("aardvark", "FOUR"):
        (folder / "post" / name).mkdir(exist_ok=True)
    for i, file in enumerate(files):  # other pixels, sizes, labels, classes and counts
        file.unlink()
        noise = Image.fromarray(rng.integers(256, size=(300, 200), dtype=np.uint8))
        for copy in range(3):
            noise.save(folder / "post" / rng.choice(["aardvark", "FOUR", "one"]) / f"{i}-{copy}.png")
    after = train(folder, method, epochs=3, augment=True)
    assert before.folder != after.folder
    assert same_weights(before, after)
    assert (before.folder / "metrics.csv").read_bytes() == (after.folder / "metrics.csv").read_bytes()
    assert before.result["selected_step"] == after.result["selected_step"]


def test_a_seed_repeats_and_another_differs(train, clean, tmp_path):
    first, again, other = (
        train(clean, seed=seed, out=tmp_path / str(i), augment=True) for i, seed in enumerate((0, 0, 1))
    )
    assert first.folder.name == again.folder.name
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_methods_share_their_splits_for_a_seed(train, clean):
    runs = [train(clean, "er"), train(clean, "svm"), train(clean, "mlp", target="print"), train(clean, "er", seed=1)]
    er, svm, mlp, reseeded = (run.task.sources.val[0].rows.tolist() for run in runs)
    assert er == svm == mlp != reseeded


def test_an_early_peak_is_what_gets_tested(train, clean, monkeypatch):
    scores, seen = iter([40.0, 90.0, 60.0, 89.0]), []

    def validate(trainer):
        seen.append({name: value.clone() for name, value in trainer.network.state_dict().items()})
        return {"val_acc": next(scores), "val_loss": 1.0}

    monkeypatch.setattr(engine.Trainer, "validate", validate)
    run = train(clean, epochs=4)
    assert (run.result["selected_step"], run.result["val_acc"]) == (6, 90)
    torch.testing.assert_close(read_checkpoint(run.folder / "best.pt")["weights"], seen[1], rtol=0, atol=0)
    torch.testing.assert_close(read_checkpoint(run.folder / "last.pt")["weights"], seen[3], rtol=0, atol=0)


def test_equal_accuracy_goes_to_the_lower_loss():
    held = {"val_acc": 90, "val_loss": 0.5}
    rivals = [(90, 0.4), (90, 0.5), (89, 0.1), (91, 9)]
    assert [engine.is_better({"val_acc": a, "val_loss": b}, held) for a, b in rivals] == [True, False, False, True]


def test_without_validation_the_last_step_is_kept(train, clean):
    result = train(clean, val_fraction=0.0, steps=7).result
    assert (result["val_acc"], result["n_val"], result["selected_step"]) == (None, 0, 7)


def test_validation_runs_once_an_epoch_and_at_the_end(train, clean):
    assert [row["step"] for row in read_csv(train(clean, steps=7).folder / "metrics.csv")] == ["3", "6", "7"]


def test_a_finished_run_is_reported_and_keeps_no_optimizer_state(train, clean, capsys):
    run = train(clean)
    written = {path: path.stat().st_mtime_ns for path in run.folder.glob("[!.]*")}
    assert train(clean).result == run.result
    assert "already done" in capsys.readouterr().err
    assert written == {path: path.stat().st_mtime_ns for path in run.folder.glob("[!.]*")}
    assert set(torch.load(run.folder / "best.pt", weights_only=True)) == {
        "format_version",
        "spec",
        "precision",
        "weights",
        "summary",
    }
    assert set(read_checkpoint(run.folder / "last.pt")) == {
        "format_version",
        "spec",
        "precision",
        "weights",
        "progress",
    }


def test_the_name_follows_options_and_data_but_not_paths(train, folder, tmp_path):
    name = train(folder).folder.name
    moved = shutil.copytree(folder, tmp_path / "elsewhere" / folder.name)
    assert train(moved, out=tmp_path / "other", cache_dir=tmp_path / "cache").folder.name == name
    assert train(folder, sources=["print", "pen"]).folder.name == name
    assert train(folder, a2=0.123).folder.name != name
    assert str(tmp_path) not in (tmp_path / "runs" / name / "result.json").read_text()


def test_sources_picks_a_subset_and_none_takes_all(train):
    assert train("demo", target="ink", sources=["static", "chalk"]).result["sources"] == ["chalk", "static"]
    result = train("demo", target="none").result
    assert (len(result["sources"]), result["test_acc"], result["n_test"]) == (4, None, 0)
    with pytest.raises(UserError, match="includes the target"):
        train("demo", target="ink", sources=["ink", "chalk"])


def test_a_loss_gone_nan_leaves_no_result(train, clean, tmp_path):
    with pytest.raises(UserError, match=r"NaN.*--lr"):
        train(clean, optimizer="sgd", lr=1e12)
    assert not list(tmp_path.glob("runs/*/result.json"))


def test_bf16_trains_like_fp32(train, clean):
    runs = [train(clean, "mlp", precision=precision, image_size=8) for precision in ("fp32", "bf16")]
    losses = [float(read_csv(run.folder / "metrics.csv")[-1]["loss_cls"]) for run in runs]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("er", {"augment": True}),
        ("er", {"schedule": "alg1"}),
        ("disent_finetune", {}),
        ("groupdro", {}),
        ("mixup", {}),
        ("er", {"recipe": "strong"}),  # the average has begun by the second death
        ("basic_adv", {"backbone": "resnet18", "weights": "none", "image_size": 32}),  # dropout, BatchNorm, momentum
    ],
)
def test_resuming_is_exact(train, clean, tmp_path, monkeypatch, capsys, method, flags):
    whole, add, deaths = train(clean, method, steps=8, out=tmp_path / "whole", **flags), engine.Progress.add, [3, 7]
    deaths *= 2 if method == "disent_finetune" else 1  # in both of its phases

    steps = []

    def dying_add(progress, metrics):
        if deaths and progress.step == deaths[0]:
            raise KeyboardInterrupt(deaths.pop(0))
        add(progress, metrics)
        steps.append(progress.step)

    monkeypatch.setattr(engine.Progress, "add", dying_add)
    monkeypatch.setattr(Clock, "save_is_due", lambda clock: steps[-1] in (2, 5))
    while deaths:
        with pytest.raises(KeyboardInterrupt):
            train(clean, method, steps=8, **flags)
    resumed = train(clean, method, steps=8, **flags)
    assert "resuming from step 2 of 8" in capsys.readouterr().err
    assert same_weights(whole, resumed)
    assert same_weights(whole, resumed, "last.pt")
    assert (whole.folder / "metrics.csv").read_bytes() == (resumed.folder / "metrics.csv").read_bytes()
    assert whole.result == resumed.result
    steps = [event.step for event in EventAccumulator(str(resumed.log_folder)).Reload().Scalars("loss/cls")]
    assert steps == [int(row["step"]) for row in read_csv(whole.folder / "metrics.csv")]


def test_a_run_that_died_while_testing_only_tests_again(train, clean, capsys):
    run = train(clean)
    result = run.result
    (run.folder / "result.json").unlink()
    assert train(clean).result == result
    assert "resuming from step 6 of 6" in capsys.readouterr().err


def test_a_real_tensorboard_serves_the_curves_and_every_methods_settings(train, clean):
    train(clean, "deepall")
    run = train(clean)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--logdir", run.folder.parent, "--host", "127.0.0.1", "--port", str(port), "--load_fast", "false"]
    name = str(run.log_folder.relative_to(run.folder.parent))
    assert "steps=" in name or "epochs=" in name
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with opener.open(f"http://127.0.0.1:{port}/data/plugin/{path}", timeout=10) as reply:
            return json.load(reply)

    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            tags = {}
            for _ in range(300):
                try:
                    if "test_acc" in (tags := get("scalars/tags").get(name, {})):
                        break
                except OSError:
                    pass
                time.sleep(0.2)
            losses = {f"loss/{term}" for term in ("cls", "adv", "er", "cel_own", "cel_cross")}
            assert {*losses, "lr", "discriminator_acc", "val_acc", "val_acc/pen", "val_acc/print", "test_acc"} <= set(
                tags
            )
            served = [value for _, _, value in get(f"scalars/scalars?run={quote(name)}&tag=loss/er")]
            assert served == pytest.approx([float(row["loss_er"]) for row in read_csv(run.folder / "metrics.csv")])
            assert "training_batch" in get("images/tags")[name]
            assert get("text/tags")[name] == ["options/text_summary"]
            for _ in range(100):
                columns = {column["name"] for column in get("hparams/experiment?request={}").get("hparamInfos", ())}
                if "a2" in columns:
                    break
                time.sleep(0.2)
            assert {"lr", "a1", "a2", "a3"} <= columns
        finally:
            server.kill()
