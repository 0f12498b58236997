"""Which runs share a table, and which share a row. Each run stores the key of its row: see runs.table_row."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from domaingen.method import METHODS, Algorithm
from domaingen.options import DOMAINBED, NO_TARGET
from domaingen.reports.published import DOMAINBED_ERM
from domaingen.reports.records import Record
from domaingen.runs import BY_TARGET, CHOSEN
from domaingen.selection import DOMAINBED_RANGES

FAMILY = ("dataset", "method", "recipe", "backbone", "frozen", "anchored", "fit_head")  # these pick the preset
BUILT_ON_DEEPALL = ("deepall", "basic_adv", "er", "coral", "cdann", "groupdro", "mixup", "irm", "vrex", "mixstyle")
MIN_SHARE_USED = 0.85  # of a dataset by DomainBed's protocol, which leaves out a fifth of the target

Key = dict[str, Any]
ByRun = dict[tuple[str, int], float]  # a score for each target and seed


@dataclass
class Series:
    """The runs of one command, over targets and seeds. It makes one row of a table."""

    key: Key
    changed: set[str]  # the settings that differ from the preset
    records: list[Record]
    details: str = ""  # what its label says beside the method

    @property
    def method(self) -> str:
        return self.key["method"]

    @property
    def label(self) -> str:
        return self.method + self.details

    @property
    def title(self) -> str:
        return title_of(self.method) + self.details

    @property
    def lineage(self) -> list[str]:
        """Its baselines, from the plainest, and then the method."""
        return [*METHODS.get(self.method, Algorithm).baselines(), self.method]

    @property
    def family(self) -> list[str]:
        """What chose its preset, where that is not plain from the method."""
        backbone = self.key.get("backbone", "mlp")
        recipe = self.key.get("recipe", "paper")
        words = []
        if backbone not in (CHOSEN, BY_TARGET) and (backbone != "mlp" or self.lineage[0] == "deepall"):
            words.append(backbone)
        if recipe != "paper":
            words.append(recipe)
        return words + [name for name in ("frozen", "anchored", "fit_head") if self.key.get(name) is True]

    @property
    def targets(self) -> set[str]:
        return {record["target"] for record in self.records}

    @property
    def is_tested(self) -> bool:
        return NO_TARGET not in self.targets

    @property
    def is_domainbed(self) -> bool:
        return self.key.get("recipe") == DOMAINBED

    @property
    def follows_domainbed(self) -> bool:
        """It has a whole dataset and the ResNet-50, and changes only what a search there could."""
        published = DOMAINBED_ERM.get(self.records[0]["dataset"])
        if not published or self.family != ["resnet50", DOMAINBED]:
            return False
        fixed = set(METHODS["deepall"].option_names()) - {*DOMAINBED_RANGES, "search", "trials"}
        used = min(record["n_train"] + record["n_val"] + record["n_test"] for record in self.records)
        return not self.changed & fixed and used >= MIN_SHARE_USED * published.images

    @property
    def test_sets(self) -> dict[str, tuple[int, str]]:
        return {record["target"]: record.test_set for record in self.records}

    def scores(self, score: str = "test_acc") -> ByRun:
        scored = [record for record in self.records if record.get(score) is not None]
        return {(record["target"], record["seed"]): record[score] for record in scored}

    def differs_in(self, other: "Series") -> list[str]:
        """Of the settings that both have."""
        return [name for name, value in self.key.items() if other.key.get(name, value) != value]

    def has_baseline(self, other: "Series") -> bool:
        """The two must differ in one thing alone: the method, a part that is taken out, or the backbone."""
        different = self.differs_in(other)
        if different == ["method"]:
            is_the_users_own = self.lineage[0] == "deepall" and self.method not in BUILT_ON_DEEPALL
            return other.method in self.lineage or (other.method == "er" and is_the_users_own)
        if len(different) != 1 or different[0] in ("groups", "test_set", *other.changed):
            return False
        return different[0] in self.changed or self.label < other.label


def title_of(method: str) -> str:
    """A run may be of a method that somebody added to their own copy."""
    return METHODS[method].title if method in METHODS else method


def same_data(records: Iterable[Record]) -> list[list[Record]]:
    """Runs on one version of one dataset: no domain that two of them have read differs. The oldest come first."""
    by_hash: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.finished_at, record.name)):
        by_hash[record["dataset"], record["data_hash"]].append(record)
    tables: list[tuple[dict[str, str], list[Record]]] = []
    for (dataset, _), runs in by_hash.items():
        domains = {name: value for run in runs for name, value in (run.get("domain_hashes") or {}).items()}
        for known, table in tables:
            shared = known.keys() & domains.keys()
            if table[0]["dataset"] == dataset and shared and all(known[name] == domains[name] for name in shared):
                known.update(domains)
                table += runs
                break
        else:
            tables.append((domains, runs))
    return [table for _, table in tables]


def series_of(records: list[Record]) -> list[Series]:
    """Of a run that was trained again, the newest counts."""
    records = sorted(records, key=lambda record: record.finished_at)
    stored_keys = keys_of(records)
    folds = inner_folds(records)
    by_key: dict[str, Series] = {}
    for record, stored in zip(records, stored_keys, strict=True):
        key = whole_key(record, stored)
        domains = frozenset([*record["sources"], record["target"]])
        if key["sources"] and domains in folds:
            key["sources"] = f"the others of {in_words(sorted(domains))}"
        series = by_key.setdefault(as_text([key, record["target"] == NO_TARGET]), Series(key, set(), []))
        series.changed |= changed_settings(record, stored)
        series.records.append(record)
    for series in by_key.values():
        newest = {(record["target"], record["seed"], record.test_set): record for record in series.records}
        series.records = list(newest.values())

    rows = [row for series in by_key.values() for row in split_by_test_set(series)]
    add_labels([row for row in rows if row.is_tested])
    add_labels([row for row in rows if not row.is_tested])
    return sorted(
        rows, key=lambda row: ("backbone" in row.key, row.family, row.lineage[0], len(row.lineage), row.label)
    )


def as_text(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def whole_key(record: Record, stored: Key) -> Key:
    """The stored key lacks the options that are newer than the run, and those that --recipe auto is free to choose."""
    is_auto = stored.get("recipe") == "auto"
    key = {}
    for name, value in record["config"].items():
        if name not in ("target", "seed"):
            key[name] = stored.get(name, CHOSEN if is_auto else value)
    return key | {"search": stored.get("search", 0), "groups": record.get("grouped_by") or "none"}


def changed_settings(record: Record, stored: Key) -> set[str]:
    if stored.get("recipe") == "auto":
        names = stored.keys() - {*FAMILY, "sources", "search"}
    else:
        names = {name for name in record["overrides"] if stored.get(name) != CHOSEN}
    return names | {name for name in ("sources", "search") if stored.get(name)}


def inner_folds(records: list[Record]) -> set[frozenset[str]]:
    """The sets of domains within which --sources has held out each of several in turn. Such runs make one row."""
    targets_of = defaultdict(set)
    for record in records:
        if record["config"]["sources"] and record["target"] != NO_TARGET:
            targets_of[frozenset(record["sources"])].add(record["target"])
    held_out: dict[frozenset[str], set[str]] = defaultdict(set)
    for sources, targets in targets_of.items():
        if len(targets) == 1:  # otherwise these are fixed sources, which are tested on several targets
            held_out[sources | targets] |= targets
    return {domains for domains, targets in held_out.items() if len(targets) > 1}


def split_by_test_set(series: Series) -> list[Series]:
    """One row if each target has one test set. Otherwise the newest sets make a row, the ones before them the next."""
    test_sets: dict[str, list[tuple[int, str]]] = defaultdict(list)
    by_age = defaultdict(list)
    for record in sorted(series.records, key=lambda record: record.finished_at, reverse=True):
        known = test_sets[record["target"]]
        if record.test_set not in known:
            known.append(record.test_set)
        by_age[known.index(record.test_set)].append(record)
    if len(by_age) == 1:
        return [series]
    return [replace(series, key=series.key | {"test_set": age + 1}, records=by_age[age][::-1]) for age in by_age]


def in_words(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(str, value)) or "none"
    return str(value)


def add_labels(rows: list[Series]) -> None:
    """A label has the method, what was changed from its preset, and whatever else tells two rows apart."""

    def plain_label(row: Series) -> list[object]:
        return [row.method, row.family, {name: row.key.get(name) for name in row.changed}]

    for row in rows:
        shown = set(row.changed)
        if row.key.get("backbone") == BY_TARGET:
            shown.add("backbone")
        for twin in rows:
            if plain_label(twin) == plain_label(row):
                shown |= {name for name, value in row.key.items() if twin.key.get(name) != value}
        words = row.family + [f"{name}={in_words(value)}" for name, value in row.key.items() if name in shown]
        row.details = f" ({', '.join(words)})" if words else ""


def keys_of(records: list[Record]) -> list[Key]:
    """Runs of formats 1 and 2 store no key. Theirs is made from their settings, as their releases grouped them."""
    keys = [record.get("row") or older_key(record) for record in records]
    by_command = defaultdict(list)
    for record, key in zip(records, keys, strict=True):
        if record["format_version"] == 2:
            command = as_text([record.get("asked"), key.get("precision"), record["target"] == NO_TARGET])
            by_command[command].append((record["target"], key))
    for runs in by_command.values():
        variants = {(target, as_text(key)) for target, key in runs}
        if len(variants) == len({target for target, _ in runs}):  # each target has had one set of defaults
            first = dict(runs[0][1])
            differing = {name for _, key in runs for name in key if key[name] != first.get(name)}
            for _, key in runs:
                key.update(dict.fromkeys(differing, BY_TARGET))
    return keys


def older_key(record: Record) -> Key:
    asked = record.get("asked") or {}
    if asked.get("recipe") == "auto":
        return dict(asked)
    settings = {name: value for name, value in record["config"].items() if name not in ("target", "seed")}
    return settings | dict.fromkeys(record.get("chosen") or {}, CHOSEN) | asked
