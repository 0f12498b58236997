import os
import re
import subprocess
import sys
import zipfile

from helpers import copy_checkout


def test_an_editable_install_is_refused(tmp_path):
    copy_checkout(tmp_path)
    code = "from setuptools.build_meta import build_editable; build_editable('dist')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "Work in the checkout" in done.stderr


def test_the_wheel_trains_and_predicts_outside_the_checkout(clean, tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    copy_checkout(source)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (work, site)))}
        done = subprocess.run(list(map(str, words)), cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    work.mkdir()
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"domaingen"}
    needs = zipfile.Path(wheel, "-".join(wheel.name.split("-")[:2]) + ".dist-info/METADATA").read_text()
    assert "Requires-Dist: torch" in needs and not re.search("Requires-Dist: (pytest|hypothesis)", needs)
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, wheel)

    for name in ("datasets", "models", "config"):  # the user's own, or Hugging Face's
        (work / f"{name}.py").write_text("MINE = True")
    domaingen = site / "bin/domaingen"
    shown = run(domaingen, "sweep", clean, "--targets", "post", "--seeds", 0, "--methods", "mlp", "--steps", 2)
    assert "mlp (steps=2)" in shown
    (best,) = work.glob("runs/*/best.pt")
    assert len(run(domaingen, "predict", best, clean / "post").splitlines()) == 31
    code = f"from domaingen.predict import Predictor; import models; print(Predictor('{best}').classes, models.MINE)"
    assert run(sys.executable, "-c", code) == "('four', 'one', 'seven') True\n"
    call = f"train_er.train(dataset='{clean}', target='pen', recipe='paper', steps=1)"
    code = f"from domaingen import train_er; print({call}.folder)"
    folder = run(sys.executable, "-c", code).strip()
    assert "domaingen/engine.py" in (work / folder / "code.json").read_text()
