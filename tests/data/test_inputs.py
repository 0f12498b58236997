"""Folders as users really save them."""

import os
import shutil
import sys
import unicodedata
from collections import namedtuple

import numpy as np
import pytest
from helpers import CLASSES, DOMAINS, PER_CLASS, pictures, read_csv, same_weights, write_folder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from datasets import OWN
from domaingen.data import images
from domaingen.data.domains import Dataset, Domain
from domaingen.data.splits import draw_validation, given_parts
from domaingen.errors import UserError
from domaingen.options import Options


def clutter(root):
    for name in ("pen/.ipynb_checkpoints", "__MACOSX/pen/one", "post/one/@eaDir/000.png"):
        (root / name).mkdir(parents=True)
        shutil.copy(root / "pen/one/000.png", root / name / "copy.png")
    (root / "pen" / "empty").mkdir()
    shutil.copy(root / "pen/one/000.png", root / "preview.png")
    shutil.copytree(root / "pen/one", root / "runs/report/figures")  # as `--dataset .` leaves them
    (root / "runs/report/runs.csv").touch()
    for name in (
        ".DS_Store",
        "README.txt",
        "pen/README",
        "pen/one/Thumbs.db",
        "pen/one/._000.png",
        "pen/one/desktop.ini",
    ):
        (root / name).write_bytes(b"\0\1")


def resave(change):
    def rewrite(root):
        for i, file in enumerate(pictures(root)):
            image = Image.open(file).copy()
            file.unlink()
            change(image, file, i)

    return rewrite


def sideways(image, file, i):
    turn, orientation = [
        (Image.Transpose.ROTATE_90, 6),
        (Image.Transpose.ROTATE_180, 3),
        (Image.Transpose.TRANSPOSE, 5),
    ][i % 3]
    tags = Image.Exif()
    tags[0x0112] = orientation
    image.transpose(turn).save(file.with_suffix((".png", ".tiff")[i % 2]), exif=tags)


def transparent(image, file, i):
    ink = Image.new(("RGBA", "LA")[i % 2], image.size)
    ink.putalpha(ImageOps.invert(image))
    ink.save(file)


def transparent_palette(image, file, i):
    indexed = Image.frombytes("P", image.size, image.tobytes())
    indexed.putpalette([0] * 768)
    indexed.save(file, transparency=bytes(range(255, -1, -1)))


def other_formats(image, file, i):
    suffix, mode = [(".png", "P"), (".bmp", "RGB"), (".tiff", "CMYK"), (".webp", "RGB"), (".gif", "L"), (".pgm", "L")][
        i % 6
    ]
    image.convert(mode).save(file.with_suffix(suffix), lossless=True)


def deep_grey(image, file, i):
    values = np.asarray(image)
    deep = [
        (".png", values.astype("<u2") * 257),
        (".tif", (values.astype("u2") * 257).astype(">u2")),
        (".tif", values / np.float32(255)),
    ]
    Image.fromarray(deep[i % 3][1]).save(file.with_suffix(deep[i % 3][0]))


def class_case(root):
    for domain, change in (("post", str.upper), ("pen", str.title)):
        for name in CLASSES:
            (root / domain / name).rename(root / domain / change(name))


def wrapped(root, wrapper="images"):
    (root / wrapper).mkdir(parents=True)
    for domain in DOMAINS:
        (root / domain).rename(root / wrapper / domain)


def domains_unzipped(root):
    for domain, wrapper in (("pen", "pen"), ("post", "images")):
        (root / domain).rename(root / "moved")
        (root / domain).mkdir()
        (root / "moved").rename(root / domain / wrapper)


def linked(root):
    (root / "pen").rename(root.parent / "elsewhere")
    (root / "pen").symlink_to(root.parent / "elsewhere")
    (root / "post/one/loop").symlink_to(root)


SAME_AS_CLEAN = {
    "clutter": clutter,
    "upper_ext": resave(lambda image, file, i: image.save(file.with_suffix((".PNG", ".JPG")[i % 2]), "PNG")),
    "grey16": resave(deep_grey),
    "exif": resave(sideways),
    "alpha": resave(transparent),
    "palette_alpha": resave(transparent_palette),
    "palette": resave(other_formats),
    "class_case": class_case,
    "wrapped": wrapped,
    "wrapped_twice": lambda root: wrapped(root, "my data (1)/images"),
    "domains_unzipped": domains_unzipped,
    "linked": linked,
}


@pytest.mark.parametrize("case", SAME_AS_CLEAN)
def test_same_result_as_clean(train, clean, folder, tmp_path, case):
    SAME_AS_CLEAN[case](folder)
    expected, actual = train(clean, steps=2, out=tmp_path / "clean"), train(folder, steps=2)
    assert same_weights(expected, actual)
    for key in ("classes", "n_train", "n_val", "n_test", "val_acc", "test_acc"):
        assert actual.result[key] == expected.result[key]
    assert np.array_equal(actual.task.test.pixels, expected.task.test.pixels)


def write_lists(root, first_label=1, edit=lambda text: text):
    wrapped(root)
    (root / "splits").mkdir()
    for domain in DOMAINS:
        for split, numbers in (("crossval", range(3)), ("train", range(3, PER_CLASS)), ("test", range(PER_CLASS))):
            lines = (
                f"{domain}/{name}/{n:03d}.png {i}\n" for i, name in enumerate(CLASSES, first_label) for n in numbers
            )
            (root / "splits" / f"{domain}_{split}_kfold.txt").write_bytes(edit("".join(lines)).encode())
    return root


@pytest.mark.parametrize(
    ("first_label", "edit"),
    [
        (0, lambda text: text),
        (1, lambda text: "\ufeff" + (text + "\n").replace("/", "\\").replace("\n", "\r\n")),
        (1, lambda text: "# a comment\n" + text.replace(" ", "\t").replace("\n", "  \r")),
        (1, lambda text: "".join(f'"/old/place/{line}\n'.replace(" ", '",') for line in reversed(text.splitlines()))),
        (1, lambda text: "".join(line.split()[0].split("/", 1)[1].upper() + "\n" for line in text.splitlines())),
    ],
)
def test_split_lists_agree_however_they_are_saved(train, folder, tmp_path, first_label, edit):
    plain = train(write_lists(write_folder(tmp_path / "plain" / "digits")), steps=2, out=tmp_path / "plain")
    run = train(write_lists(folder, first_label, edit), steps=2)
    assert [run.result[key] for key in ("n_train", "n_val", "n_test")] == [42, 18, 30]
    assert run.task.sources.val[0].rows.tolist() == [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert same_weights(plain, run)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"pen/one/003.png 2\n\npen/one/gone.png 2\n",
            r"pen_train_kfold.txt, line 3: there is no image pen/one/gone.png",
        ),
        (b"pen/one/003.png 2\npen/four/003.png 2\n", "line 2: label 2 is given to both 'one' and 'four'"),
        (b"pen/one/000.png 2\n", "both training and validation"),
        ("pen/one/003.png 2\n".encode("utf-16"), "Save it as UTF-8"),
        (b"\n", "pen_train_kfold.txt names no images"),
    ],
)
def test_a_wrong_list_is_named(train, folder, content, message):
    (write_lists(folder) / "splits/pen_train_kfold.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        train(folder)


@pytest.mark.parametrize("layout", ["{split}/{domain}/{name}", "{domain}/{name}/{split}"])
def test_train_and_val_folders_at_any_level(train, tmp_path, layout):
    usual, other = write_folder(tmp_path / "usual", splits=("train", "Val")), tmp_path / "other"
    for path in usual.glob("*/*/*"):
        shutil.copytree(path, other / layout.format(domain=path.parts[-3], split=path.parts[-2], name=path.name))
    runs = [train(root, steps=2) for root in (usual, other)]
    assert [runs[0].result[key] for key in ("n_train", "n_val", "n_test")] == [60, 60, 60]
    assert same_weights(*runs)


def rename_classes(root, names):
    for domain in DOMAINS:
        for old, new in zip(CLASSES, names, strict=True):
            (root / domain / old).rename(root / domain / new)


@pytest.mark.parametrize("names", [("test", "train", "truck"), ("A", "a", "b")])
def test_classes_that_only_look_like_splits_or_like_each_other(train, folder, names):
    rename_classes(folder, names)
    assert train(folder, steps=1).result["classes"] == list(names)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_from_an_archive_in_another_encoding(train, folder):
    rename_classes(folder, ("a", os.fsdecode(b"caf\xe9"), "z"))
    assert train(folder, steps=1).result["classes"] == ["a", r"caf\xe9", "z"]


def test_accents_from_macos_are_the_same_class(train, folder):
    rename_classes(folder, ("a", "café", "z"))
    (folder / "pen/café").rename(folder / "pen" / unicodedata.normalize("NFD", "café"))
    assert train(folder, steps=1).result["classes"] == ["a", "café", "z"]


@pytest.mark.parametrize("domain", ["pen", "post"])
def test_a_missing_class_shifts_no_label(train, folder, capsys, domain):
    shutil.rmtree(folder / domain / "one")
    task = train(folder, steps=1).task
    assert f"domain '{domain}' has no images of: one" in capsys.readouterr().err
    assert set((task.test if domain == "post" else task.sources.train[0]).labels) == {0, 2}


def test_a_class_that_only_the_target_has_counts_as_errors(train, folder, capsys):
    (folder / "post/one").rename(folder / "post/eight")
    run = train(folder, "svm")
    assert "no source has the target's class(es) eight" in capsys.readouterr().err
    assert run.result["n_test"] == 30
    assert run.result["test_acc"] <= 66.67


def test_mixed_sizes_and_a_large_photo(train, folder):
    sizes = resave(
        lambda image, file, i: (
            image.resize((6000, 4000) if i == 0 else (20 + i, 70 - i // 2))
            .convert("CMYK" if i % 5 == 1 else "L")
            .save(file.with_suffix(".jpg"))
        )
    )
    sizes(folder)
    assert train(folder, backbone="cnn").result["n_train"] == 48


def test_defaults_follow_the_image_size(train, clean, folder):
    resave(lambda image, file, _: image.resize((300, 200)).save(file))(folder)
    small, large = (
        train(clean, steps=1).options,
        train(folder, "deepall", weights="none", steps=1, batch_size=1, image_size=40).options,
    )
    assert (small.backbone, small.image_size, small.augment) == ("cnn", 32, False)
    assert (large.backbone, large.augment) == ("resnet18", True)


@pytest.mark.parametrize("method", ["er", "disent_latent", "svm"])
def test_a_tiny_domain_trains(train, folder, method):
    for name, keep in zip(CLASSES, (1, 1, 2), strict=True):
        for file in pictures(folder / "pen" / name)[keep:]:
            file.unlink()
    run = train(folder, method)
    assert run.task.sources.train[0].labels.tolist() == [0, 1, 2]
    assert "nan" not in str(read_csv(run.folder / "metrics.csv"))


def test_every_unreadable_file_is_named_and_can_be_skipped(train, folder, tmp_path):
    cut, empty, broken = folder / "pen/one/003.png", folder / "post/four/007.png", folder / "print/one/link.jpg"
    cut.write_bytes(cut.read_bytes()[:120])
    empty.write_bytes(b"")
    broken.symlink_to("nowhere")
    with pytest.raises(UserError, match="--skip-unreadable") as caught:
        train(folder)
    assert all(str(path) in str(caught.value) for path in (cut, empty, broken))
    assert not (tmp_path / "runs").exists()
    result = train(folder, skip_unreadable=True).result
    assert (result["n_train"] + result["n_val"], result["n_test"]) == (59, 29)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_pixel_limit_is_refused(train, folder):
    Image.new("1", (12000, 10001)).save(folder / "pen/one/huge.png")
    with pytest.raises(UserError, match=r"huge\.png: larger than the limit of 120 megapixels"):
        train(folder)


def test_a_cache_that_will_not_fit_is_refused(train, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(UserError, match="--cache-dir"):
        train(folder)


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        ("*/[fs]*", r"only one class was found.*\{domain\}/\{class\}"),
        ("p[er]*", "A target and at least one source"),
        ("pen", "needs two sources"),
        ("*", "holds no images"),
    ],
)
def test_too_little_data(train, folder, remove, message):
    for path in list(folder.glob(remove)):
        shutil.rmtree(path)
    with pytest.raises(UserError, match=message):
        train(folder)


def test_wrong_names_get_the_valid_ones(train, clean):
    with pytest.raises(UserError, match="Choose from: pen, post, print"):
        train(clean, target="pots")
    with pytest.raises(UserError, match=r"demo, digits_dg.*pacs"):
        train("pcas")
    with pytest.raises(UserError, match="too few folder levels"):
        train(clean / "pen")


def test_any_change_to_an_image_reaches_the_cache_and_the_hash(train, folder, tmp_path, monkeypatch):
    def run():
        return train(folder, "rf", cache_dir=tmp_path / "cache", image_size=8)

    file, names = folder / "pen/one/000.bmp", [run().folder.name]
    for colour in ("red", "blue"):  # added; then changed, with its size and date kept
        Image.new("RGB", (32, 32), colour).save(file)
        os.utime(file, (0, 0))
        names.append(run().folder.name)
    (folder / "post/one/000.png").unlink()
    names.append(run().folder.name)
    assert len(set(names)) == 4
    assert len(list(tmp_path.glob("cache/*-8px/*.u8"))) == 3
    monkeypatch.setattr(images, "decode_all", None)
    assert isinstance(run().task.test.pixels, np.memmap)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0.01, 0.99), st.integers(0, 99))
def test_a_seeded_split_is_a_stratified_partition(sizes, fraction, seed):
    classes = np.repeat([str(i) for i in range(len(sizes))], sizes)
    domain = Domain("d", classes.tolist(), [None] * len(classes), None)
    options = Options("er", seed=seed, val_fraction=fraction)
    (parts,) = draw_validation(Dataset("x", OWN, {}), [domain], [given_parts(OWN, domain)], options)
    assert set(parts) <= {"train", "val"}
    for label, size in enumerate(sizes):
        held = (classes[parts == "val"] == str(label)).sum()
        assert abs(held - fraction * size) <= 1
        assert (0 < held < size) or (size, held) == (1, 0)
