"""Which runs share a table, and which share a row."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from domaingen.method import METHODS, Algorithm
from domaingen.options import NO_TARGET
from domaingen.reports.records import Record

FAMILY = ("dataset", "method", "recipe", "backbone", "frozen", "anchored")
CHOSEN, BY_TARGET = "(chosen)", "by target"


@dataclass
class Setting:
    """One row of a table: the runs of one command, over targets and seeds."""

    config: dict[str, Any]
    overrides: dict[str, Any]
    records: list[Record]
    label: str = ""

    @property
    def method(self) -> str:
        return self.config["method"]

    @property
    def lineage(self) -> list[str]:
        """Its baselines, from the plainest, and then the method."""
        return [*METHODS.get(self.method, Algorithm).baselines(), self.method]

    @property
    def family(self) -> list[str]:
        """What chose its preset, where that is not plain from the method."""
        backbone, recipe = self.config.get("backbone", "mlp"), self.config.get("recipe", "paper")
        shown = {
            backbone: backbone not in (CHOSEN, BY_TARGET) and (backbone != "mlp" or self.lineage[0] == "deepall"),
            recipe: recipe != "paper",
            **{name: self.config.get(name) is True for name in ("frozen", "anchored")},
        }
        return [word for word, applies in shown.items() if applies]

    @property
    def targets(self) -> set[str]:
        return {record["target"] for record in self.records}

    @property
    def test_sets(self) -> dict[str, tuple[int, str]]:
        return {record["target"]: record.test_set for record in self.records}

    def measured_against(self, other: "Setting") -> str:
        """What to call `other` if it is this one's baseline: the two must differ in one thing alone."""
        changed = [key for key, value in self.config.items() if other.config.get(key, value) != value]
        if changed == ["groups"]:  # these are other splits, not another method
            return ""
        if changed == ["method"]:
            return other.method if other.method in self.lineage else ""
        if len(changed) == 1 and changed[0] not in other.overrides:  # an ablation, or another backbone
            return other.label if changed[0] in self.overrides or self.label < other.label else ""
        return ""

    def scores(self, score: str = "test_acc") -> dict[tuple[str, int], float]:
        return {(r["target"], r["seed"]): r[score] for r in self.records if r.get(score) is not None}


def same_data(records: Iterable[Record]) -> list[list[Record]]:
    """Runs on one version of one dataset: no domain that two of them have read differs. The oldest come first."""
    tables: list[tuple[dict[str, str], list[Record]]] = []
    by_hash: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.finished_at, record.name)):
        by_hash[record["dataset"], record["data_hash"]].append(record)
    for (dataset, _), runs in by_hash.items():
        own = {name: value for run in runs for name, value in (run.get("domain_hashes") or {}).items()}
        for known, table in tables:
            shared = known.keys() & own.keys()
            if table[0]["dataset"] == dataset and shared and all(known[name] == own[name] for name in shared):
                known.update(own)
                table += runs
                break
        else:
            tables.append((own, runs))
    return [table for _, table in tables]


def _as_asked(record: Record) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the overrides, without what the sources chose."""
    config = {key: value for key, value in record["config"].items() if key not in ("target", "seed")} | {"search": 0}
    overrides, asked, chosen = dict(record["overrides"]), record.get("asked") or {}, record.get("chosen") or {}
    if asked.get("recipe") == "auto":
        chosen = config.keys() - {"search"}
        overrides = {key: value for key, value in asked.items() if key not in (*FAMILY, "sources")}
    overrides = {key: value for key, value in overrides.items() if key in asked or key not in chosen}
    config |= dict.fromkeys(chosen, CHOSEN) | asked
    config["groups"] = record.get("grouped_by") or "none"
    return config, overrides | {key: config[key] for key in ("sources", "search") if config[key]}


def _inner_folds(records: list[Record]) -> set[frozenset[str]]:
    """The sets of domains within which --sources has left out each of several in turn."""
    targets_within, targets_of = defaultdict(set), defaultdict(set)
    folds = [
        (frozenset(r["sources"]), r["target"]) for r in records if r["config"]["sources"] and r["target"] != NO_TARGET
    ]
    for sources, target in folds:
        targets_of[sources].add(target)
    for sources, target in folds:
        if len(targets_of[sources]) == 1:
            targets_within[sources | {target}].add(target)
    return {domains for domains, targets in targets_within.items() if len(targets) > 1}


def _join_over_targets(settings: list[Setting]) -> list[Setting]:
    """Defaults follow the sources' image size and class counts, so one command can differ from target to target."""
    by_command = defaultdict(list)
    for setting in settings:
        names = {name for record in setting.records for name in record.get("asked") or setting.config}
        key = [
            {name: setting.config[name] for name in names},
            setting.config.get("precision"),
            setting.config["groups"],
            NO_TARGET in setting.targets,
        ]
        by_command[json.dumps(key, sort_keys=True)].append(setting)
    joined = []
    for first, *others in by_command.values():
        targets = [target for setting in (first, *others) for target in setting.targets]
        if len(targets) == len(set(targets)):
            for other in others:
                first.config |= {
                    key: BY_TARGET for key, value in other.config.items() if first.config.get(key) != value
                }
                first.overrides, first.records = other.overrides | first.overrides, first.records + other.records
            others = []
        joined += [first, *others]
    return joined


def _by_test_set(setting: Setting) -> list[Setting]:
    """One row if each target has one test set. Otherwise the newest sets make a row, the ones before them the next."""
    test_sets: dict[str, list[tuple[int, str]]] = defaultdict(list)
    rows = defaultdict(list)
    for record in sorted(setting.records, key=lambda record: record.finished_at, reverse=True):
        known = test_sets[record["target"]]
        if record.test_set not in known:
            known.append(record.test_set)
        rows[known.index(record.test_set)].append(record)
    if len(rows) == 1:
        return [setting]
    return [Setting(setting.config | {"test_set": age + 1}, setting.overrides, rows[age][::-1]) for age in rows]


def _describe(value: Any) -> str:
    return "+".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def _label(settings: list[Setting]) -> None:
    """The method, what was changed from its preset, and whatever else tells two rows apart."""
    for setting in settings:
        kind = (setting.method, setting.family, setting.overrides)
        twins = [other for other in settings if (other.method, other.family, other.overrides) == kind]
        unlike = (key for twin in twins for key, value in setting.config.items() if twin.config.get(key) != value)
        keys = {*setting.overrides, *unlike, *(["backbone"] if setting.config.get("backbone") == BY_TARGET else [])}
        words = [f"{key}={_describe(value)}" for key, value in setting.config.items() if key in keys]
        words = [*setting.family, *words]
        setting.label = setting.method + (f" ({', '.join(words)})" if words else "")


def rows_of(records: list[Record]) -> list[Setting]:
    """Of a run that was trained again, the newest counts."""
    folds, by_config = _inner_folds(records), dict[str, Setting]()
    for record in sorted(records, key=lambda record: record.finished_at):
        config, overrides = _as_asked(record)
        domains = frozenset([*record["sources"], record["target"]])
        if config["sources"] and domains in folds:
            config["sources"] = overrides["sources"] = f"the others of {_describe(sorted(domains))}"
        key = json.dumps([config, record["target"] == NO_TARGET], sort_keys=True)
        by_config.setdefault(key, Setting(config, overrides, [])).records.append(record)
    for setting in by_config.values():
        newest = {(record["target"], record["seed"], record.test_set): record for record in setting.records}
        setting.records = list(newest.values())
    settings = [row for setting in _join_over_targets(list(by_config.values())) for row in _by_test_set(setting)]
    for untested in (False, True):
        _label([setting for setting in settings if (NO_TARGET in setting.targets) == untested])
    return sorted(settings, key=lambda s: ("backbone" in s.config, s.family, s.lineage[0], len(s.lineage), s.label))
