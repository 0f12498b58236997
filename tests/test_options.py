import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, options_for, read_csv, run_script, write_folder
from hypothesis import given
from hypothesis import strategies as st

from domaingen.__main__ import COMMANDS as COMMANDS
from domaingen.cli import command_line, parse_flags
from domaingen.errors import UserError
from domaingen.method import METHODS, settings_of
from domaingen.options import ABOUT, flag
from domaingen.runs import folder_name

RESNET = dict(optimizer="sgd", lr=1e-3, aux_lr_ratio=0.1, weight_decay=5e-4, batch_size=64, epochs=100, warmup=0.1)
RESNET |= dict(decay_at=[0.6], augment=True, weights="imagenet", image_size=224, a1=0.1, a2=0.001, a3=0.05)
ALEXNET = dict(backbone="alexnet", weights="imagenet", batch_size=64, epochs=60, warmup=0, decay_at=[], image_size=224)


@pytest.mark.parametrize(
    ("dataset", "side", "flags", "expected"),
    [
        (
            "rotated_mnist",
            28,
            {},
            dict(backbone="wide_cnn", lr=1e-4, aux_lr_ratio=0.1, steps=3000, a1=0.5, a2=0.005, a3=0.01, val_fraction=0),
        ),
        (
            "rotated_cifar10",
            32,
            {},
            dict(
                backbone="alexnet",
                weights="none",
                optimizer="adam",
                lr=1e-3,
                aux_lr_ratio=0.1,
                steps=2000,
                a1=0.5,
                a2=0.001,
                a3=0.1,
                augment=False,
            ),
        ),
        ("vlcs_decaf", 1, {}, dict(backbone="mlp", optimizer="sgd", lr=1e-3, epochs=30, a1=0.1, a2=0.1, a3=0.1)),
        ("vlcs", 500, {}, dict(ALEXNET, lr=1e-4, a1=0.1, a2=0.001, a3=0.05)),
        ("pacs", 227, {"backbone": "alexnet"}, dict(ALEXNET, lr=1e-3, aux_lr_ratio=0.1, a1=0.5, a2=0.01, a3=0.05)),
        ("pacs", 227, {}, dict(RESNET, backbone="resnet18")),
        ("pacs", 227, {"backbone": "resnet50"}, RESNET),
    ],
)
def test_er_presets_are_the_papers(dataset, side, flags, expected):
    settings = settings_of(options_for("er", dataset, side, **flags))
    assert {name: settings[name] for name in expected} == expected
    for baseline in ("deepall", "basic_adv"):  # the same budget
        assert settings_of(options_for(baseline, dataset, side, **flags)).items() < settings.items()


@pytest.mark.parametrize("dataset", ["digits_dg", "a/folder"])
def test_disent_presets_are_the_released_codes(dataset):
    expected = dict(optimizer="adam", lr=1e-3, weight_decay=1e-3, batch_size=256, epochs=200, alpha=0.1, domain_dim=64)
    expected |= dict(augment=False, image_size=32, backbone="mlp")
    assert expected.items() < settings_of(options_for("disent_latent", dataset)).items()


def test_flags_beat_the_preset():
    options = options_for("er", "pacs", 227, steps=5, a1=0.5)
    assert (options.steps, options.epochs, options.a1, options.a2) == (5, None, 0.5, 0.001)


def test_a_flag_that_the_method_does_not_use_is_noted_and_changes_nothing(train, clean, capsys):
    assert train(clean, "deepall", a1=0.5).folder == train(clean, "deepall").folder
    assert "deepall does not use --a1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"image_size": 8}, "at least 16"),
        ({"weights": "imagenet"}, "from scratch"),
        ({"backbone": "resnet18", "image_size": 32, "batch_size": 1}, "BatchNorm"),
    ],
)
def test_impossible_combinations(flags, message):
    with pytest.raises(UserError, match=message):
        options_for("er", **flags)


@pytest.mark.parametrize("extra", ["--batch 4", "--lr nan", "--steps 0", "--a1 -1", "--seed -1", "--variant final"])
def test_unknown_abbreviated_and_out_of_range_flags_are_errors(extra, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_flags("train_er", "", ["--dataset", "demo", "--target", "ink", *extra.split()])
    assert extra.split()[0] in capsys.readouterr().err


@given(st.sampled_from(list(METHODS)), st.text(min_size=1).filter(lambda text: text != "--"), st.booleans())
def test_a_printed_command_gives_back_its_flags(method, name, switch):
    flags = {
        "method": method,
        "dataset": name,
        "target": "-" + name + "x",
        "sources": ["a b", "$c"],
        "skip_unreadable": switch,
    }
    _, script, *words = shlex.split(command_line(flags))
    assert parse_flags(script.removesuffix(".py"), "", words) == flags


def test_a_runs_name_stays_the_same_across_releases():
    config = {"dataset": "pacs", "method": "er", **settings_of(options_for("er", "pacs", 227, precision="fp32"))}
    assert folder_name(config, "0123456789abcdef") == "pacs-er-t-seed0-48265d055b"


@pytest.mark.parametrize("script", COMMANDS)
def test_help_imports_nothing_slow(script):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / f"{script}.py", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "usage:" in shown.stdout
    assert not {"torch", "numpy"} & {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}


def test_bad_input_ends_with_a_message_and_no_traceback(tmp_path):
    failed = run_script("train_disent.py", "--dataset", "demo", "--target", "ink", "--device", "cuda:99", cwd=tmp_path)
    assert failed.returncode == 1
    assert failed.stderr.startswith("error: --device cuda:99 is not available")


def test_the_manual_lists_every_option():
    manual = (ROOT / "docs/options.md").read_text()
    assert [name for name in ABOUT if f"`{flag(name)}" not in manual] == []


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ({"val_fraction": 0.4}, "has its own validation sets"),
        ({"freeze_bn": True}, "cnn has no BatchNorm"),
        ({"schedule": "alg1", "a2": 0.0, "a3": 0.0}, "a2 and a3 are 0"),
        ({"backbone_lr_ratio": 0.5, "backbone": "mlp"}, "no layers below"),
        ({"pad": True, "dataset": "demo", "target": "ink"}, "not read from image files"),
    ],
)
def test_a_flag_that_can_change_nothing_gets_a_note_and_is_not_recorded(train, tmp_path, capsys, flag, reason):
    name, *others = flag
    usual = {"dataset": write_folder(tmp_path / "digits", splits=("train", "val")), "steps": 1}
    run = train(**usual | flag)
    assert reason in capsys.readouterr().err
    assert run.result["config"][name] != flag[name]
    assert train(**usual | {other: flag[other] for other in others}).folder == run.folder


@pytest.mark.parametrize(("flags", "rates"), [({}, [0, 1, 2, 3]), ({"decay_at": [0.75]}, [0, 0, 0, 1])])
def test_fine_tuning_decays_as_its_record_says(train, clean, flags, rates):
    run = train(clean, "disent_finetune", epochs=4, **flags)
    logged = [float(row["lr"]) for row in read_csv(run.folder / "metrics.csv")]
    assert logged == pytest.approx([1e-3 / 10**tenfolds for tenfolds in rates])
    assert len(run.result["config"]["finetune_decay_at"]) == rates[-1]
