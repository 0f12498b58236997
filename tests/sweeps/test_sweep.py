import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, command, read_csv

from domaingen.cli import parse_flags
from domaingen.errors import UserError
from domaingen.reports.published import TABLES
from domaingen.runs import Outcome
from domaingen.sweeps import local
from domaingen.sweeps.suites import SUITES, parse_arguments
from sweep import sweep


@pytest.fixture
def plan(capsys, tmp_path):
    """The flags of each command of a dry run."""

    def dry_run(*argv):
        sweep(
            *parse_arguments(
                "", [*map(str, argv), "--dry-run", "--data-dir", str(tmp_path / "data"), "--device", "cpu"]
            )
        )
        shown = capsys.readouterr()
        dry_run.notes = shown.err
        commands = [shlex.split(line) for line in shown.out.splitlines() if "simulation.py" not in line]
        return [parse_flags(words[1].removesuffix(".py"), "", words[2:]) for words in commands]

    return dry_run


@pytest.mark.parametrize(
    ("suite", "rows", "targets", "seeds"),
    [
        ("digits_dg", 8, 4, 3),
        ("rotated_mnist", 3, 6, 10),
        ("rotated_cifar10", 3, 6, 5),
        ("vlcs_decaf", 3, 4, 20),
        ("vlcs", 3, 4, 20),
        ("pacs_alexnet", 3, 4, 5),
        ("pacs_alphas", 16, 4, 5),
        ("pacs_unweighted", 2, 4, 5),
        ("pacs_resnet18", 3, 4, 5),
        ("pacs_resnet50", 3, 4, 5),
    ],
)
def test_each_suite_has_the_papers_number_of_runs(plan, tmp_path, suite, rows, targets, seeds):
    jobs = plan(suite)
    assert (len(jobs), len({job["seed"] for job in jobs})) == (rows * targets * seeds, seeds)
    assert not (tmp_path / "data").exists()


def test_every_published_table_has_a_suite():
    covered = {(suite.dataset, row["method"]) for suite in SUITES.values() for row in suite.rows}
    assert {(table.dataset, method) for table in TABLES for method in table.rows} <= covered


def test_without_arguments_it_runs_what_it_can_and_names_the_rest(plan, clean, tmp_path):
    shutil.copytree(clean, tmp_path / "data/pacs/images")
    assert {(job["dataset"], job.get("frozen")) for job in plan()} == {("demo", None), ("pacs", True), ("pacs", None)}
    assert "Left out (no data): bash run_all.sh digits_dg" in plan.notes
    assert "Left out (no GPU): bash run_all.sh pacs_resnet18" in plan.notes


def test_the_domainbed_suite_takes_the_sets_that_are_present(plan, clean, tmp_path):
    assert {job["dataset"] for job in plan("domainbed")} == {"pacs"}
    for name in ("VLCS", "terra_incognita"):
        shutil.copytree(clean, tmp_path / "data" / name)
    jobs = plan("domainbed")
    assert {job["dataset"] for job in jobs} == {"vlcs", "terra_incognita"} and len(jobs) == 2 * 3 * 3 * 3
    assert "leaving out pacs, office_home, domain_net" in plan.notes
    jobs = plan("domainbed", "--methods", "irm", "--search")
    assert {(job["method"], job["recipe"], job["search"]) for job in jobs} == {("irm", "domainbed", True)}
    with pytest.raises(UserError, match="add --dataset"):
        plan("domainbed", "--targets", "pen")


def test_seeds_targets_and_flags_can_be_overridden(plan, monkeypatch):
    monkeypatch.setenv("SEEDS", "3 4")
    monkeypatch.setenv("TARGETS", "svhn")
    jobs = plan("digits_dg", "--epochs", "2", "--methods", "svm", "mlp")
    assert [(job["method"], job["seed"], job["target"], job.get("epochs")) for job in jobs] == [
        (method, seed, "svhn", epochs) for seed in (3, 4) for method, epochs in (("svm", None), ("mlp", 2))
    ]


def test_suites_that_share_runs_list_them_once(plan):
    assert plan("pacs_alexnet", "pacs_alphas")[-1] == plan("pacs_alphas")[-1]
    assert len(plan("pacs_alexnet", "pacs_alphas")) == len(plan("pacs_alphas"))


def test_an_unknown_suite(plan):
    with pytest.raises(UserError, match="Choose from: demo, "):
        plan("dmeo")


@pytest.mark.parametrize(
    ("need", "free_gib", "expected"),
    [
        (local.SMALL_RUN, 16, ["cuda:0", "cuda:1"] * 3),
        (local.SMALL_RUN, 5, ["cuda:0", "cuda:1"] * 2),
        (local.WHOLE_DEVICE, 16, ["cuda:0", "cuda:1"]),
    ],
)
def test_workers_fill_the_gpus_within_their_free_memory(monkeypatch, need, free_gib, expected):
    monkeypatch.setattr(local, "usable_gpus", lambda: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(local, "usable_cores", lambda: 6)
    monkeypatch.setattr(local.os, "sysconf", lambda name: 2**18)
    monkeypatch.setattr(local.torch.cuda, "mem_get_info", lambda name: (free_gib * local.GIB, 16 * local.GIB))
    slots = local.plan_slots(9, need, None, "auto")
    assert [slot.device for slot in slots] == expected
    assert sum(slot.gpu_share for slot in slots) == pytest.approx(2 * free_gib / 16)


def test_run_all_goes_on_past_a_failure_and_then_does_only_what_is_missing(folder, tmp_path):
    odd = "Ann's $(pen) 2"
    (folder / "pen").rename(folder / odd)

    def run_all(*targets):
        arguments = ["--dataset", folder, "--steps", "4", "--backbone", "cnn", "--methods", "deepall", "rf"]
        arguments += ["--targets", *targets]
        environment = os.environ | {"PYTHON": sys.executable, "SEEDS": "0"}
        return subprocess.run(
            ["bash", ROOT / "run_all.sh", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    first = run_all("nowhere", odd)
    assert first.returncode == 1
    assert "2 of 4 run(s) failed" in first.stderr
    assert "--target nowhere" in first.stderr
    assert odd in first.stdout
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/result.json")}
    assert run_all("post", odd).returncode == 0
    assert len(done) == 2
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in done.items())
    assert len(read_csv(tmp_path / "runs/report/runs.csv")) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_worker_is_replaced_and_workers_end_with_their_sweep(clean, tmp_path):
    def wait_until(condition):
        for _ in range(1200):
            if condition():
                return
            time.sleep(0.05)
        raise TimeoutError

    def worker_on(target):
        wait_until(lambda: list(tmp_path.glob(f"runs/*-{target}-*/*/events*")))
        return int(next(tmp_path.glob(f"runs/*-{target}-*/*/events*")).name.split(".")[-2])

    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    arguments = [clean, "--steps", 10**6, "--jobs", 1, "--seeds", 0, "--methods", "mlp", "--device", "cpu"]
    with subprocess.Popen(command("sweep.py", *arguments), cwd=tmp_path, stderr=subprocess.DEVNULL) as parent:
        try:
            os.kill(worker_on("pen"), signal.SIGKILL)
            successor = worker_on("post")
            assert is_running(successor)
        finally:
            parent.kill()
    wait_until(lambda: not is_running(successor))


def test_a_suite_runs_any_method_with_its_baselines_settings_and_refuses_a_misspelt_one(plan):
    jobs = plan("rotated_cifar10_cnn", "--methods", "er", "coral", "--seeds", 0, "--targets", 0)
    assert [(job["method"], job["steps"], job.get("a2")) for job in jobs] == [
        ("er", 2000, 0.001),
        ("coral", 2000, None),
    ]
    with pytest.raises(UserError, match="there is no method 'corral'"):
        plan("rotated_mnist", "--methods", "er", "corral")


@pytest.mark.parametrize(("device", "gres"), [(["--device", "cuda"], ""), ([], "gpu:a100:1")])
def test_slurm_plans_for_the_nodes_and_not_for_the_login_node(clean, tmp_path, monkeypatch, capsys, device, gres):
    shutil.copytree(clean, tmp_path / "data/pacs/images")
    monkeypatch.setenv("SBATCH_GRES", gres)
    usual = [
        "--slurm",
        *device,
        "--data-dir",
        str(tmp_path / "data"),
        "--out",
        str(tmp_path),
        "--cache-dir",
        str(tmp_path),
    ]
    sweep(*parse_arguments("", [*usual, "--dry-run"]))
    assert "--backbone resnet50" in capsys.readouterr().out

    batches = []

    def run_on_slurm(jobs, **_):
        batches.append(jobs)
        return [Outcome(error="no node") for _ in jobs]

    monkeypatch.setattr("sweep.run_on_slurm", run_on_slurm)
    with pytest.raises(UserError, match="no node"):
        sweep(*parse_arguments("", [*usual, "--dataset", str(clean)]))
    assert any(job.flags.get("backbone") == "siglip2" and not job.flags["frozen"] for jobs in batches for job in jobs)
    assert len({tuple(job.flags["sources"]) for job in batches[0]}) > 2  # the targets' trials are pooled
