"""Labels and domains from a CSV table with a row for each image."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from domaingen.data.folders import ImageFile, fold, normal, split_named
from domaingen.errors import UserError
from domaingen.options import COLUMNS, Flags, Options, flag
from domaingen.storage import column_name, read_table

NO_VALUE = ("", "nan", "n/a", "#n/a", "null", "?", "-")
# Only for suggesting a command: what other tools call these columns.
LABEL_WORDS = r"label|class|categor|target|diagnos|species|^y$|^dx$"
DOMAIN_WORDS = r"domain|cent(er|re)|site|hospital|source|camera|scanner|location"


def _name(cell: str) -> str:
    """A spreadsheet may have made 3.0 of 3."""
    return normal(re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(cell.replace("\0", " ").split())))


def _one_spelling(names: Iterable[str]) -> dict[str, str]:
    """`Red` and `red` are the commoner of the two, but the letters `A` and `a` stay apart."""
    counts = Counter(names)
    usual = {fold(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    return {name: name if len(name) == 1 else usual[fold(name)] for name in counts}


def _rows(
    table: Path, flags: Flags, needed: tuple[str, ...]
) -> tuple[dict[str, str], list[tuple[int, dict[str, str]]]]:
    """The title of each of COLUMNS, and the rows with their lines. A column that a flag names is needed too."""
    column = {name: column_name(flags.get(name, getattr(Options, name))) for name in COLUMNS}
    rows = list(read_table(table, column.values()))
    if not rows:
        raise UserError(f"{table} has no rows. Expected the columns path, label and domain, and a row for each image.")
    header = rows[0][1]
    for name, title in column.items():
        if title not in header and (name in needed or title != getattr(Options, name)):
            raise UserError(f"{table} has no column '{title}'. Give {flag(name)} one of: {', '.join(header)}")
    return column, rows


def _located(table: Path, listed: str) -> str:
    return os.path.abspath(table.parent / listed.replace("\\", "/"))


def listed_paths(table: Path, flags: Flags) -> list[str]:
    """In the table's order. It needs no labels."""
    column, rows = _rows(table, flags, ("path_column",))
    return [_located(table, row[column["path_column"]]) for _, row in rows]


def read_images(table: Path, flags: Flags) -> list[ImageFile]:
    """Without a domain column, all images are one domain."""
    column, rows = _rows(table, flags, ("path_column", "label_column"))
    images: dict[str, ImageFile] = {}
    split_of_group: dict[str, str] = {}
    for line, row in rows:
        place = f"{table}, line {line}"
        listed, *cells = (row.get(title) for title in column.values())
        label, domain, group, split = (None if cell is None else _name(cell) for cell in cells)
        for name, value in (("path_column", listed), ("label_column", label), ("domain_column", domain)):
            if value is not None and fold(value) in NO_VALUE:
                raise UserError(f"{place}: '{column[name]}' has no value. Fill it in, or remove the row.")
        path = _located(table, str(listed))
        if not os.path.isfile(path):
            raise UserError(f"{place}: there is no image {path}. Paths start from the table's folder.")
        if split and not (split := split_named(split)):
            raise UserError(f"{place}: the split '{cells[-1]}' is not train, val or test.")
        group = "" if fold(group or "") in NO_VALUE else fold(group or "")
        if group and split and split_of_group.setdefault(group, split) != split:
            raise UserError(f"{place}: group '{group}' is in both {split_of_group[group]} and {split}. Keep it in one.")
        image = ImageFile(path, (domain or normal(table.stem), str(label)), split or None, group)
        if images.setdefault(path, image) != image:
            raise UserError(f"{place}: {listed} has an earlier row that says otherwise. Remove one of them.")
    domains, labels = (_one_spelling(image.folders[i] for image in images.values()) for i in range(2))
    in_order = (image for _, image in sorted(images.items()))
    return [replace(image, folders=(domains[image.folders[0]], labels[image.folders[1]])) for image in in_order]


def refuse_if_it_holds_the_labels(table: Path, images: list[ImageFile], class_of_path: Mapping[str, str]) -> None:
    """For a table found in an image folder: it lists these images, with labels that are not their folders."""
    try:
        rows = [row for _, row in islice(read_table(table, ()), 5000)]
    except UserError:  # it is some other kind of file
        return
    by_name = defaultdict(list)
    for image in images:
        by_name[Path(image.path).stem].append(image.path)

    def folder_class(cell: str) -> str | None:
        listed = Path(cell.replace("\\", "/"))
        found = [path for path in by_name.get(listed.stem, ()) if not listed.parent.name or path.endswith(str(listed))]
        return class_of_path.get(found[0], "") if len(found) == 1 else None

    columns = list(rows[0]) if rows else []
    paths = next(
        (c for c in columns if 2 * sum(folder_class(row[c]) is not None for row in rows[:50]) > len(rows[:50])), None
    )
    labels = [c for c in columns if c != paths and re.search(LABEL_WORDS, c)]
    if paths is None or not labels:
        return
    for name in labels:
        pairs = {(row[name], folder) for row in rows if (folder := folder_class(row[paths])) is not None}
        folders = {folder for _, folder in pairs}
        if "" not in folders and len(pairs) == len(folders) == len({label for label, _ in pairs}):
            return  # it agrees with the folders
    domain = next((c for c in columns if re.search(DOMAIN_WORDS, c)), "COLUMN")
    words = ["--dataset", str(table), "--path-column", paths, "--label-column", labels[0], "--domain-column", domain]
    raise UserError(f"{table} gives these images other labels than their folders do. Use it: {shlex.join(words)}")
