"""The leak guard errs in neither direction."""

import io
import shutil

import numpy as np
import pytest
import torch
from helpers import read_csv, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from datasets import open_dataset
from domaingen.data import leaks
from domaingen.data.copies import find_links, thumbnails_of
from domaingen.data.tasks import load_task
from domaingen.errors import UserError
from domaingen.options import Options
from domaingen.reports.inspection import check
from report import report


def scene(number, contrast=1.0):
    """A smooth picture of 64 pixels that is unlike every other number's."""
    coarse = np.random.default_rng(number).normal(120, 45 * contrast, (8, 8, 1)) * (1.0, 0.9, 0.8)
    return Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((64, 64), Image.Resampling.BICUBIC)


def noisy(image, rng, sigma=2):
    return Image.fromarray((image + rng.normal(0, sigma, np.shape(image))).round().clip(0, 255).astype(np.uint8))


def edited(image, rng):
    turned = (image, ImageOps.mirror(image), ImageOps.flip(image), image.rotate(90))[rng.integers(4)]
    return ImageEnhance.Brightness(turned).enhance(rng.uniform(0.8, 1.15))


def tilted(image, rng):
    return image.rotate(rng.uniform(-30, 30))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def split(root, target="none", seed=0, size=32, **flags):
    """The task, and the names of the files in each of its sets."""
    dataset = open_dataset({"dataset": str(root), **flags})
    options = Options(target=target, seed=seed, image_size=size, cache_dir=root.parent / "cache")
    task = load_task(dataset, options)
    sets = {"train": task.sources.train, "val": task.sources.val, "test": [task.test] if task.test else []}
    names = {
        part: [dataset.domains[own.domain].paths[row].rsplit("/", 1)[1] for own in splits for row in own.rows]
        for part, splits in sets.items()
    }
    return task, names


def numbers(names):
    return {name.split("_")[0] for name in names}


@pytest.mark.parametrize(
    ("vary", "pictures", "variants", "name"),
    [
        (tilted, 40, 3, "{k}_jpg.rf.{i:x}beef.jpg"),
        (tilted, 40, 3, "{k}_aug{i}.jpg"),
        (edited, 40, 3, "{k}_{i}.jpg"),
        (noisy, 40, 10, "{k}_{i}.png"),
        (noisy, 10, 60, "{k}_{i}.png"),
    ],
)
def test_the_variants_of_a_picture_stay_on_one_side(tmp_path, vary, pictures, variants, name):
    rng = np.random.default_rng(0)
    for k in range(pictures):
        for i in range(variants):
            save(vary(scene(k), rng), tmp_path / "set" / "xy"[k % 2] / name.format(k=k, i=i))
    _, names = split(tmp_path / "set")
    assert not numbers(names["train"]) & numbers(names["val"])
    assert len(names["val"]) == pictures * variants // 5


@pytest.mark.parametrize(
    ("vary", "name"), [(tilted, "{k}_jpg.rf.{i}.jpg"), (edited, "{k}_{i}.png"), (noisy, "{k}_{i}.png")]
)
def test_a_given_validation_set_loses_the_variants_of_training_images(tmp_path, vary, name):
    rng = np.random.default_rng(0)
    for k in range(80):
        for i, part in enumerate(["train", "train"] * (k < 70) + ["val"] * (k >= 50)):
            save(vary(scene(k), rng), tmp_path / "set" / part / "xy"[k % 2] / name.format(k=k, i=i))
    task, names = split(tmp_path / "set")
    assert numbers(names["val"]) == set(map(str, range(70, 80)))
    assert (len(names["train"]), len(task.seen)) == (140, 20)


def test_a_validation_set_that_is_all_copies_is_drawn_anew(tmp_path):
    for k in range(20):
        for part in ("train", "val"):
            save(scene(k), tmp_path / "set" / part / "xy"[k % 2] / f"{k}_.png")
    _, names = split(tmp_path / "set")
    assert len(names["val"]) == 4 and not numbers(names["train"]) & numbers(names["val"])


def write_resaved(root):
    for k in range(135):
        image = scene(k, contrast=(1, 0.05)[k % 2])  # JPEG takes most from a flat picture
        if k < 90:
            save(image, root / "first" / "abc"[k % 3] / f"{k}_.png")
        if k >= 45:
            save(image.resize((48, 48)) if k % 4 == 0 else image, root / "second" / "abc"[k % 3] / f"{k}_.jpg")
    return root


def test_sources_that_were_saved_again_leave_the_test_set_at_any_image_size(tmp_path):
    root = write_resaved(tmp_path / "set")
    for size in (32, 8):
        task, names = split(root, "second", size=size)
        assert numbers(names["test"]) == set(map(str, range(90, 135)))
    assert task.seen[0] == (f"{root}/second/a/45_.jpg", "second", "test", f"a copy of {root}/first/a/45_.png")


def test_a_shape_in_other_colours_is_tested_and_a_grey_copy_is_not(tmp_path):
    for k in range(40):
        save(scene(k), tmp_path / "set/first" / "xy"[k % 2] / f"{k}_.png")
        recoloured = ImageOps.colorize(scene(k).convert("L"), "navy", "cyan")
        save(recoloured if k < 30 else scene(k).convert("L"), tmp_path / "set/second" / "xy"[k % 2] / f"{k}_.png")
    assert numbers(split(tmp_path / "set", "second")[1]["test"]) == set(map(str, range(30)))


def write_fixed_camera(root, parts, shots, mark):
    rng = np.random.default_rng(0)
    for day in ("first", "second"):
        for label in ("good", "scratched"):
            for k in range(parts * shots):
                shot = scene(k % parts)
                if label == "scratched":
                    x, y = rng.integers(5, 50, 2) if mark == "anywhere" else (20, 20)
                    ImageDraw.Draw(shot).line((x, y, x + 7, y + 5), "black", 8 if mark == "large" else 1)
                save(noisy(shot, rng, 3), root / day / label / f"{k}_.jpg", quality=92)
    return root


@pytest.mark.parametrize(
    ("parts", "shots", "mark"), [(21, 1, "anywhere"), (1, 40, "anywhere"), (1, 40, "large"), (4, 12, "in one place")]
)
def test_fresh_shots_from_a_fixed_camera_are_all_tested(tmp_path, parts, shots, mark):
    task, names = split(write_fixed_camera(tmp_path / "set", parts, shots, mark), "second")
    assert len(names["test"]) == 2 * parts * shots and not task.seen
    assert 0.1 < len(names["val"]) / (2 * parts * shots) <= 0.3


def write_patients(root, layout):
    for k in range(30):
        for place in ["first"] * (k < 20) + ["second"] * (k >= 10):
            for shot in range(2):
                folder = root / layout[place] / "xy"[k % 2] / f"patient_{k}"
                save(scene(1000 * len(place) + 2 * k + shot), folder / f"{k}_{shot}.png")
    return root


def test_a_patient_of_the_sources_leaves_the_target_unless_names_restart(tmp_path):
    root = write_patients(tmp_path / "set", {"first": "first", "second": "second"})
    assert numbers(split(root, "second")[1]["test"]) == set(map(str, range(20, 30)))
    assert len(split(root, "second", groups_per_domain=True)[1]["test"]) == 40
    for k in range(20, 30):
        shutil.rmtree(root / "second" / "xy"[k % 2] / f"patient_{k}")
    with pytest.raises(UserError, match="--groups-per-domain"):
        split(root, "second")


def test_a_patient_of_the_training_set_leaves_a_given_validation_set(tmp_path):
    _, names = split(write_patients(tmp_path / "set", {"first": "train", "second": "val"}))
    assert numbers(names["val"]) == set(map(str, range(20, 30)))


def test_patients_in_class_folders_are_groups_also_when_one_has_both_classes(tmp_path):
    for k in range(40):
        save(scene(k), tmp_path / "set" / "xy"[k % 2] / f"patient_{k if k > 3 else 0}" / f"{k}_.png")
    (domain,) = open_dataset({"dataset": str(tmp_path / "set")}).domains.values()
    assert set(domain.classes) == {"x", "y"} and domain.groups.count("patient_0") == 4


def test_a_sources_unused_test_split_takes_nothing_from_the_target(tmp_path):
    for k in range(20):
        save(scene(k), tmp_path / "set/first" / ("train", "test")[k // 10] / "xy"[k % 2] / f"{k}_.png")
        save(scene(k + 10), tmp_path / "set/second/train" / "xy"[k % 2] / f"{k}_.png")
    assert len(split(tmp_path / "set", "second")[1]["test"]) == 20


def test_pictures_are_compared_once_for_all_seeds_and_targets(tmp_path, monkeypatch):
    root = write_resaved(tmp_path / "set")
    for target in ("first", "second"):
        split(root, target)
    monkeypatch.setattr(leaks, "thumbnails_of", None)
    assert [len(split(root, target, seed=1)[1]["test"]) for target in ("first", "second", "none")] == [45, 45, 0]


def test_check_says_what_training_does_and_every_table_counts_it(train, tmp_path, capsys):
    root = write_resaved(tmp_path / "set")
    check(open_dataset({"dataset": str(root)}), Options(cache_dir=tmp_path / "cache", out=tmp_path / "runs"))
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    run = train(root, "rf", target="second", image_size=8)
    assert ["second", *(str(run.result[key]) for key in ("n_train", "n_val", "n_test")), "0", "45"] in printed
    foretold = [row for row in read_csv(tmp_path / "runs/set-left-out.csv") if row.pop("target") == "second"]
    assert foretold == read_csv(run.folder / "left_out.csv") and len(foretold) == 45
    assert "45 image(s) left out" in run.summary()
    report([tmp_path / "runs"], tmp_path / "report", figures=False)
    for name in ("table.txt", "table.md", "table.tex"):
        (table,) = (tmp_path / "report").glob(f"*/{name}")
        assert any("images left out" in line and "45" in line for line in table.read_text().splitlines())
    assert {row["target"]: row["n_left_out"] for row in read_csv(table.with_name("table.csv"))}["second"] == "45"


def test_runs_with_different_test_sets_share_no_row_and_no_difference(train, folder, tmp_path):
    def patient(path):
        return "shared" if path.stem == "000" else path.parts[-3] + path.stem

    table = write_table(folder, header=("path", "label", "domain", "patient"), extra=lambda path: [patient(path)])
    train(table, "deepall", seed=0)
    train(table, "deepall", seed=1, group_column="patient")
    train(table, "er", seed=1)
    train(table, "er", seed=2)
    text = report([tmp_path / "runs"], tmp_path / "report", figures=False)
    rows = [line for line in text.splitlines() if line.startswith("deepall")]
    assert len(rows) == 2 and all("(n=1)" in row for row in rows) and "groups=patient" in text
    assert "minus" not in text


@settings(max_examples=10)
@given(st.integers(0, 7), st.floats(0.6, 1.0), st.integers(0, 99))
def test_a_copy_is_found_in_any_orientation_and_brightness_and_nothing_else_is(orientation, brightness, row):
    def thumbnails(images):
        pixels = np.array([np.array(image.resize((32, 32))).transpose(2, 0, 1) for image in images])
        return thumbnails_of([pixels], list(map(str, range(len(images)))))

    copy = scene(row).transpose(Image.Transpose(orientation)) if orientation < 7 else scene(row)
    ImageEnhance.Brightness(copy).enhance(brightness).save(content := io.BytesIO(), "JPEG")
    torch.set_flush_denormal(True)  # as training leaves it
    links = find_links(thumbnails([scene(500), Image.open(content)]), thumbnails(list(map(scene, range(100)))))
    assert links[["row", "other", "is_copy"]].tolist() == [(1, row, True)]
