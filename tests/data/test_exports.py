"""Tables as Kaggle, Roboflow, Hugging Face and spreadsheets export them."""

import json
import shlex
import shutil
from collections import Counter

import pytest
from helpers import pictures, run_script
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datasets import open_dataset
from domaingen.data.labels import meaning, tidy
from domaingen.errors import UserError
from domaingen.sweeps.suites import parse_arguments

THREE = ("forest", "industrial", "river")


def write_images(root, names):
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), i).save(root / name)


def write_rows(path, header, rows):
    path.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return path


def relabelled(root, labels, header="path,label"):
    write_images(root, [f"{k}.png" for k in range(36)])
    return write_rows(root / "labels.csv", header, (f"{k}.png,{labels[k % len(labels)]}" for k in range(36)))


def listed(dataset, **flags):
    (domain,) = open_dataset({"dataset": str(dataset), **flags}).domains.values()
    return domain


def by_suggested_command(dataset):
    """The dataset as it is read by the command that its error ends with."""
    with pytest.raises(UserError) as caught:
        open_dataset({"dataset": str(dataset)})
    _, flags = parse_arguments("", shlex.split(str(caught.value).splitlines()[-1])[2:])
    return open_dataset(flags)


def class_counts(dataset):
    return Counter(name for domain in dataset.domains.values() for name in domain.classes)


def bare_ids(root):
    write_images(root, [f"train_images/{k:03}e.png" for k in range(36)] + ["test_images/new.png"])
    return write_rows(root / "train.csv", "id_code,diagnosis", (f"{k:03}e,{THREE[k % 3]}" for k in range(36)))


def ids_that_lost_their_zeros(root):
    write_images(root, [f"train/{k:05}.jpg" for k in range(36)])
    return write_rows(root / "train.csv", "Id;Category", (f"{k},0;{THREE[k % 3]}" for k in range(36)))


def another_machine(root):
    write_images(root, [f"batch_{k // 18}/{k % 18}.png" for k in range(36)])
    rows = (rf"C:\Users\Ann\batch_{k // 18}\{k % 18}.PNG,{THREE[k % 3]}" for k in range(36))
    return write_rows(root / "labels.csv", "file,label", rows)


def one_hot(root):
    write_images(root, [f"shot{k}.jpg" for k in range(36)])
    rows = (f"shot{k}.jpg, " + ", ".join(f"{k % 3 == c:.1f}" for c in range(4)) for k in range(36))
    return write_rows(root / "_classes.csv", "filename, forest, industrial, river, UNK", rows)


def json_lines(root):
    write_images(root, [f"batch_{k // 18}/{k}.jpg" for k in range(36)])
    rows = [json.dumps({"file_name": f"batch_{k // 18}/{k}.jpg", "label": THREE[k % 3]}) for k in range(36)]
    return write_rows(root / "metadata.jsonl", "", rows)


def waterbirds(root):
    write_images(root, [f"{k // 9:03}.Gull/{k}.jpg" for k in range(36)])
    rows = (f"{k},{k // 9:03}.Gull/{k}.jpg,{THREE[k % 3]},{(0, 0, 1, 2)[k % 4]},/b/{k}0.jpg" for k in range(36))
    return write_rows(root / "metadata.csv", "img_id,img_filename,y,split,place_filename", rows)


def unusual_label_column(root):
    write_images(root, [f"slide_{k // 9}/{k}.png" for k in range(36)])
    rows = (f"{k}.png,{k // 9},{THREE[k % 3]},{'ab'[k // 18]}" for k in range(36))
    return write_rows(root / "patches.csv", "image,slide,finding,hospital", rows)


EXPORTS = [bare_ids, ids_that_lost_their_zeros, another_machine, one_hot, json_lines, waterbirds, unusual_label_column]


@pytest.mark.parametrize("export", EXPORTS)
def test_the_command_that_an_error_suggests_reads_the_export(tmp_path, export):
    root = tmp_path / "my data"
    table = export(root)
    for given_first in (root, table):
        assert class_counts(by_suggested_command(given_first)) == dict.fromkeys(THREE, 12)


def test_the_suggestion_names_the_domains_and_the_groups(tmp_path):
    dataset = by_suggested_command(unusual_label_column(tmp_path))
    assert {name: set(domain.groups) for name, domain in dataset.domains.items()} == {"a": {"0", "1"}, "b": {"2", "3"}}


def test_a_suggested_command_runs_from_any_folder(tmp_path):
    bare_ids(tmp_path / "kaggle")
    refused = run_script("datasets.py", "check", "kaggle", cwd=tmp_path)
    shell, script, *flags = shlex.split(refused.stderr.splitlines()[-1])
    assert shell == "bash" and (tmp_path / script).is_file()
    assert "--target none" in run_script("sweep.py", *flags, "--dry-run", cwd=tmp_path).stdout


def test_a_name_that_two_files_have_is_an_error(tmp_path):
    table = bare_ids(tmp_path)
    shutil.copy(tmp_path / "train_images/007e.png", tmp_path / "test_images")
    with pytest.raises(UserError, match=r"line 9: '007e' could be .*test_images.* or .*train_images"):
        listed(table, path_column="id_code", label_column="diagnosis")


def test_a_deleted_image_is_not_replaced_by_its_namesake(tmp_path):
    write_images(tmp_path, ["cat/1.png", "dog/2.png"])
    with pytest.raises(UserError, match=r"line 3: there is no image dog/1\.png"):
        listed(write_rows(tmp_path / "labels.csv", "path,label", ["dog/2.png,dog", "dog/1.png,dog"]))


def test_a_one_hot_row_with_two_classes_is_named(tmp_path):
    table = one_hot(tmp_path)
    table.write_text(table.read_text().replace("shot4.jpg, 0.0", "shot4.jpg, 1"))
    with pytest.raises(UserError, match="line 6: there is a 1 under 'forest', 'industrial'"):
        listed(table, path_column="filename")


def test_a_stray_cell_among_one_hot_columns_is_named(tmp_path):
    table = one_hot(tmp_path)
    table.write_text(table.read_text().replace("shot4.jpg, 0.0", "shot4.jpg, #REF!"))
    with pytest.raises(UserError, match="line 6: 'forest' holds '#REF!'"):
        listed(table, path_column="filename")


def test_numbered_splits_are_read_and_any_optional_column_can_be_ignored(tmp_path):
    flags = {"path_column": "img_filename", "label_column": "y"}
    table = waterbirds(tmp_path)
    assert Counter(listed(table, **flags).splits) == {"train": 18, "val": 9, "test": 9}
    table = relabelled(tmp_path, ["a,1,x,p", "b,1,y,q", "c,0,z,r"], "path,label,split,domain,group")
    with pytest.raises(UserError, match=r"line 2: the split '1' .* --split-column none"):
        listed(table)
    domain = listed(table, split_column="none", domain_column="none", group_column="None")
    assert (len(domain.paths), set(domain.splits), set(domain.groups)) == (36, {None}, {""})


@pytest.mark.parametrize("rows", ["one for each patch", "one for each slide"])
def test_slides_never_become_the_classes(tmp_path, rows):
    write_images(tmp_path, [f"patches/patient_{k // 12:03}_node_1/x_{96 * k}.png" for k in range(48)])
    if rows == "one for each patch":
        write_rows(
            tmp_path / "metadata.csv", ",patient,x,tumor", (f"{k},{k // 12},{96 * k},{k % 2}" for k in range(48))
        )
    else:
        write_rows(tmp_path / "metadata.csv", "slide,tumor", (f"patient_{k:03}_node_1,{k % 2}" for k in range(4)))
    with pytest.raises(UserError, match=r"metadata\.csv seems to hold the labels"):
        listed(tmp_path)


@pytest.mark.parametrize("header", ["file,label,day", "file,note,day"])
def test_a_table_that_does_not_contradict_the_folders_changes_nothing(folder, header):
    rows = (f"{path.relative_to(folder)},{path.parent.name},{int(path.stem) % 2}" for path in pictures(folder))
    write_rows(folder / "notes.csv", header, rows)
    assert class_counts(open_dataset({"dataset": str(folder)})) == {"four": 30, "one": 30, "seven": 30}


@pytest.mark.parametrize("name", ["test", "Test_images", "val", "unlabelled"])
def test_unlabelled_images_beside_the_classes_are_no_class(tmp_path, name):
    write_images(tmp_path, [f"{(*THREE, name)[k % 4]}/{k}.png" for k in range(36)])
    with pytest.raises(UserError, match=f"the folder '{name}' stands beside"):
        listed(tmp_path)


def test_a_competitions_unlabelled_test_folder_is_ignored_however_large(tmp_path):
    write_images(tmp_path, [f"train/{THREE[k % 3]}/{k}.png" for k in range(9)] + [f"test/{k}.png" for k in range(20)])
    assert Counter(listed(tmp_path).classes) == dict.fromkeys(THREE, 3)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["-", "+", "++"], ["+", "++", "-"]),
        (["10", "50", '"10,000"'], ["10", "10,000", "50"]),
        (["10", "10.000", "0.5"], ["0.5", "10", "10.000"]),
        (["3", "3.0", '"3,00"', "2.5", "2.50", "2.5"], ["2.5", "3"]),
        (["3", "3.000000e+00", "1.0E+02", "100"], ["100", "3"]),
        (["A", "a", "b"], ["A", "a", "b"]),
        (["hot", "dog", "hot dog"], ["dog", "hot", "hot dog"]),
        (["None", "#1", '"tench, Tinca tinca"'], ["#1", "None", "tench, Tinca tinca"]),
        (["red"] * 17 + ["Red"] + ["green"] * 18, ["green", "red"]),
    ],
)
def test_labels_that_are_classes(tmp_path, labels, classes):
    assert sorted(set(listed(relabelled(tmp_path, labels)).classes)) == classes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["AA", "Aa", "aa"], "'AA', 'Aa', 'aa'"),
        *(([*THREE, cell], f"line 5: 'label' holds '{cell[:4]}") for cell in ("#VALUE!", "#N/A", "#WERT!", "NA", "-")),
        ([*THREE, "forest river", "industrial river"], "line 5: 'forest river' holds several"),
        ([*THREE, "forest|lake"], r"line 5: 'forest\|lake' holds several"),
        ([*THREE, '"forest, river"'], "line 5: 'forest, river' holds several"),
        (["['a']", "\"['a', 'b']\""], "line 3: .* holds several"),
    ],
)
def test_labels_that_are_errors(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        listed(relabelled(tmp_path, labels))


def test_a_stray_spelling_gets_a_note(tmp_path, capsys):
    listed(relabelled(tmp_path, ["red"] * 17 + ["Red"] + ["green"] * 18))
    assert "reading 'Red' as 'red'" in capsys.readouterr().err


def test_an_unknown_group_is_no_group(tmp_path):
    table = relabelled(tmp_path, ["a,NA", "b,#REF!", "a,7", "b,7.0", "a,"], "path,label,group")
    assert set(listed(table).groups) == {"", "7"}


@pytest.mark.parametrize("later_note", ["", '"dark', 'about 5"'])
def test_an_unclosed_quotation_mark_is_named_by_its_line(tmp_path, later_note):
    notes = {24: '"blurry', 30: later_note}
    table = relabelled(tmp_path, [f"{THREE[k % 3]},{notes.get(k, '')}" for k in range(36)], "path,label,notes")
    with pytest.raises(UserError, match="line 26: a quotation mark is not closed"):
        listed(table)


def test_a_line_break_within_a_note_loses_no_row(tmp_path):
    table = relabelled(tmp_path, ['a,"blurry, dark,\nand, I think, ""wet"""', "b,"], "path,label,notes")
    assert len(listed(table).paths) == 36


@given(st.integers(0, 10**9), st.integers(0, 10**9))
def test_numbers_are_one_class_exactly_when_they_are_equal(a, b):
    def spellings(number):
        return {meaning(tidy(text)) for text in (str(number), f"{number:,}", f"{number}.0", f"{number},00")}

    assert len(spellings(a) | spellings(b)) == len({a, b})
