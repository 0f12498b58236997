"""Finished runs, read from their folders and from runs.csv, to which rows are only ever added."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from domaingen.errors import UserError, note
from domaingen.method import METHODS, settings_of
from domaingen.options import Options
from domaingen.runs import stored_json
from domaingen.storage import FORMAT_VERSION, read_table, write_csv

SCORES = ("val_acc", "test_acc", "fresh_acc", "train_acc", "val_balanced_acc", "test_balanced_acc", "test_ece")
COUNTS = ("n_train", "n_val", "n_test", "selected_step", "format_version")
STRUCTURES = ("sources", "probes", "overrides", "config")  # JSON in the CSV, as is `details`, which has all the rest
IDENTITY = ("dataset", "method", "target", "seed")
NEEDED = ("format_version", "test_acc", "n_train", "data_hash", "sources", "overrides", "config")
ROUNDING = 0.0051  # a spreadsheet saves a number as it shows it


@dataclass(frozen=True)
class Record:
    name: str  # of the run's folder
    result: dict[str, Any]
    folder: Path | None = None  # unless it came from a CSV
    origin: Path | None = None  # that CSV
    cells: dict[str, str] = field(default_factory=dict)  # its row there, with any columns that the user has added

    def __getitem__(self, key: str) -> Any:
        return self.result[key]

    def get(self, key: str) -> Any:
        return self.result.get(key)

    def __post_init__(self) -> None:
        if self["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.folder or self.name} was written by a later release. Upgrade to read it.")
        missing = {*IDENTITY, *NEEDED} - set(self.result)
        if missing:
            raise KeyError(*sorted(missing))
        if self["method"] in METHODS:  # it may be one that somebody added to their own copy
            for name, default in settings_of(Options(self["method"])).items():  # for options newer than the run
                self["config"].setdefault(name, default)
        if self["config"].get("frozen") and self["config"]["recipe"] == "paper":  # as 0.2.1 could record it
            self["config"]["recipe"] = "strong"

    @property
    def finished_at(self) -> float:
        return self.get("finished_at") or 0.0

    def left_out(self, part: str) -> int:
        """How many images the leak guard took out of the `val` or the `test` set."""
        return (self.get("n_left_out") or {}).get(part, 0)

    @property
    def test_set(self) -> tuple[int, str]:
        """Tells apart the test sets that the guard has left of one target."""
        return self.left_out("test"), self.get("left_out_hash") or ""

    def agrees_with(self, other: "Record") -> bool:
        pairs = ((self.get(name), other.get(name)) for name in SCORES)
        return all(ours is None or theirs is None or abs(ours - theirs) <= ROUNDING for ours, theirs in pairs)


def _number(cell: str, kind: type) -> Any:
    """A spreadsheet may have given a score a decimal comma, and a count a separator of thousands."""
    if kind is int:
        cell = re.sub(r"[,. '\u00a0\u202f](?=\d{3}\b)", "", cell)
    return kind(float(cell.replace(",", "."))) if cell else None


def _from_csv(path: Path) -> Iterator[Record]:
    for line, row in read_table(path, ("run", *NEEDED)).rows.items():
        try:
            result: dict[str, Any] = {"data_hash": row["data_hash"]} | json.loads(row.get("details") or "{}")
            result |= {key: _number(row[key], float) for key in SCORES if key in row}
            result |= {key: _number(row[key], int) for key in COUNTS if key in row}
            result |= {key: json.loads(row[key]) for key in STRUCTURES if row[key] or key != "probes"}
            if any(not 0 <= (result.get(key) or 0) <= 100 for key in SCORES):
                raise ValueError("a score is not from 0 to 100")
            yield Record(row["run"], result | {key: result["config"][key] for key in IDENTITY}, None, path, row)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise UserError(f"{path}, line {line}, is not as report.py wrote it ({error!r})") from error


def _from_folders(place: Path) -> Iterator[Record]:
    for path in sorted(place.rglob("result.json")):
        result = stored_json(path) | {"finished_at": stored_json(path.with_name("timing.json")).get("finished_at")}
        try:
            if not result.get("trial"):
                yield Record(path.parent.name, result, path.parent)
        except (AttributeError, KeyError, TypeError):
            note(f"note: leaving out {path}, which is damaged or another tool's. If it is a run's, run that again.")


def _refuse_conflicts(same_name: list[Record]) -> None:
    """One run has one score. But a run that was deleted and trained again has two rows, with different dates."""

    def is_also_in(origin: Path | None, record: Record) -> bool:
        return any(other.origin == origin and other.agrees_with(record) for other in same_name)

    for first, second in combinations(same_name, 2):
        if first.agrees_with(second):
            continue
        has_a_folder = first.folder or second.folder
        one_file_has_both = is_also_in(first.origin, second) or is_also_in(second.origin, first)
        was_trained_again = first.finished_at != second.finished_at and (has_a_folder or one_file_has_both)
        if not was_trained_again:
            raise UserError(
                f"{first.folder or first.origin} and {second.folder or second.origin} give the run {first.name} "
                "different scores. Remove one of them, or report them apart, each with an --out of its own."
            )


def read_records(places: Sequence[Path]) -> list[Record]:
    """Each training comes once, in the order of the CSVs. It is read from its folder where there is one."""
    found: list[Record] = []
    for place in sorted(places, key=Path.is_dir):
        found += _from_folders(place) if place.is_dir() else _from_csv(place)
    if not found:
        raise UserError(f"there are no finished runs in {', '.join(map(str, places))}. Try: bash run_all.sh demo")
    by_name = defaultdict(list)
    records: dict[tuple[str, float], Record] = {}
    for record in found:
        by_name[record.name].append(record)
        key = (record.name, record.finished_at)
        earlier = records.setdefault(key, record)
        if record.folder:
            records[key] = replace(record, cells=earlier.cells)
    for same_name in by_name.values():
        _refuse_conflicts(same_name)
    return list(records.values())


def write_records(path: Path, records: Iterable[Record]) -> None:
    write_csv(path, map(_as_row, records))


def _as_row(record: Record) -> dict[str, Any]:
    row = {"run": record.name} | {key: record.get(key) for key in (*IDENTITY, *SCORES, *COUNTS, "data_hash")}
    details = {key: value for key, value in record.result.items() if key not in (*row, *STRUCTURES)}
    details["data_hash"] = record["data_hash"]  # a spreadsheet may take the hash in its own column for a number
    for key in STRUCTURES:
        row[key] = "" if record.get(key) is None else json.dumps(record[key], ensure_ascii=False)
    row["details"] = json.dumps(details, ensure_ascii=False)
    return row | {column: cell for column, cell in record.cells.items() if column not in row}
