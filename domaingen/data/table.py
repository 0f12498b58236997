"""Labels and domains from a table with a row for each image."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from domaingen.cli import as_arguments, program
from domaingen.data.folders import IMAGE_SUFFIXES, ImageFile, fold, normal, shared_length, split_named, walk
from domaingen.data.labels import (
    Cells,
    group_of,
    in_one_spelling,
    is_missing,
    meaning,
    one_hot_columns,
    one_hot_labels,
    refuse_several_labels,
    required_cells,
    tidy,
)
from domaingen.errors import UserError, note
from domaingen.options import COLUMNS, Flags, Options, flag
from domaingen.storage import Table, column_name, read_table

OPTIONAL_COLUMNS = ("domain_column", "group_column", "split_column")
NO_COLUMN = "none"
NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}
# What other tools call these columns. The words only ever lead to an error or a suggested command.
LABEL_WORDS = re.compile(r"label|class|categor|target|diagnos|species|^y$|^dx$")
DOMAIN_WORDS = re.compile(r"domain|cent(er|re)|site|hospital|source|camera|scanner|location")
GROUP_WORDS = re.compile(r"patient|subject|lesion|video|slide")
SAMPLED_ROWS = 50


class Files:
    """Finds the image that a cell names: by its path from the table's folder, or else by name below that folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = os.path.abspath(folder)

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for image in walk(self.folder, read_splits=False).images:
            paths[stem_of(image.path)].append(image.path)
        return paths

    def as_written(self, cell: str) -> str:
        return os.path.normpath(os.path.join(self.folder, cell.replace("\\", "/")))

    def matches(self, cell: str) -> list[str]:
        path = self.as_written(cell)
        if os.path.isfile(path):
            return [path]
        found = self.by_stem.get(stem_of(path), [])
        own_folder = os.path.dirname(path)
        if own_folder != self.folder and os.path.isdir(own_folder):  # a namesake elsewhere would be another image
            found = [other for other in found if other.startswith(own_folder + os.sep)]
        # Of a path from another machine, the last folders may still tell namesakes apart.
        written = fold(cell).replace("\\", "/").split("/")
        merits = [(shared_folders(written, other), fold(os.path.basename(other)) == written[-1]) for other in found]
        best = max(merits, default=None)
        return [other for other, merit in zip(found, merits, strict=True) if merit == best]


def stem_of(path: str) -> str:
    """A file's name without its image ending. A spreadsheet drops the leading zeros of a number, so this does too."""
    name = os.path.basename(path)
    stem, ending = os.path.splitext(name)
    name = tidy(stem if ending[1:].lower() in IMAGE_SUFFIXES else name)
    return name.lstrip("0") if name.isdigit() else fold(name)


def shared_folders(written: list[str], path: str) -> int:
    """How many of the folders just above the file are the same."""
    found = fold(path).split(os.sep)
    return shared_length([written[-2::-1], found[-2::-1]])


def open_table(path: Path, flags: Flags) -> tuple[Table, dict[str, str]]:
    """The table, and the column that it has for each option in COLUMNS. A column that a flag names must be there."""
    wanted = {option: column_name(flags.get(option, getattr(Options, option))) for option in COLUMNS}
    table = read_table(path, wanted.values())
    if not table.rows:
        raise UserError(f"{path} has no rows. Expected the columns path, label and domain, and a row for each image.")
    columns = {option: name for option, name in wanted.items() if name in table.titles}
    for option, name in wanted.items():
        is_optional = name == getattr(Options, option) or (name == NO_COLUMN and option in OPTIONAL_COLUMNS)
        if option not in columns and not is_optional:
            raise UserError(no_such_column(table, option, name))
    return table, columns


def no_such_column(table: Table, option: str, name: str) -> str:
    return f"{table.path} has no column '{name}'. Give {flag(option)} one of: {', '.join(filter(None, table.titles))}"


def has_labels(path: Path, flags: Flags) -> bool:
    table, columns = open_table(path, flags)
    return "label_column" in columns or bool(one_hot_columns(table, columns.values()))


def listed_paths(path: Path, flags: Flags) -> list[str]:
    """The images in the table's order. It needs no labels, and leaves a missing file for the reader to report."""
    table, columns = open_table(path, flags)
    if "path_column" not in columns:
        raise UserError(no_such_column(table, "path_column", Options.path_column))
    files = Files(path.parent)
    return [locate(files, row[columns["path_column"]], f"{path}, line {line}") for line, row in table.rows.items()]


def locate(files: Files, cell: str, place: str) -> str:
    found = files.matches(cell)
    if len(found) > 1:
        raise UserError(
            f"{place}: '{cell}' could be {found[0]} or {found[1]}. Give the paths in full, or move the table into the "
            "folder that holds its images."
        )
    return found[0] if found else files.as_written(cell)


def read_images(path: Path, flags: Flags) -> list[ImageFile]:
    """Without a domain column, all images are one domain."""
    table, columns = open_table(path, flags)
    files = Files(path.parent)
    one_hot = [] if "label_column" in columns else one_hot_columns(table, columns.values())
    if "path_column" not in columns or not ("label_column" in columns or one_hot):
        option = "label_column" if "path_column" in columns else "path_column"
        message = no_such_column(table, option, getattr(Options, option))
        command = suggest_command(table, files, flags)
        raise UserError(f"{message}. For example:\n  {command}" if command else message)

    domains = dict.fromkeys(table.rows, normal(path.stem))
    if "domain_column" in columns:
        domains = in_one_spelling(table, required_cells(table, columns["domain_column"]), {})
    if one_hot:
        labels = one_hot_labels(table, one_hot)
    else:
        labels = in_one_spelling(table, required_cells(table, columns["label_column"]), domains)
        refuse_several_labels(table, labels)
    splits = read_splits(table, columns["split_column"]) if "split_column" in columns else {}

    images: dict[str, ImageFile] = {}
    for line, row in table.rows.items():
        place = f"{path}, line {line}"
        cell = row[columns["path_column"]]
        if not cell:
            raise UserError(f"{place}: '{columns['path_column']}' has no value. Fill it in, or remove the row.")
        file = locate(files, cell, place)
        if not os.path.isfile(file):
            raise UserError(f"{place}: there is no image {cell} in or below {files.folder}. Correct or remove the row.")
        group = group_of(row[columns["group_column"]]) if "group_column" in columns else ""
        image = ImageFile(file, (domains[line], labels[line]), splits.get(line), group)
        if images.setdefault(file, image) != image:
            raise UserError(f"{place}: {cell} has an earlier row that says otherwise. Remove one of them.")
    return [images[file] for file in sorted(images)]


def read_splits(table: Table, column: str) -> Cells:
    """The split of each row that names one."""
    cells = {line: tidy(row[column]) for line, row in table.rows.items() if row[column]}
    counts = Counter(cells.values())
    # Where 1 is the commoner, it is more likely to mean "train".
    are_numbered = counts.keys() <= NUMBERED_SPLITS.keys() and counts["0"] > counts["1"]
    if are_numbered:
        note(f"note: {table.path}: reading the splits 0, 1 and 2 as train, val and test")
    splits = {}
    for line, cell in cells.items():
        split = NUMBERED_SPLITS[cell] if are_numbered else split_named(cell)
        if not split:
            raise UserError(
                f"{table.path}, line {line}: the split '{cell}' is not train, val or test. Correct it, or ignore "
                f"the column with --split-column {NO_COLUMN}"
            )
        splits[line] = split
    return splits


def find_path_column(table: Table, files: Files) -> str | None:
    """The column that names an image in most rows, and another one in each."""
    sample = list(table.rows.values())[:: len(table.rows) // SAMPLED_ROWS + 1]

    def images_named(name: str) -> int:
        return len({found for row in sample for found in files.matches(row[name])[:1]})

    # A row number can match files by chance, so the longer cell wins a tie.
    best = max(table.titles, key=lambda name: (images_named(name), len(sample[0][name])))
    return best if 2 * images_named(best) > len(sample) else None


def categorical_columns(table: Table) -> list[str]:
    """Those whose values recur, as classes, domains and groups do."""
    return [name for name in table.titles if name and 2 <= len(set(table.column(name))) <= max(2, len(table.rows) / 2)]


def suggest_command(table: Table, files: Files, given: Flags) -> str | None:
    """A command that reads this table, with the user's own column flags kept. None if it lists no labelled images."""
    flags = {option: given[option] for option in COLUMNS if given.get(option) not in (None, getattr(Options, option))}
    if "path_column" not in flags and Options.path_column not in table.titles:
        flags["path_column"] = find_path_column(table, files)
        if flags["path_column"] is None:
            return None
    taken = {*map(column_name, flags.values()), *(getattr(Options, option) for option in COLUMNS)}
    free = [name for name in categorical_columns(table) if name not in taken]

    def take(option: str, fitting: list[str]) -> None:
        if fitting and option not in flags and getattr(Options, option) not in table.titles:
            flags[option] = fitting[0]
            free.remove(fitting[0])

    one_hot = one_hot_columns(table, taken)
    if not one_hot or len(one_hot) == 2:  # two columns of 0 and 1 can be opposites by chance
        take("label_column", list(filter(LABEL_WORDS.search, free)))
    complete = [name for name in free if name not in one_hot and not any(map(is_missing, set(table.column(name))))]
    take("domain_column", list(filter(DOMAIN_WORDS.search, complete)))
    take("group_column", list(filter(GROUP_WORDS.search, free)))
    if not one_hot:
        take("label_column", free)
    if not (one_hot or "label_column" in flags or Options.label_column in table.titles):
        return None
    return shlex.join([*program("sweep"), *as_arguments({"dataset": str(table.path), **flags})])


def refuse_if_it_holds_the_labels(path: Path, class_of_path: Mapping[str, str]) -> None:
    """For a table in an image folder. `class_of_path` has every image; one outside any class folder has ''."""
    try:
        table = read_table(path, ())
    except UserError:  # it is some other kind of file
        return
    if not table.rows:
        return
    files = Files(path.parent)
    path_column = find_path_column(table, files)
    folders = Counter(class_of_path.values())
    folder_names = set(map(meaning, folders))
    columns = [name for name in categorical_columns(table) if name != path_column]

    def names_the_folders(column: str) -> bool:
        return {meaning(tidy(cell)) for cell in table.column(column)} >= folder_names

    def agrees_with_folders(column: str) -> bool:
        if path_column is None:
            sizes = Counter(table.column(column)).values()
            return names_the_folders(column) or sorted(sizes) == sorted(folders.values())
        pairs = {
            (meaning(tidy(row[column])), fold(class_of_path[file]))
            for row in list(table.rows.values())[:: len(table.rows) // 5000 + 1]
            for file in files.matches(row[path_column])[:1]
            if file in class_of_path
        }
        labels = {label for label, _ in pairs}
        classes = {name for _, name in pairs}
        return "" not in classes and len(pairs) == len(labels) == len(classes)

    has_a_row_for_each_image = abs(len(table.rows) - len(class_of_path)) <= 0.1 * len(class_of_path)
    if path_column is None and not has_a_row_for_each_image and not any(map(names_the_folders, table.titles)):
        return
    if any(LABEL_WORDS.search(name) and agrees_with_folders(name) for name in table.titles if name != path_column):
        return
    others = [name for name in columns if not agrees_with_folders(name)]
    has_labels = any(map(LABEL_WORDS.search, others)) or (path_column is not None and "" in folders)
    if not (others and (has_labels or are_ids(set(folders)))):
        return
    problem = f"{path} seems to hold the labels of these images, and their folders do not."
    otherwise = "Move it elsewhere if the folders are the classes."
    command = suggest_command(table, files, {})
    if command:
        raise UserError(f"{problem} {otherwise} Otherwise use the table:\n  {command}")
    raise UserError(f"{problem} Add a column 'path' to it, and give it as --dataset. {otherwise}")


def are_ids(names: set[str]) -> bool:
    """Whether folders are named as patients, slides and batches are. Classes may count up too, or be `class_1`."""
    have_digits = all(re.search(r"\d", name) for name in names)
    count_up = all(name.isdecimal() and int(name) <= len(names) for name in names)
    return have_digits and not count_up and not any(LABEL_WORDS.search(fold(name)) for name in names)
