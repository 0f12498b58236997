"""Finished runs, read from their folders or from the runs.csv of an earlier report."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domaingen.errors import UserError
from domaingen.options import Options
from domaingen.storage import FORMAT_VERSION, write_csv
from domaingen.training.algorithm import METHODS
from domaingen.training.runs import settings_of

SCORES = ("val_acc", "test_acc", "fresh_acc", "train_acc")
COUNTS = ("n_train", "n_val", "n_test", "selected_step", "format_version")
STRUCTURES = ("sources", "probes", "overrides", "config")  # JSON, in the CSV
IDENTITY = ("dataset", "method", "target", "seed")


@dataclass(frozen=True)
class Record:
    name: str  # of the run's folder
    result: dict[str, Any]
    folder: Path | None = None  # unless it came from a CSV

    def __getitem__(self, key: str) -> Any:
        return self.result[key]

    def __post_init__(self) -> None:
        if self["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.folder or self.name} was written by a later release. Upgrade to read it.")
        if missing := {*IDENTITY, "test_acc", "n_train", "data_hash", "sources", "overrides", "config"} - set(
            self.result
        ):
            raise KeyError(*sorted(missing))
        if self["method"] in METHODS:  # it may be one that somebody added to their own copy
            for name, default in settings_of(Options(self["method"])).items():  # for options newer than the run
                self["config"].setdefault(name, default)
        if self["config"].get("frozen"):  # 0.2.1 could record "paper" for these
            self["config"]["recipe"] = "strong"


def _from_csv(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        table = csv.DictReader(file)
        for row in table:
            try:
                result: dict[str, Any] = {"data_hash": row["data_hash"]}
                result |= {key: json.loads(row[key] or "null") for key in (*SCORES, *COUNTS, *STRUCTURES)}
                yield Record(row["run"], result | {key: result["config"][key] for key in IDENTITY})
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{path}, line {table.line_num}, is not as report.py wrote it ({error!r})") from error


def _from_folder(path: Path) -> Record:
    try:
        return Record(path.parent.name, json.loads(path.read_bytes()), path.parent)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Delete it and run that command again.") from error


def read_records(places: Sequence[Path]) -> list[Record]:
    """Each run once, from its folder where there is one."""
    records: dict[str, Record] = {}
    for place in sorted(places, key=Path.is_dir):
        if not place.exists():
            raise UserError(f"there is no {place}. Give the --out folder of some runs, or a runs.csv.")
        found = map(_from_folder, sorted(place.rglob("result.json"))) if place.is_dir() else _from_csv(place)
        records |= {json.dumps([record["config"], record["data_hash"]], sort_keys=True): record for record in found}
    if not records:
        raise UserError(f"there are no finished runs in {', '.join(map(str, places))}. Try: bash run_all.sh demo")
    return sorted(records.values(), key=lambda record: record.name)


def write_records(path: Path, records: Iterable[Record]) -> None:
    def row(record: Record) -> dict[str, Any]:
        plain = {key: record.result.get(key) for key in (*IDENTITY, *SCORES, *COUNTS, "data_hash")}
        nested = {
            key: json.dumps(record.result[key], ensure_ascii=False) if record.result.get(key) is not None else None
            for key in STRUCTURES
        }
        return {"run": record.name, **plain, **nested}

    write_csv(path, map(row, records))
