"""Files that are never half written, and folders that one process writes at a time."""

import csv
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO

from domaingen.errors import UserError, note

FORMAT_VERSION = 2  # of checkpoints and result.json; see docs/runs.md
DAMAGED_ARRAYS = (
    FileNotFoundError,
    ValueError,
    EOFError,
    KeyError,
    zipfile.BadZipFile,
)  # from a .npz, which has checksums


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`path` keeps its old content until the new one is whole and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Holds `folder` for this process. The lock ends with the process, however that ends."""
    from filelock import FileLock, Timeout  # slow to import, and --help does not need it

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note(f"waiting for another process that is writing {folder}")
        lock.acquire()
    try:
        for leftover in folder.glob(".*.[0-9]*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def as_cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) and not re.fullmatch(r"[+-]?\d+(\.\d+)?|[+-]", value):
        return f"'{value}"
    return value


def write_csv(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    lines: list[Iterable[object]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(as_cell, line) for line in lines)
    write_text(path, text.getvalue())


def slug(name: str) -> str:
    """A user's name as part of a file name that needs no quoting."""
    return re.sub(r"\W+", "_", name).strip("_")[:24] or "_"


def digest(value: object) -> str:
    """A stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def from_cell(text: str) -> str:
    """Undoes `as_cell`."""
    return text[1:] if as_cell(text[1:]) == text else text


def column_name(title: str) -> str:
    return " ".join(title.split()).casefold()


def read_table(path: Path, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of a CSV file with its line, by column names in lower case, however a spreadsheet saved it.

    The header is the first line that names the most of the `wanted` columns, so a title may stand above it.
    """
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None

    def names(at: int, delimiter: str) -> list[str]:
        cells = next(csv.reader(lines[at : at + 1], delimiter=delimiter, skipinitialspace=True), [])
        return list(map(column_name, cells))

    csv.field_size_limit(2**31 - 1)
    start, delimiter = max(
        product(range(20), ",;\t|"), key=lambda it: (len(set(names(*it)) & set(wanted)), len(names(*it)) > 1)
    )
    header = names(start, delimiter)
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise UserError(f"{path} has two columns named '{twice[0]}'. Rename one.")
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line, cells = start + 1 + reader.line_num, [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: there are more cells than columns. Quote text that holds '{delimiter}'."
            )
        if any(cells) and [cell.casefold() for cell in cells] != header:
            yield line, dict.fromkeys(header, "") | dict(zip(header, map(from_cell, cells), strict=False))


def stamp(path: str | Path) -> list[object]:
    """It changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:  # a broken link; decoding reports it
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]  # ctime: copies can keep their mtime
