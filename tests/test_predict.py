import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import NEURAL_METHODS, pictures, run_script
from PIL import Image

from domaingen.data.batches import Pool
from domaingen.errors import UserError
from domaingen.training.loop import infer
from predict import Predictor


@pytest.mark.parametrize("method", NEURAL_METHODS)
def test_it_reproduces_the_test_accuracy_from_the_checkpoint_alone(train, folder, tmp_path, method):
    run = train(folder, method, steps=12, image_size=20)
    expected, predictor = run.result()["test_acc"], Predictor(shutil.copy(run.folder / "best.pt", tmp_path), "cpu")
    logits = infer(predictor.network, Pool([run.task.test], torch.device("cpu")))
    target = (folder / "post").rename(tmp_path / "new")
    for gone in (folder, run.folder):
        shutil.rmtree(gone)
    predictions = predictor(target)
    assert 100 * np.mean([Path(p.path).parent.name == p.label for p in predictions]) == pytest.approx(
        expected, abs=1e-3
    )
    np.testing.assert_allclose([p.probabilities for p in predictions], logits.softmax(1), atol=1e-6)


def test_the_command_labels_the_rest_when_a_file_is_unreadable(train, folder, tmp_path):
    for domain in folder.iterdir():
        (domain / "four").rename(domain / '=4, "七"')
    run, bad = train(folder), folder / "post/one/003.png"
    bad.write_bytes(b"")
    extra = ["--top-k", 2, "--features", tmp_path / "z.npy", "--batch-size", 7]
    done = run_script("predict.py", run.folder / "best.pt", folder / "post", tmp_path / "gone.png", *extra)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert done.returncode == 1
    assert str(bad) in done.stderr
    assert "gone.png" in done.stderr
    assert "Traceback" not in done.stderr
    assert list(rows[0]) == ["path", "label", "confidence", "label_2", "confidence_2"]
    assert [row["path"] for row in rows] == [str(path) for path in pictures(folder / "post") if path != bad]
    assert all(float(row["confidence"]) >= float(row["confidence_2"]) for row in rows)
    assert '\'=4, "七"' in {row[column] for row in rows for column in ("label", "label_2")}
    predictions = Predictor(run.folder, "cpu")(*(row["path"] for row in rows))
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), [p.features for p in predictions], atol=1e-4)


def test_files_that_are_not_checkpoints(train, clean, tmp_path):
    class Code:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    best = train(clean).folder / "best.pt"
    (tmp_path / "cut.pt").write_bytes(best.read_bytes()[:5000])
    torch.save({"format_version": 1, "weights": Code()}, tmp_path / "code.pt")
    torch.save(torch.load(best) | {"format_version": 99}, tmp_path / "later.pt")
    for name, message in {"cut": "damaged", "code": "damaged", "later": "Upgrade", "gone": "no checkpoint"}.items():
        with pytest.raises(UserError, match=message):
            Predictor(tmp_path / f"{name}.pt")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_format_1_opens(tmp_path):
    """Written out by hand, as releases since 0.1.0 store it."""
    head = {"hidden": (), "dropout_before": (), "xavier_gain": None, "normalize_input": False}
    spec = {"classes": ("dark", "light"), "input_shape": (1, 4, 4), "image_size": 4, "mean": (127.5,), "std": (127.5,)}
    spec |= {"backbone": "mlp", "neck": (1,), "domain_dim": 1, "head": head, "head_reads_domain": False}
    weights = {"neck.0.weight": torch.ones(2, 16) / 16, "neck.0.bias": torch.zeros(2)}
    weights |= {"head.0.weight": torch.tensor([[0.0], [2.0]]), "head.0.bias": torch.tensor([1.0, 0.0])}
    torch.save({"format_version": 1, "spec": spec, "precision": "fp32", "weights": weights}, tmp_path / "best.pt")
    for colour in ("black", "white"):
        Image.new("RGB", (9, 5), colour).save(tmp_path / f"{colour}.png")
    predictions = Predictor(tmp_path / "best.pt")(tmp_path)
    assert [(p.label, round(p.confidence, 3)) for p in predictions] == [("dark", 0.731), ("light", 0.731)]
