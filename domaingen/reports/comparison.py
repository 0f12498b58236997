"""Finished runs to tables: mean and spread by target, the papers' figures, and paired differences."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import mean, stdev
from typing import Any

from domaingen.options import NO_TARGET
from domaingen.reports.grouping import Setting, rows_of, same_data
from domaingen.reports.published import TABLES, published_scores
from domaingen.reports.records import Record

MISSING, GUESSING = "missing", " no better than guessing"
RECALL_ROWS = 24  # shared among the methods, each with its worst classes

Scores = dict[tuple[str, int], float]  # by target and seed


def over_targets(scores: Scores, targets: Sequence[str]) -> list[float]:
    """For each seed that has all of `targets`, its mean over them."""
    seeds = sorted({seed for _, seed in scores if all((target, seed) in scores for target in targets)})
    return [mean(scores[target, seed] for target in targets) for seed in seeds if targets]


def mean_and_spread(values: Sequence[float]) -> str:
    if not values:
        return MISSING
    return f"{mean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "") + f" (n={len(values)})"


def mean_and_interval(differences: Sequence[float]) -> str:
    """With Student's 95% interval over seeds."""
    n = len(differences)
    if n < 2:
        return f"{differences[0]:+z.2f} (n=1)" if n else MISSING
    from scipy.special import stdtrit

    centre, margin = mean(differences), stdtrit(n - 1, 0.975) * stdev(differences) / n**0.5
    return f"{centre:+z.2f} [{centre - margin:+z.2f}, {centre + margin:+z.2f}] (n={n})"


def _validation(setting: Setting, score: str) -> str:
    values = over_targets(setting.scores(score), sorted(setting.targets))
    guessing = sum(bool(record.get("guessing")) for record in setting.records)
    return (mean_and_spread(values) if values else "") + (f", {guessing} run(s){GUESSING}" if guessing else "")


@dataclass
class Comparison:
    """All the settings that were run on one version of one dataset."""

    dataset: str
    data_hash: str
    targets: list[str]
    settings: list[Setting]
    untested: list[Setting]  # those with --target none
    has_other_versions: bool = False

    def columns(self, setting: Setting) -> list[tuple[str | None, list[str]]]:
        """Each target, then the mean, with the targets that it covers. A row with --sources covers those it has."""
        own = sorted(setting.targets) if setting.config["sources"] else self.targets
        return [*((target, [target] if target in own else []) for target in self.targets), (None, own)]

    def cells(self, setting: Setting, scores: Scores, describe: Callable[[Sequence[float]], str]) -> list[str]:
        return [describe(over_targets(scores, covered)) if covered else "" for _, covered in self.columns(setting)]

    def header(self, first: str) -> list[str]:
        return [first, *self.targets, "mean"]

    @property
    def records(self) -> list[Record]:
        return [record for setting in self.settings + self.untested for record in setting.records]

    @property
    def is_uneven(self) -> bool:
        return any(record.get("test_is_uneven") or record.get("val_is_uneven") for record in self.records)

    def accuracy(self, score: str) -> list[list[str]]:
        """With the same score on source validation, where there is one."""
        on_val, grid = score.replace("test", "val"), [self.header("method")]
        has_val = on_val != score and any(setting.scores(on_val) for setting in self.settings)
        grid[0] += ["validation"] if has_val else []
        for setting in filter(lambda setting: setting.scores(score), self.settings):
            row = [setting.label, *self.cells(setting, setting.scores(score), mean_and_spread)]
            grid.append([*row, _validation(setting, on_val)] if has_val else row)
            if score == "test_acc":
                grid += [row + [""] * (len(grid[0]) - len(row)) for row in self._beside_the_paper(setting)]
        return grid

    def _beside_the_paper(self, setting: Setting) -> list[list[str]]:
        claims = [published_scores(setting.config, setting.overrides, run["n_train"]) for run in setting.records]
        if not all(title for title, _ in claims):
            meant_as_the_papers = self.is_published and setting.config.get("recipe", "paper") == "paper"
            return [["  (shortened or off-protocol)"]] if meant_as_the_papers else []
        title, published = claims[0]
        theirs, gaps = [f"  paper ({title})"], ["  gap"]
        for target, covered in self.columns(setting):
            ours, paper = over_targets(setting.scores(), covered), published.get(target)
            theirs.append(f"{paper:.2f}" if paper else "")
            gaps.append(f"{mean(ours) - paper:+z.2f}" if ours and paper else "")
        return [theirs, gaps]

    def recalls(self) -> list[list[str]]:
        grid, at_most = [self.header("method: class")], max(2, RECALL_ROWS // max(1, len(self.settings)))
        for setting in self.settings:
            by_class: dict[str, Scores] = defaultdict(dict)
            for record in setting.records:
                for name, recall in (record.get("test_recall") or {}).items():
                    by_class[name][record["target"], record["seed"]] = recall
            for name in sorted(by_class, key=lambda name: mean(by_class[name].values()))[:at_most]:
                grid.append([f"{setting.label}: {name}", *self.cells(setting, by_class[name], mean_and_spread)])
        return grid

    def left_out(self, header: list[str]) -> list[list[str]]:
        """Rows that end a table with this header: how many images the leak guard took out of each set."""
        labels = defaultdict(list)
        for setting in self.settings if "mean" in header else self.untested:
            counts = {target: count for target, (count, _) in setting.test_sets.items()}
            counts["validation"] = max(record.left_out("val") for record in setting.records)
            labels[tuple(counts.get(column, 0) for column in header[1:])].append(setting.label)
        rows = []
        for cells, names in labels.items():
            title = "images left out" + (f" of {', '.join(names)}" if len(labels) > 1 else "")
            if any(cells):
                rows.append([title, *(str(count or "") for count in cells)])
        return rows

    def without_a_target(self) -> list[list[str]]:
        scores = {"val_acc": "validation"} | ({"val_balanced_acc": "balanced"} if self.is_uneven else {})
        rows = ([it.label, *(_validation(it, score) or MISSING for score in scores)] for it in self.untested)
        return [["method", *scores.values()], *rows]

    def paired_differences(self, score: str = "test_acc") -> list[list[str]]:
        grid = [self.header("difference")]
        for setting, baseline in product(self.settings, repeat=2):
            if name := setting.measured_against(baseline):
                ours, theirs = setting.scores(score), baseline.scores(score)
                comparable = dict(setting.test_sets.items() & baseline.test_sets.items())
                differences = {
                    run: ours[run] - theirs[run] for run in ours.keys() & theirs.keys() if run[0] in comparable
                }
                cells, paired = self.cells(setting, differences, mean_and_interval), sorted(dict(differences.keys()))
                if cells[-1] == MISSING and len(paired) > 1 and (partial := over_targets(differences, paired)):
                    cells[-1] = f"{mean_and_interval(partial)} on {len(paired)} targets"
                if differences:
                    grid.append([f"{setting.label} minus {name}", *cells])
        return grid

    def long_form(self) -> list[dict[str, Any]]:
        """One row of plain numbers for each cell of the accuracy table."""
        rows = []
        for setting in self.settings + self.untested:
            is_tested = NO_TARGET not in setting.targets
            for target, covered in self.columns(setting) if is_tested else [(NO_TARGET, [NO_TARGET])]:
                values = over_targets(setting.scores(), covered)
                row: dict[str, Any] = {"dataset": self.dataset, "method": setting.label, "target": target or "(mean)"}
                row["mean"] = round(mean(values), 2) if values else None
                row |= {"std": round(stdev(values), 2) if len(values) > 1 else None, "n": len(values)}
                for score in ("val_acc", "val_balanced_acc", "test_balanced_acc", "test_ece"):
                    others = over_targets(setting.scores(score), covered)
                    row[score] = round(mean(others), 4) if others else None
                row["guessing"] = sum(bool(run.get("guessing")) for run in setting.records if run["target"] in covered)
                row["n_left_out"] = sum(setting.test_sets.get(name, (0, ""))[0] for name in covered)
                rows += [row] if covered else []
        return rows

    def mixed_code(self) -> list[str]:
        """The rows whose runs did not all have the same method and network code."""
        codes = (
            {(r["config"].get("backbone"), r["code"]) for r in it.records if r.get("code")} for it in self.settings
        )
        return [it.label for it, own in zip(self.settings, codes, strict=True) if len(own) > len(dict(own))]

    @property
    def is_published(self) -> bool:
        return any(table.dataset == self.dataset for table in TABLES)

    def caption(self) -> str:
        version = f", data {self.data_hash[:6]}" if self.has_other_versions else ""
        return self.dataset + version + ("" if self.is_published else " (not a benchmark of the papers)")


def compare(records: Iterable[Record]) -> list[Comparison]:
    tables, comparisons = sorted(same_data(records), key=lambda table: table[0]["dataset"]), []
    versions = Counter(table[0]["dataset"] for table in tables)
    for table in tables:
        rows, dataset = rows_of(table), table[0]["dataset"]
        tested = [row for row in rows if NO_TARGET not in row.targets]
        targets = {target for row in tested for target in row.targets}
        targets |= {
            name for row in tested if not row.config["sources"] for run in row.records for name in run["sources"]
        }
        untested = [row for row in rows if NO_TARGET in row.targets]
        comparisons.append(
            Comparison(dataset, table[0]["data_hash"], sorted(targets), tested, untested, versions[dataset] > 1)
        )
    return comparisons
