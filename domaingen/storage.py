"""Files that are never half written, and folders that one process writes at a time."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from domaingen.errors import note

FORMAT_VERSION = 1  # of checkpoints and result.json; see docs/formats.md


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


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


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
