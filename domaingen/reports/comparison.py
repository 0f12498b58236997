"""Finished runs to tables: mean and spread by target, the papers' figures, and paired differences."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import mean, stdev
from typing import Any

from domaingen.options import NO_TARGET
from domaingen.reports.published import TABLES, published_scores
from domaingen.reports.records import Record
from domaingen.training.algorithm import METHODS, Algorithm

MISSING = "missing"


@dataclass
class Setting:
    """One row of a table: the runs that differ in nothing but their target and seed."""

    config: dict[str, Any]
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
        config = self.config
        shown = {
            config.get("backbone", ""): config.get("backbone", "mlp") != "mlp" or self.lineage[0] == "deepall",
            "strong": config.get("recipe") == "strong",
            "frozen": config.get("frozen"),
        }
        return [word for word, applies in shown.items() if applies]

    @property
    def overrides(self) -> dict[str, Any]:
        return self.records[0]["overrides"]

    def measured_against(self, other: "Setting") -> str:
        """What to call `other` if it is this one's baseline: the two must differ in one thing alone."""
        changed = [key for key, value in self.config.items() if other.config.get(key, value) != value]
        if changed == ["method"]:
            return other.method if other.method in self.lineage else ""
        if len(changed) == 1 and changed[0] not in other.overrides:  # an ablation, or another backbone
            return other.label if changed[0] in self.overrides or self.label < other.label else ""
        return ""

    def scores(self, score: str = "test_acc") -> dict[tuple[str, int], float]:
        return {(r["target"], r["seed"]): r[score] for r in self.records if r.result.get(score) is not None}


def over_targets(scores: dict[tuple[str, int], float], targets: Sequence[str]) -> list[float]:
    """For each seed that has all of `targets`, its mean over them."""
    seeds = sorted({seed for _, seed in scores if all((target, seed) in scores for target in targets)})
    return [mean(scores[target, seed] for target in targets) for seed in seeds]


def mean_and_spread(values: Sequence[float]) -> str:
    if not values:
        return MISSING
    return f"{mean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "") + f" (n={len(values)})"


def mean_and_interval(differences: Sequence[float]) -> str:
    """With Student's 95% interval over seeds."""
    n = len(differences)
    if n < 2:
        return f"{differences[0]:+.2f} (n=1)" if n else MISSING
    from scipy.special import stdtrit

    centre, margin = mean(differences), stdtrit(n - 1, 0.975) * stdev(differences) / n**0.5
    return f"{centre:+.2f} [{centre - margin:+.2f}, {centre + margin:+.2f}] (n={n})"


@dataclass
class Comparison:
    """All the settings that were run on one version of one dataset."""

    dataset: str
    data_hash: str
    targets: list[str]
    settings: list[Setting]

    def columns(self) -> list[tuple[str | None, list[str]]]:
        """Each target, then the mean, with the targets that it covers."""
        return [*((target, [target]) for target in self.targets), (None, self.targets)]

    def header(self, first: str) -> list[str]:
        return [first, *self.targets, "mean"]

    def accuracy(self, score: str) -> list[list[str]]:
        grid = [self.header("method")]
        for setting in filter(lambda setting: setting.scores(score), self.settings):
            values = [over_targets(setting.scores(score), covered) for _, covered in self.columns()]
            grid.append([setting.label, *map(mean_and_spread, values)])
            if score == "test_acc":
                grid += self._beside_the_paper(setting, values)
        return grid

    def _beside_the_paper(self, setting: Setting, values: list[list[float]]) -> list[list[str]]:
        claims = [
            published_scores(setting.config, record["overrides"], record["n_train"]) for record in setting.records
        ]
        if not all(title for title, _ in claims):
            meant_as_the_papers = self.is_published and not {"strong", "frozen"} & set(setting.family)
            return [["  (shortened or off-protocol)", *[""] * len(values)]] * meant_as_the_papers
        title, published = claims[0]
        theirs = [published.get(target) for target, _ in self.columns()]
        gaps = [
            f"{mean(ours) - paper:+.2f}" if ours and paper else "" for ours, paper in zip(values, theirs, strict=True)
        ]
        return [[f"  paper ({title})", *(f"{paper:.2f}" if paper else "" for paper in theirs)], ["  gap", *gaps]]

    def paired_differences(self) -> list[list[str]]:
        grid = [self.header("difference")]
        for setting, baseline in product(self.settings, repeat=2):
            if name := setting.measured_against(baseline):
                ours, theirs = setting.scores(), baseline.scores()
                differences = {run: ours[run] - theirs[run] for run in ours.keys() & theirs.keys()}
                cells = [mean_and_interval(over_targets(differences, covered)) for _, covered in self.columns()]
                grid += [[f"{setting.label} minus {name}", *cells]] if differences else []
        return grid

    def long_form(self) -> list[dict[str, Any]]:
        """One row of plain numbers for each cell of the accuracy table."""
        rows = []
        for setting in self.settings:
            for target, covered in self.columns():
                values = over_targets(setting.scores(), covered)
                spread = round(stdev(values), 2) if len(values) > 1 else None
                cell = {"mean": round(mean(values), 2) if values else None, "std": spread, "n": len(values)}
                rows.append({"dataset": self.dataset, "method": setting.label, "target": target or "(mean)", **cell})
        return rows

    @property
    def is_published(self) -> bool:
        return any(table.dataset == self.dataset for table in TABLES)

    def caption(self) -> str:
        return self.dataset + ("" if self.is_published else " (not a benchmark of the papers)")


def _describe(value: Any) -> str:
    return "+".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def _label(settings: list[Setting]) -> None:
    """The method, what was changed from its preset, and whatever else tells two rows apart."""
    for setting in settings:
        kind = (setting.method, setting.family, setting.overrides)
        twins = [other for other in settings if (other.method, other.family, other.overrides) == kind]
        unlike = (key for twin in twins for key, value in setting.config.items() if twin.config.get(key) != value)
        keys = {*setting.overrides, *unlike}
        words = [f"{key}={_describe(value)}" for key, value in setting.config.items() if key in keys]
        words = [*setting.family, *words]
        setting.label = setting.method + (f" ({', '.join(words)})" if words else "")


def compare(records: Iterable[Record]) -> list[Comparison]:
    groups: dict[tuple[str, str], dict[str, Setting]] = defaultdict(dict)
    for record in records:
        if record["target"] != NO_TARGET:
            config = {key: value for key, value in record["config"].items() if key not in ("target", "seed")}
            settings = groups[record["dataset"], record["data_hash"]]
            settings.setdefault(json.dumps(config, sort_keys=True), Setting(config, [])).records.append(record)
    comparisons = []
    for (dataset, data_hash), by_config in sorted(groups.items()):
        rows = list(by_config.values())
        _label(rows)
        rows.sort(key=lambda s: ("backbone" in s.config, s.family, s.lineage[0], len(s.lineage), s.label))
        domains = {name for row in rows for record in row.records for name in (record["target"], *record["sources"])}
        comparisons.append(Comparison(dataset, data_hash, sorted(domains), rows))
    return comparisons
