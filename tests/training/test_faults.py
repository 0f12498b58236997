"""Real processes, killed, interrupted, starved of disk and started twice."""

import resource
import signal
import subprocess
import time

import pytest
from helpers import command, read_csv, run_script, same_weights

from domaingen.networks.saving import read_checkpoint
from domaingen.storage import atomic_write

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def flags(dataset, out, steps=1800):
    small = ["--steps", steps, "--batch-size", 4, "--image-size", 16, "--device", "cpu", "--augment"]
    small += ["--recipe", "paper"]
    return ["--dataset", dataset, "--target", "post", "--out", out, "--cache-dir", out / "cache", *small]


def run_folder(out):
    (folder,) = out.glob("digits-*")
    return folder


def wait_for_a_new_checkpoint(out, process):
    def stamps():
        return [path.stat().st_mtime_ns for path in out.glob("*/last.pt")]

    before = stamps()
    while stamps() == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_sigkill_and_ctrl_c_end_in_the_same_run_as_two_processes_at_once(clean, tmp_path):
    twins = [subprocess.Popen(command("train_er.py", *flags(clean, tmp_path / "a")), **PIPES) for _ in range(2)]
    errors = "".join(twin.communicate(timeout=200)[1] for twin in twins)
    assert [twin.returncode for twin in twins] == [0, 0]
    assert errors.count("already done") == 1

    out, errors = tmp_path / "b", []
    for stop in (signal.SIGKILL, signal.SIGINT):
        restore_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        with subprocess.Popen(command("train_er.py", *flags(clean, out)), **PIPES, **restore_sigint) as process:
            wait_for_a_new_checkpoint(out, process)
            process.send_signal(stop)
            errors.append(process.communicate(timeout=60)[1])
    assert process.returncode == 130
    assert "resuming from step" in errors[1]
    assert "same command again" in errors[1]
    assert "Traceback" not in errors[1]
    assert not (run_folder(out) / "result.json").exists()

    assert run_script("train_er.py", *flags(clean, out)).returncode == 0
    alone, resumed = run_folder(tmp_path / "a"), run_folder(out)
    assert same_weights(alone, resumed)
    assert same_weights(alone, resumed, "last.pt")
    assert read_csv(alone / "metrics.csv") == read_csv(resumed / "metrics.csv")


def test_a_full_disk_gives_a_message_and_the_run_goes_on_later(clean, tmp_path):
    def with_files_up_to(size):
        limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}
        return run_script("train_er.py", *flags(clean, tmp_path, steps=12), **limit)

    for size, culprit in ((10_000, ".u8"), (100_000, ".pt")):
        failed = with_files_up_to(size)
        assert failed.returncode == 1
        assert culprit in failed.stderr
        assert "free disk space" in failed.stderr
        assert "Traceback" not in failed.stderr
        assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.pt"), *tmp_path.rglob("result.json")]
    assert with_files_up_to(10**8).returncode == 0
    assert read_checkpoint(run_folder(tmp_path) / "best.pt")["weights"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "last.pt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_nothing_is_written_to_the_data_folder(train, folder):
    def state():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    before = state()
    train(folder)
    assert state() == before
