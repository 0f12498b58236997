"""The manual's commands work as printed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, pictures, read_csv, write_made
from PIL import Image

from predict import Predictor

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_from_a_spreadsheet_to_an_adapted_onnx_model(tmp_path):
    pytest.importorskip("onnxruntime")

    def light(label, rng):
        return rng.normal(60, 20, (12, 12, 3)) + 150 * np.eye(3)[1 - label]

    root, rows = (
        write_made(tmp_path / "lights", ("green", "red"), light, 15, ("street", "simulator")),
        ["path,label,domain"],
    )
    for i, path in enumerate(pictures(root)):
        Image.open(path).save(root / (name := f"{path.parts[-3]}/{i + 1:04d}.jpg"))
        rows.append(f"{name},{path.parent.name},{path.parts[-3]}")
        path.unlink()
    (root / "labels.csv").write_text("\n".join(rows))
    (tmp_path / "new_site").mkdir()
    for i, path in enumerate(pictures(write_made(tmp_path / "new", ("green", "red"), light, 15, ["dusk"]))):
        darker = Image.open(path).point(lambda level: 0.7 * level)
        darker.save(tmp_path / f"new_site/{i + 1:04d}.jpg")
        if i % 3 == 0:
            (tmp_path / "new_site_labelled" / path.parent.name).mkdir(parents=True, exist_ok=True)
            darker.save(tmp_path / "new_site_labelled" / path.parent.name / path.name)
    page = (ROOT / "docs/own-images.md").read_text()
    script = "\n".join(re.findall(r"```bash\n(.*?)```", page, re.DOTALL))
    script = re.sub(r"(python|bash) (\w+\.(py|sh))", rf"\1 '{ROOT}/\2'", script)
    script = re.sub("--dataset", "--steps 30 --backbone cnn --dataset", script)  # short, and with no download
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "SEEDS": "0",
    }
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for words in (["bash", "-eo", "pipefail", "-c", script], [sys.executable, "-c", code]):
        done = subprocess.run(words, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.split()[0] == read_csv(tmp_path / "predictions.csv")[0]["label"] == "green"

    # A photo that is stored sideways, and ink on transparency, reach the network as predict.py shows them to it.
    sideways = Image.Exif()
    sideways[0x0112] = 6
    rgba = np.random.default_rng(0).integers(256, size=(24, 40, 4), dtype=np.uint8)
    rgba[:12, :, 3] = 0
    Image.fromarray(rgba[..., :3]).save(tmp_path / "turned.jpg", exif=sideways)
    Image.fromarray(rgba).save(tmp_path / "clear.png")
    show = 'print(json.dumps(model.run(None, {"images": images})[0][0].tolist()))\n    return'
    script = code.replace("return", show) + 'label("turned.jpg"), label("clear.png")'
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    expected = Predictor(tmp_path / "site.pt")(tmp_path / "turned.jpg", tmp_path / "clear.png")
    for line, prediction in zip(printed.splitlines()[-2:], expected, strict=True):
        np.testing.assert_allclose(np.log(json.loads(line)), np.log(prediction.probabilities), atol=0.05)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], anchor
