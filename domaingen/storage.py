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
from typing import Any, BinaryIO, NamedTuple

from domaingen.errors import UserError, note

FORMAT_VERSION = 3  # of checkpoints and result.json; see docs/runs.md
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
    return text[1:] if text.startswith("'") and as_cell(text[1:]) == text else text


def column_name(title: str) -> str:
    return " ".join(title.split()).casefold()


class Table(NamedTuple):
    path: Path
    titles: dict[str, str]  # of each column, as the file spells it; the keys are those of `rows`
    rows: dict[int, dict[str, str]]  # by line number

    def column(self, name: str) -> list[str]:
        return [row[name] for row in self.rows.values()]


def read_table(path: Path, wanted: Collection[str]) -> Table:
    """A CSV file however a spreadsheet saved it, or JSON Lines. Columns go by their `column_name`."""
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if path.suffix.lower() == ".jsonl":
        return _read_json_lines(path, lines)
    return _read_csv(path, lines, wanted)


def _read_json_lines(path: Path, lines: list[str]) -> Table:
    def as_text(value: object) -> str:
        if isinstance(value, list):
            return "|".join(map(as_text, value))
        return "" if value is None else str(value).strip()

    titles: dict[str, str] = {}
    rows = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = dict(json.loads(line).items())
        except (AttributeError, ValueError):
            raise UserError(f"{path}, line {number}: this is not a JSON object. Correct or remove it.") from None
        titles |= {column_name(key): key for key in record}
        rows[number] = {column_name(key): as_text(value) for key, value in record.items()}
    blank = dict.fromkeys(titles, "")
    return Table(path, titles, {number: blank | row for number, row in rows.items()})


def _cells(lines: list[str], delimiter: str, strict: bool = False) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), [])


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """Its index and its delimiter. It is the first line with the most `wanted` columns, so a title may precede it."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool]:
        index, delimiter = candidate
        names = set(map(column_name, _cells(lines[index : index + 1], delimiter))) - {""}
        return len(names & set(wanted)), len(names) > 1

    return max(product(range(20), ",;\t|"), key=merit)


def _swallows_rows(lines: list[str], delimiter: str, columns: int) -> bool:
    """Whether a row of several lines comes from a stray quotation mark, and not from a line break in a cell."""
    try:
        cells = _cells(lines, delimiter, strict=True)
    except csv.Error:
        return True
    # In prose, a comma is followed by a space.
    separators = [cell.replace(f"{delimiter} ", "").count(delimiter) for cell in cells if "\n" in cell]
    return max(separators, default=0) >= columns - 1


def _read_csv(path: Path, lines: list[str], wanted: Collection[str]) -> Table:
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _find_header(lines, wanted)
    titles = [title.strip() for title in _cells(lines[start : start + 1], delimiter)]
    header = list(map(column_name, titles))
    for name in wanted:
        if header.count(name) > 1:
            raise UserError(f"{path} has two columns named '{name}'. Rename one.")

    rows = {}
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    last_line = start + 1
    for cells in reader:
        line = last_line + 1
        last_line = start + 1 + reader.line_num
        if last_line > line and _swallows_rows(lines[line - 1 : last_line], delimiter, len(header)):
            raise UserError(
                f"{path}, line {line}: a quotation mark is not closed, and hides the rows below. Remove it."
            )
        cells = [from_cell(cell.strip()) for cell in cells]
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: there are more cells than columns. Quote text that holds '{delimiter}'."
            )
        repeats_header = [cell.casefold() for cell in cells] == header
        if any(cells) and not repeats_header:
            rows[line] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    return Table(path, dict(zip(header, titles, strict=True)), rows)


def stamp(path: str | Path) -> list[object]:
    """It changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:  # a broken link; decoding reports it
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]  # ctime: copies can keep their mtime
