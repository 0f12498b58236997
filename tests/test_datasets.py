"""The benchmarks, as small copies in their exact layouts; and the datasets.py command."""

import hashlib
import io
import pickle
import shutil
import socket
import struct
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torchvision
from helpers import run_script, write_folder
from PIL import Image
from scipy.io import savemat

import datasets
from datasets import BENCHMARKS, download_benchmark, open_dataset
from domaingen.data.synthetic import demo_domains, rotate
from domaingen.errors import UserError
from domaingen.options import Options
from domaingen.reports.inspection import check

PACS = ("art_painting", "cartoon", "photo", "sketch")


def sizes(run):
    return [run.result[key] for key in ("n_train", "n_val", "n_test")]


def test_the_demo_domains_look_different_and_are_fixed():
    domains = demo_domains()
    assert sum(len(labels) for _, labels in domains.values()) == 1797
    colours = np.array([pixels.mean((0, 2, 3)) for pixels, _ in domains.values()])
    assert np.sort(np.linalg.norm(colours[:, None] - colours, axis=2))[:, 1].min() > 40
    assert np.array_equal(domains["neon"][0], demo_domains()["neon"][0])


@pytest.mark.parametrize("place", ["pacs/images", "PACS", "kfold"])
def test_pacs_in_each_layout_with_its_known_bad_file(train, tmp_path, capsys, place):
    root = write_folder(tmp_path / "data" / place, PACS)
    for domain in PACS:
        (root / domain / "one").rename(root / domain / "dog")
    (root / "sketch/dog/n02103406_4068-1.png").write_bytes(b"\x89PNG")
    assert sizes(train("pacs", "rf", target="sketch", image_size=8)) == [81, 9, 30]
    assert "n02103406_4068-1.png" in capsys.readouterr().err


def test_digits_dg_tests_on_both_splits(train, tmp_path):
    write_folder(tmp_path / "data/digits_dg", ("mnist", "mnist_m", "svhn", "syn"), ("train", "val"))
    assert sizes(train("digits_dg", "mlp", target="svhn")) == [90, 90, 60]


def test_vlcs_uses_the_copys_own_thirty_percent(train, tmp_path):
    root = write_folder(tmp_path / "data/VLCS", ("CALTECH", "LABELME", "PASCAL", "SUN"), ("train", "crossval", "test"))
    shutil.copytree(root / "SUN/train", root / "SUN/full")
    assert sizes(train("vlcs", "mlp", target="SUN09")) == [180, 90, 30]


def test_vlcs_without_a_split_gets_seventy_thirty(train, tmp_path):
    write_folder(tmp_path / "data/VLCS", ("Caltech101", "LabelMe", "SUN09", "VOC2007"))
    run = train("vlcs", "mlp", target="pascal")
    assert (sizes(run), run.result["sources"]) == ([63, 27, 9], ["caltech", "labelme", "sun"])


def test_vlcs_decaf(train, tmp_path):
    with pytest.raises(UserError, match=r"vlcs_decaf/\{VOC2007,LabelMe,Caltech101,SUN09\}\.mat"):
        train("vlcs_decaf", target="sun")
    root, rng, labels = tmp_path / "data/vlcs_decaf", np.random.default_rng(0), np.repeat(np.arange(1, 6), 10)
    root.mkdir(parents=True)
    for name in datasets.DECAF_FILES:
        features = rng.random((50, 4096)) + 20 * (np.arange(4096) % 5 + 1 == labels[:, None])
        savemat(root / f"{name}.mat", {"data": np.column_stack([features, labels])})
    run = train("vlcs_decaf", target="VOC2007", steps=25)
    assert (sizes(run), run.result["classes"], run.result["test_acc"]) == ([105, 45, 15], list("12345"), 100)
    (root / "SUN09.mat").write_text("<html>")
    with pytest.raises(UserError, match=r"SUN09\.mat"):
        train("vlcs_decaf", target="sun")


def write_mnist(raw):
    raw.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(2500, 28, 28), dtype=np.uint8)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 2500, 28, 28) + pixels.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 2500) + bytes(range(10)) * 250)


def test_rotated_mnist_turns_one_set_of_images(train, tmp_path):
    write_mnist(tmp_path / "data/MNIST/raw")
    run = train("rotated_mnist", target="75", steps=2)
    task, result = run.task, run.result
    assert (sizes(run), result["val_acc"], run.options.image_size) == ([5000, 0, 1000], None, 28)
    assert np.bincount(task.test.labels).tolist() == [100] * 10
    assert np.array_equal(task.test.pixels, rotate(task.sources.train[0].pixels, 75))
    assert len(task.fresh) == 1000
    assert len(np.unique(task.test.pixels, axis=0)) == 2000
    assert 0 <= result["fresh_acc"] <= 100

    held_out = train("rotated_mnist", target="M0", steps=1, val_fraction=0.1, seed=1)
    assert len({tuple(split.rows) for split in held_out.task.sources.val}) == 1  # by base image
    assert held_out.result["data_hash"] == result["data_hash"]


def test_rotation_is_clockwise():
    top = np.zeros((1, 1, 5, 5), np.uint8)
    top[0, 0, 0, 2] = 255
    assert rotate(top, 90)[0, 0, 2, 4] == 255


def test_rotated_cifar10(train, tmp_path, monkeypatch):
    root, cifar = tmp_path / "data/cifar-10-batches-py", torchvision.datasets.CIFAR10
    root.mkdir(parents=True)

    def write(name, content):
        (root / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((root / name).read_bytes()).hexdigest()]

    batch = {"data": np.random.default_rng(0).integers(256, size=(12, 3072), dtype=np.uint8), "labels": [0, 1] * 6}
    monkeypatch.setattr(cifar, "train_list", [write("data_batch_1", batch)])
    monkeypatch.setattr(cifar, "test_list", [write("test_batch", batch)])
    monkeypatch.setitem(cifar.meta, "md5", write("batches.meta", {"label_names": ["cat", "dog"]})[1])
    monkeypatch.setattr(datasets, "CIFAR_PER_CLASS", 4)
    run = train("rotated_cifar10", target="15", backbone="cnn", image_size=40)  # enlarged on the device
    assert (sizes(run), run.result["classes"], run.task.test.pixels.shape[1:]) == (
        [40, 0, 8],
        ["cat", "dog"],
        (3, 32, 32),
    )


def test_any_class_folders_can_be_rotated(train, clean):
    run = train(f"rotated:{clean / 'pen'}", target="30")
    assert (run.result["dataset"], sizes(run)) == ("rotated_pen", [150, 0, 30])


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def copyfile(self, source, destination):
        content = source.read()
        super().copyfile(io.BytesIO(content[:500] if "hang-up" in self.path else content), destination)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    served = tmp_path_factory.mktemp("served")
    write_folder(served / "content/kfold", PACS)
    whole = open(shutil.make_archive(served / "pacs", "zip", served / "content"), "rb").read()  # noqa: SIM115
    tar = open(shutil.make_archive(served / "pacs", "gztar", served / "content"), "rb").read()  # noqa: SIM115
    for name, content in {
        "cut.zip": whole[:9000],
        "cut.tar.gz": tar[:9000],
        "hang-up.zip": whole,
        "quota.html": b"<html>",
    }.items():
        (served / name).write_bytes(content)
    for name, member, content in (
        ("readme", "README", b"x"),
        ("bomb", "a/b/c.png", bytes(1 << 24)),
        ("up", "../x", b"x"),
    ):
        with zipfile.ZipFile(served / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(member, content)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as http,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/"
        http.shutdown()


def test_a_trainer_downloads_its_benchmark_past_a_dead_link(train, server, tmp_path, monkeypatch):
    links = replace(BENCHMARKS["pacs"].download, urls=(server + "gone.zip", server + "pacs.tar.gz"))
    monkeypatch.setitem(BENCHMARKS, "pacs", replace(BENCHMARKS["pacs"], download=links))
    assert sizes(train("pacs", "rf", target="photo", image_size=8)) == [81, 9, 30]
    assert [path.name for path in (tmp_path / "data").glob("*") if path.name != ".lock"] == ["pacs"]


def test_the_download_command(server, tmp_path):
    done = run_script("datasets.py", "download", "pacs", "--url", server + "pacs.zip", "--data-dir", tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in (tmp_path / "pacs").iterdir()) == list(PACS)


@pytest.mark.parametrize(
    "name", ["gone.zip", "quota.html", "cut.zip", "cut.tar.gz", "hang-up.zip", "readme.zip", "bomb.zip", "up.zip"]
)
def test_a_failed_download_says_what_to_put_where_and_leaves_nothing(server, tmp_path, name):
    with pytest.raises(UserError) as caught:
        download_benchmark("digits_dg", tmp_path, server + name)
    assert f"{tmp_path}/digits_dg/{{mnist,mnist_m,svhn,syn}}/{{train,val}}" in str(caught.value)
    assert server + name in str(caught.value)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_mnist_is_fetched_through_torchvision(server, tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [server])
    with pytest.raises(UserError, match=f"IDX files.* in {tmp_path}/MNIST/raw"):
        download_benchmark("rotated_mnist", tmp_path, None)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", lambda mnist: write_mnist(Path(mnist.raw_folder)))
    assert len(open_dataset({"dataset": "rotated_mnist", "data_dir": tmp_path}).domains) == 6


def test_check_reports_counts_gaps_duplicates_and_unreadable_files(tmp_path, capsys):
    root = write_folder(tmp_path / "digits", splits=("train", "val"))
    shutil.copy(root / "pen/train/one/000.png", root / "pen/val/one/leak.png")
    Image.open(root / "pen/train/four/000.png").save(root / "post/train/four/borrowed.bmp")
    for split in ("train", "val"):
        shutil.rmtree(root / "print" / split / "seven")
    (root / "post/val/one/002.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"post/val/one/002\.png"):
        check(open_dataset({"dataset": str(root)}), Options(cache_dir=tmp_path / "cache", out=tmp_path / "out"))
    lines = capsys.readouterr().out.splitlines()
    assert ["one", "21", "19", "20"] in [line.split() for line in lines]
    assert "warning: domain 'print' has no images of: seven" in lines
    for first, second in (("pen/train/one/000.png", "leak.png"), ("pen/train/four/000.png", "borrowed.bmp")):
        assert any(first in line and second in line for line in lines)
    assert Image.open(tmp_path / "out/digits-contact-sheet.png").width > 200


def test_the_check_command_passes_a_clean_folder(clean, tmp_path):
    done = run_script("datasets.py", "check", clean, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "warning" not in done.stdout


def test_a_server_that_stalls_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("domaingen.data.downloads.STALL_SECONDS", 0.3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="sent nothing"):
        download_benchmark("pacs", tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}/pacs.zip")
    assert not list(tmp_path.glob("*pacs*"))
