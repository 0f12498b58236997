import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ON_ANY_BACKBONE, ROOT, pictures, read_csv, run_script
from PIL import Image

from checkpoints import load_network
from domaingen.data.batches import Pool
from domaingen.engine import infer
from domaingen.errors import UserError
from domaingen.metrics import best_temperature, calibration_error
from domaingen.networks.export import export_onnx
from predict import Predictor


@pytest.mark.parametrize("method", ON_ANY_BACKBONE)
def test_it_reproduces_the_test_accuracy_from_the_checkpoint_alone(train, folder, tmp_path, method):
    run = train(folder, method, steps=12, image_size=20)
    expected, predictor = run.result["test_acc"], Predictor(shutil.copy(run.folder / "best.pt", tmp_path), "cpu")
    features = infer(predictor.network, Pool([run.task.test], torch.device("cpu")), predictor.network.observe)
    rows = [row for row in read_csv(run.folder / "predictions.csv") if row["part"] == "test"]
    target = (folder / "post").rename(tmp_path / "new")
    for gone in (folder, run.folder):
        shutil.rmtree(gone)
    predictions = predictor(target)
    assert 100 * np.mean([Path(p.path).parent.name == p.label for p in predictions]) == pytest.approx(
        expected, abs=1e-3
    )
    np.testing.assert_allclose([p.probabilities for p in predictions], predictor.network.answer(features)[0], atol=1e-4)
    assert [(Path(row["path"]).name, row["answer"], float(row["confidence"])) for row in rows] == [
        (Path(p.path).name, p.label, pytest.approx(p.confidence, abs=1e-3)) for p in predictions
    ]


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
    assert list(rows[0]) == ["path", "label", "confidence", "label_2", "confidence_2", "unfamiliar"]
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


def test_images_in_memory_get_the_answer_of_their_file(train, clean, tmp_path):
    predictor = Predictor(train(clean).folder, "cpu")
    array = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    Image.fromarray(array).save(path := tmp_path / "one.png")
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    forms = [Image.open(path), Image.fromarray(array), path.read_bytes(), io.BytesIO(path.read_bytes()), array]
    forms += [array / 255, np.stack([array] * 2), tensor, tensor / 255, tensor.float()[None], [str(path), (array,)]]
    (expected,), predictions = predictor(path), predictor(forms)
    np.testing.assert_allclose([it.probabilities for it in predictions], [expected.probabilities] * 13, atol=1e-5)
    for bad, message in (
        (tensor / 127.5 - 1, "normalised"),
        (np.zeros((5, 6, 7)), "shape"),
        (b"text", "format"),
        (3, "int"),
    ):
        with pytest.raises(UserError, match=message):
            predictor(bad)


def test_two_models_are_an_error_before_any_output(train, clean):
    done = run_script("predict.py", *(train(clean, seed=seed).folder / "best.pt" for seed in (0, 1)), clean / "post")
    assert (done.returncode, done.stdout) == (1, "") and "both models" in done.stderr


def test_scores_are_those_of_the_run(train, folder, tmp_path):
    run = train(folder, steps=20)
    done = run_script("predict.py", run.folder, folder / "post", "--scores", cwd=tmp_path)
    (row,), thresholds = (list(csv.DictReader(io.StringIO(part))) for part in done.stdout.split("\n\n"))
    result = run.result
    (rows,) = map(read_csv, tmp_path.glob("runs/scores/*/predictions.csv"))
    for line in thresholds:
        kept = [it["class"] == it["answer"] for it in rows if float(it["confidence"]) >= float(line["min_confidence"])]
        assert float(line["answered"]) == pytest.approx(100 * len(kept) / 30, abs=0.01)
        assert not kept or float(line["accuracy"]) == pytest.approx(100 * np.mean(kept), abs=0.01)
    for name in ("n_test", "test_acc", "test_balanced_acc", "test_ece"):
        assert float(row[name]) == pytest.approx(result[name], abs=2e-4)
    assert {name: float(row[f"recall_{name}"]) for name in result["classes"]} == result["test_recall"]


def test_calibration_finds_the_temperature_that_the_labels_were_drawn_at():
    torch.manual_seed(0)
    logits = 6 * torch.randn(20_000, 5)
    labels = torch.multinomial((logits / 2.5).softmax(1), 1)[:, 0]
    assert best_temperature(logits.numpy(), labels.numpy()) == pytest.approx(2.5, rel=0.03)
    right = (logits.argmax(1) == labels).numpy()
    errors = [calibration_error((logits / heat).softmax(1).amax(1).numpy(), right) for heat in (2.5, 1)]
    assert errors[0] < 0.02 and errors[1] > 0.1


@pytest.mark.parametrize(
    "flags",
    [
        {"backbone": "plain_cnn", "pad": True},
        {"backbone": "resnet18", "weights": "none", "image_size": 40, "interpolation": "bicubic"},
    ],
)
def test_an_exported_model_resizes_and_answers_as_predict_does(train, clean, tmp_path, flags):
    onnxruntime = pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    run = train(clean, "deepall", steps=3, **flags)
    export_onnx(load_network(run.folder), tmp_path / "model.onnx")
    model, predictor = onnxruntime.InferenceSession(tmp_path / "model.onnx"), Predictor(run.folder, "cpu")
    assert json.loads(model.get_modelmeta().custom_metadata_map["classes"]) == list(predictor.classes)
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    readers = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node if "images" in node.input]
    assert set(readers) - {"Shape"} == {"Cast"}  # as TensorRT needs
    for shape in ((1, 9, 70), (3, 131, 57), (2, 32, 32)):
        images = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        expected = [prediction.probabilities for prediction in predictor(images)]
        probabilities, unfamiliar = model.run(None, {"images": images})
        np.testing.assert_allclose(probabilities, expected, atol=2e-3)
        assert unfamiliar.tolist() == [prediction.unfamiliar for prediction in predictor(images)]
