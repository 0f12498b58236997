"""Inputs that would give a confident wrong result."""

import io
import shutil
import struct
import zlib

import numpy as np
import pytest
from helpers import noise, paths_in, pictures, same_weights, write_folder, write_made
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from datasets import OWN
from domaingen.data.domains import Dataset, Domain
from domaingen.data.images import Preprocessing, decode_all
from domaingen.data.splits import draw_validation, given_parts
from domaingen.data.viewing import DECLARED
from domaingen.errors import UserError
from domaingen.options import Options
from predict import Predictor
from report import report


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_copy_of_the_target_among_the_sources_is_refused(train, folder, suffix):
    for path in pictures(folder / "post"):
        (copy := folder / "backup" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(copy / (path.stem + suffix), quality=95)
    with pytest.raises(UserError, match="nothing unseen is left"):
        train(folder)


def test_pictures_that_a_source_has_leave_the_test_set_and_training_is_unchanged(train, folder):
    before = train(folder)
    for path in pictures(folder / "pen/one")[:4]:
        shutil.copy(path, folder / "post/one" / f"copy_{path.name}")
    after = train(folder)
    assert (after.result["n_test"], after.result["n_left_out"]["test"]) == (30, 4)
    assert same_weights(before, after)


def test_identical_pictures_stay_on_one_side(train, folder):
    for path in pictures(folder):
        shutil.copy(path, path.with_name(f"x{path.name}"))
    run = train(folder)
    trained, held = ({path.read_bytes() for path in paths_in(run, part)} for part in ("train", "val"))
    assert held and not trained & held


def test_a_subfolder_stays_on_one_side(train, folder):
    for path in pictures(folder):
        (patient := path.parent / f"{path.parent.name}_{path.parts[-3]}_{int(path.stem) // 2}").mkdir(exist_ok=True)
        path.rename(patient / path.name)
    run = train(folder)
    trained, held = ({path.parent for path in paths_in(run, part)} for part in ("train", "val"))
    assert len(held) == 6 and not trained & held


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9)), min_size=10, max_size=60), st.integers(0, 99))
def test_no_group_crosses_a_split_and_every_class_trains(rows, seed):
    classes, groups = map(np.array, zip(*rows, strict=True))
    domain = Domain("d", classes.tolist(), [None] * len(rows))
    (parts,) = draw_validation(Dataset("x", OWN, {}), [domain], [given_parts(OWN, domain)], Options(seed=seed), groups)
    assert not set(groups[parts == "train"]) & set(groups[parts == "val"])
    assert set(classes[parts == "train"]) == set(classes)


def test_masks_are_not_images(train, folder):
    for path in pictures(folder):
        for kind in ("images", "masks"):
            (path.parent / kind).mkdir(exist_ok=True)
        Image.open(path).point(lambda level: 255 * (level < 128)).save(path.parent / "masks" / path.name)
        path.rename(path.parent / "images" / path.name)
    run = train(folder)
    assert {path.parent.name for part in ("train", "val", "test") for path in paths_in(run, part)} == {"images"}


@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("seg_train", "seg_test"), ("TrainImages", "ValImages")]
)
def test_splits_never_become_the_classes(train, tmp_path, names):
    result = train(write_folder(tmp_path / "digits", splits=names)).result
    assert (result["classes"], result["n_test"]) == (["four", "one", "seven"], 60)


def test_a_validation_folder_of_other_classes_is_named(train, tmp_path):
    root = write_folder(tmp_path / "digits", splits=("train", "val"))
    for name in ("one", "seven"):
        shutil.rmtree(root / "pen/val" / name)
    (root / "pen/val/four").rename(root / "pen/val/images")
    with pytest.raises(UserError, match="pen/val/images"):
        train(root)


def test_lists_with_longer_names_are_followed(train, folder):
    for name, start in (("train_list.txt", 0), ("val_list.txt", 1)):
        (folder / name).write_text("\n".join(str(path.relative_to(folder)) for path in pictures(folder)[start::2]))
    result = train(folder).result
    assert (result["n_train"], result["n_val"]) == (30, 30)


def test_a_table_that_holds_the_real_labels_gives_its_command(train, folder):
    rows = (f"{path.relative_to(folder)},{i % 2},{path.parts[-3]}" for i, path in enumerate(pictures(folder)))
    (folder / "metadata.csv").write_text("\n".join(["file_name,diagnosis,hospital", *rows]))
    with pytest.raises(UserError, match="--path-column file_name --label-column diagnosis --domain-column hospital"):
        train(folder)
    columns = {"path_column": "file_name", "label_column": "diagnosis", "domain_column": "hospital"}
    assert train(folder / "metadata.csv", **columns).result["classes"] == ["0", "1"]


RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def decoded(image, kind, **settings):
    image.save(content := io.BytesIO(), kind, **settings)
    return decode_all([content.getvalue()], Preprocessing(16))


def test_odd_but_sound_files_give_their_pixels():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2 << 20)
    for read in (
        decoded(Image.fromarray(RAMP).convert("RGB"), "PNG", icc_profile=profile),
        decoded(Image.fromarray(RAMP), "PNG", exif=b"Exif\0\0nonsense"),
        decoded(Image.fromarray(np.where(RAMP == 255, 1.01, RAMP / 255).astype(np.float32)), "TIFF"),
    ):
        assert not read.errors
        np.testing.assert_array_equal(read.pixels[0, 0], RAMP)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    read = decoded(Image.new("RGB", (16, 16), "red"), "PNG", icc_profile=swapped)
    np.testing.assert_allclose(read.pixels[0, :, 0, 0], (0, 0, 255), atol=3)


def test_what_cannot_be_shown_faithfully_is_refused_with_its_cause():
    blank, strokes = Image.new("L", (16, 16)), Image.merge("LA", [Image.new("L", (16, 16), 255), Image.fromarray(RAMP)])
    assert "several pages" in decoded(blank, "TIFF", save_all=True, append_images=[Image.fromarray(RAMP)]).errors[0]
    assert "white on transparency" in decoded(strokes, "PNG").errors[0]
    assert "outside 0 to 1" in decoded(Image.fromarray(RAMP.astype(np.float32)), "TIFF").errors[0]


def test_tags_for_white_and_for_transparency_are_followed_in_sixteen_bits():
    deep = RAMP.astype(np.uint16) * 257
    Image.fromarray(65535 - deep).save(content := io.BytesIO(), "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    negative = content.getvalue().replace(black_is_zero, white_is_zero)
    for source in (negative, Image.open(io.BytesIO(negative))):
        np.testing.assert_array_equal(decode_all([source], Preprocessing(16)).pixels[0, 0], RAMP)
    assert (
        decode_all([negative], Preprocessing(16, viewer=DECLARED)).pixels[0, 0, 0, 0] == 255
    )  # as format 2 was trained
    read = decoded(Image.fromarray(deep), "PNG", transparency=257)
    np.testing.assert_array_equal(read.pixels[0, 0], np.where(RAMP == 1, 255, RAMP))


@pytest.mark.parametrize("infrared", [20 + RAMP.T // 2, RAMP.T, 0 * RAMP])
def test_a_band_that_is_tagged_as_alpha_fades_nothing(infrared):
    read = decoded(Image.fromarray(np.dstack([RAMP, RAMP, RAMP, infrared])), "TIFF")
    np.testing.assert_array_equal(read.pixels[0, 0], RAMP)


def write_deep_png(path, values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


@pytest.mark.parametrize(("mode", "scale"), [("L", 16), ("RGB", 4)])
def test_few_bits_in_sixteen_are_refused_by_training_and_by_prediction(train, folder, mode, scale):
    model = Predictor(train(folder, "deepall").folder)
    for path in pictures(folder / "post"):
        values = np.array(Image.open(path).convert(mode), np.uint16) * scale
        write_deep_png(path, values)
    for refused in (lambda: train(folder), lambda: model(folder), lambda: model(path), lambda: model(values)):
        with pytest.raises(UserError, match="nearly black"):
            refused()


def test_one_dark_scene_among_deep_images_is_accepted_by_both(train, folder):
    for i, path in enumerate(pictures(folder / "post")):
        write_deep_png(path, np.array(Image.open(path), np.uint16) * (257 if i else 16))
    assert len(Predictor(train(folder, "deepall").folder)(folder / "post")) == 30


def test_a_rare_class_counts_equally_and_shows_in_the_last_lines(train, tmp_path):
    def overlapping(label, rng):
        return rng.normal(110 + 30 * label + rng.normal(0, 14), 20, (8, 8, 3))

    root = write_made(tmp_path / "rare", ("common", "rare"), overlapping, (190, 10))
    fair, plain = (
        train(root, "mlp", steps=150, image_size=4, batch_size=64, **flags) for flags in ({}, {"balance": False})
    )
    assert fair.result["test_recall"]["rare"] >= 60 > plain.result["test_recall"]["rare"]
    assert fair.result["test_balanced_acc"] == pytest.approx(np.mean(list(fair.result["test_recall"].values())))
    assert "lowest recall" in plain.summary()
    tables = report([tmp_path / "runs"], tmp_path / "report", figures=False)
    assert "balanced accuracy" in tables and "): rare" in tables


def test_guessing_is_said_in_the_last_lines_and_in_the_table(train, tmp_path, clean):
    assert "than guessing" in train(write_made(tmp_path / "noise", "abc", noise, 30)).summary()
    assert "than guessing" in report([tmp_path / "runs"], tmp_path / "report", figures=False)
    assert "than guessing" not in train(clean, steps=60).summary()
