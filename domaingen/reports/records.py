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
    row: dict[str, str] = field(default_factory=dict)  # as it stood there, with any columns of the user's

    def __getitem__(self, key: str) -> Any:
        return self.result[key]

    def get(self, key: str) -> Any:
        return self.result.get(key)

    def __post_init__(self) -> None:
        if self["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.folder or self.name} was written by a later release. Upgrade to read it.")
        if missing := {*IDENTITY, *NEEDED} - set(self.result):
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
            result |= {key: _number(row[key], float if key in SCORES else int) for key in SCORES + COUNTS if key in row}
            result |= {key: json.loads(row[key] or ("null" if key == "probes" else "")) for key in STRUCTURES}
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
    """A run that was deleted and trained again has two rows. Otherwise one run has one score."""
    for first, second in combinations(same_name, 2):
        if first.agrees_with(second):
            continue
        one_history = (
            first.folder
            or second.folder
            or any(
                other.origin == b.origin and other.agrees_with(a)
                for other in same_name
                for a, b in ((first, second), (second, first))
            )
        )
        if first.finished_at == second.finished_at or not one_history:
            raise UserError(
                f"{first.folder or first.origin} and {second.folder or second.origin} give the run {first.name} "
                "different scores. Remove one of them, or report them apart, each with an --out of its own."
            )


def read_records(places: Sequence[Path]) -> list[Record]:
    """Each training once, in the order of the CSVs; from its folder where there is one."""
    found: list[Record] = []
    for place in sorted(places, key=Path.is_dir):
        found += _from_folders(place) if place.is_dir() else _from_csv(place)
    if not found:
        raise UserError(f"there are no finished runs in {', '.join(map(str, places))}. Try: bash run_all.sh demo")
    by_name, records = defaultdict(list), dict[tuple[str, float], Record]()
    for record in found:
        by_name[record.name].append(record)
        earlier = records.setdefault(key := (record.name, record.finished_at), record)
        if record.folder:
            records[key] = replace(record, row=earlier.row)
    for same_name in by_name.values():
        _refuse_conflicts(same_name)
    return list(records.values())


def write_records(path: Path, records: Iterable[Record]) -> None:
    def row(record: Record) -> dict[str, Any]:
        plain = {key: record.get(key) for key in (*IDENTITY, *SCORES, *COUNTS, "data_hash")}
        rest = {key: value for key, value in record.result.items() if key not in (*plain, *STRUCTURES)}
        nested = {key: record.get(key) for key in STRUCTURES} | {"details": rest | {"data_hash": record["data_hash"]}}
        texts = {key: None if value is None else json.dumps(value, ensure_ascii=False) for key, value in nested.items()}
        ours = {"run": record.name, **plain, **texts}
        return ours | {column: cell for column, cell in record.row.items() if column not in ours}

    write_csv(path, map(row, records))
