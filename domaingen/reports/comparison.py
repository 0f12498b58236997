"""Finished runs to tables: mean and spread by target, the papers' figures, and paired differences."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import mean, stdev
from typing import Any

from domaingen.options import NO_TARGET
from domaingen.reports.grouping import ByRun, Series, same_data, series_of, title_of
from domaingen.reports.published import DOMAINBED_ERM, ERM_LABEL, TABLES, published_scores
from domaingen.reports.records import Record
from domaingen.reports.tables import Cell, Number, Row, Table

MISSING = "missing"
RECALL_ROWS = 24  # they are shared among the methods, each of which shows its worst classes

Summarise = Callable[[list[float], list[str]], Number]  # takes a value for each seed, and the targets that they cover


def by_seed(scores: ByRun, targets: Sequence[str]) -> dict[int, float]:
    """For each seed that has all of `targets`, its mean over them."""
    seeds = sorted({seed for _, seed in scores if all((target, seed) in scores for target in targets)})
    return {seed: mean(scores[target, seed] for target in targets) for seed in seeds if targets}


def over_targets(scores: ByRun, targets: Sequence[str]) -> list[float]:
    return list(by_seed(scores, targets).values())


def mean_and_spread(values: Sequence[float]) -> Number:
    return Number(mean(values), stdev(values) if len(values) > 1 else None, len(values))


def mean_and_standard_error(values: Sequence[float]) -> Number:
    n = len(values)
    return Number(mean(values), stdev(values) / n**0.5 if n > 1 else None, n)


def mean_and_interval(differences: Sequence[float], resolution: float = 0.0) -> Number:
    """Student's 95% interval over seeds. Seeds can agree by chance, so it is at least `resolution` either way."""
    from scipy.special import stdtrit  # slow to import

    n = len(differences)
    margin = max(resolution, stdtrit(n - 1, 0.975) * stdev(differences) / n**0.5) if n > 1 else None
    return Number(mean(differences), margin, n, is_difference=True)


@dataclass
class Comparison:
    """All the commands that were run on one version of one dataset."""

    dataset: str
    data_hash: str
    targets: list[str]
    tested: list[Series]
    untested: list[Series]  # those with --target none
    has_other_versions: bool = False

    @property
    def records(self) -> list[Record]:
        return [record for series in self.tested + self.untested for record in series.records]

    @property
    def is_uneven(self) -> bool:
        return any(record.get("test_is_uneven") or record.get("val_is_uneven") for record in self.records)

    @property
    def is_published(self) -> bool:
        return self.dataset in DOMAINBED_ERM or any(table.dataset == self.dataset for table in TABLES)

    @property
    def name(self) -> str:
        version = f", data {self.data_hash[:6]}" if self.has_other_versions else ""
        return self.dataset + version + ("" if self.is_published else " (not a benchmark of the papers)")

    def tables(self) -> list[Table]:
        """Those that have any rows."""
        tables = [
            self.accuracy("test_acc", "accuracy", "target accuracy"),
            self.accuracy("fresh_acc", "fresh", "accuracy on fresh images at the target's angle,"),
            self.paired_differences("test_acc", "paired", "paired differences"),
            self.paired_differences("fresh_acc", "paired-fresh", "paired differences on fresh images"),
        ]
        if self.is_uneven:
            tables += [
                self.accuracy("test_balanced_acc", "balanced", "balanced accuracy"),
                self.paired_differences(
                    "test_balanced_acc", "paired-balanced", "paired differences of balanced accuracy"
                ),
                self.recalls(),
            ]
        tables = [table for table in tables if table.rows]
        for table in tables:
            table.rows += images_left_out(self.tested, table.header)
        if self.untested:
            tables.append(self.without_a_target())
        return tables

    def by_target(self, key: str, title: str, first_column: str, marks_best: bool = True) -> Table:
        return Table(key, f"{self.name}: {title}", [first_column, *self.targets, "mean"], marks_best=marks_best)

    def targets_of(self, series: Series) -> list[str]:
        """Those that it should have. A row with --sources has only some."""
        return sorted(series.targets) if series.key["sources"] else self.targets

    def cells(self, series: Series, scores: ByRun, summarise: Summarise) -> list[Cell]:
        """One for each target, and then the mean. A mean that lacks a target says so."""

        def cell(targets: list[str]) -> Cell:
            values = over_targets(scores, targets)
            return summarise(values, targets) if values else MISSING

        expected = self.targets_of(series)
        cells = [cell([target]) if target in expected else "" for target in self.targets]
        present = sorted({target for target, _ in scores})
        overall = cell(present)
        if present == expected:
            return [*cells, overall]
        if len(present) > 1 and isinstance(overall, Number):
            return [*cells, replace(overall, remark=f"on {len(present)} targets")]
        return [*cells, MISSING]

    def accuracy(self, score: str = "test_acc", key: str = "", title: str = "") -> Table:
        """It ends with the same score on source validation, where there is one."""
        table = self.by_target(key, f"{title} in percent", "method")
        spread = mean_and_spread
        if all(series.is_domainbed for series in self.tested):
            spread = mean_and_standard_error
            table.spread = "standard error"
        on_val = score.replace("test", "val")
        has_val = on_val != score and any(series.scores(on_val) for series in self.tested)
        if has_val:
            table.header.append("validation")
        for series in self.tested:
            if not series.scores(score):
                continue
            cells = self.cells(series, series.scores(score), lambda values, _: spread(values))
            if has_val:
                cells = self.with_guessing_marked(series, cells)
                cells.append(validation(series, on_val, spread))
            table.rows.append(Row(series.label, cells, series.title))
            if score == "test_acc":
                table.rows += self.beside_the_paper(series, cells) + self.what_was_chosen(series)
        if score == "test_acc" and any(series.follows_domainbed for series in self.tested):
            erm = DOMAINBED_ERM[self.dataset]
            cells = [Number(erm.by_target[name]) if name in erm.by_target else "" for name in self.targets]
            table.rows.append(Row(ERM_LABEL, [*cells, Number(erm.mean)]))
        if table.rows and score != "fresh_acc":
            table.rows += self.commonest_class(is_balanced=score != "test_acc")
        return table

    def with_guessing_marked(self, series: Series, cells: list[Cell]) -> list[Cell]:
        guessing = Counter(record["target"] for record in series.records if record.get("test_guessing"))
        marked = list(cells)
        for column, target in enumerate(self.targets):
            cell = cells[column]
            if guessing[target] and isinstance(cell, Number):
                marked[column] = replace(cell, remark=f"{guessing[target]} run(s) no better than guessing")
        return marked

    def what_was_chosen(self, series: Series) -> list[Row]:
        """Under --recipe auto: each target's candidate, and its score on held-out sources. Seeds share both."""
        newest = {record["target"]: record for record in series.records if record.get("candidate")}
        candidates: list[Cell] = [newest[name]["candidate"] if name in newest else "" for name in self.targets]
        scores = [newest[name]["held_out_acc"] if name in newest else None for name in self.targets]
        rows = [Row("  chose", candidates), Row("  on held-out sources", [Number(it) if it else "" for it in scores])]
        return [row for row in rows if any(row.cells)]

    def commonest_class(self, is_balanced: bool) -> list[Row]:
        scores = {}
        for record in sorted(self.records, key=lambda record: record.finished_at):
            if record.get("test_majority_acc"):
                scores[record["target"]] = (
                    100 / len(record["test_recall"]) if is_balanced else record["test_majority_acc"]
                )
        cells: list[Cell] = [Number(scores[name]) if name in scores else "" for name in self.targets]
        if all(cells):
            cells.append(Number(mean(scores.values())))
        return [Row("always the commonest class", cells)] if scores else []

    def beside_the_paper(self, series: Series, ours: list[Cell]) -> list[Row]:
        claims = [published_scores(series.key, series.changed, record["n_train"]) for record in series.records]
        if not all(title for title, _ in claims):
            has_a_table = any(table.dataset == self.dataset for table in TABLES)
            misses_the_papers = has_a_table and series.key.get("recipe", "paper") == "paper"
            misses_domainbeds = self.dataset in DOMAINBED_ERM and series.is_domainbed and not series.follows_domainbed
            return [Row("  (shortened or off-protocol)", [])] if misses_the_papers or misses_domainbeds else []
        title, published = claims[0]
        theirs: list[Cell] = []
        gaps: list[Cell] = []
        for target, cell in zip([*self.targets, None], ours, strict=False):
            paper = published.get(target)
            theirs.append(Number(paper) if paper else "")
            if paper and isinstance(cell, Number) and not cell.remark:
                gaps.append(Number(cell.value - paper, is_difference=True))
            else:
                gaps.append("")
        return [Row(f"  paper ({title})", theirs), Row("  gap", gaps)]

    def recalls(self) -> Table:
        table = self.by_target("recall", "recall of the worst classes in percent", "method: class", marks_best=False)
        shown = max(2, RECALL_ROWS // max(1, len(self.tested)))
        for series in self.tested:
            by_class: dict[str, ByRun] = defaultdict(dict)
            for record in series.records:
                for name, recall in (record.get("test_recall") or {}).items():
                    by_class[name][record["target"], record["seed"]] = recall
            for name in sorted(by_class, key=lambda name: mean(by_class[name].values()))[:shown]:
                cells = self.cells(series, by_class[name], lambda values, _: mean_and_spread(values))
                table.rows.append(Row(f"{series.label}: {name}", cells, f"{series.title}: {name}"))
        return table

    def without_a_target(self) -> Table:
        titles = {"val_acc": "validation"}
        if self.is_uneven:
            titles["val_balanced_acc"] = "balanced"
        title = f"{self.name}: trained with no target; validation accuracy in percent"
        table = Table("untested", title, ["method", *titles.values()])
        for series in self.untested:
            table.rows.append(
                Row(series.label, [validation(series, score) or MISSING for score in titles], series.title)
            )
            for candidate in {record.get("candidate") for record in series.records} - {None, ""}:
                in_folds = {record.get("candidate") for other in self.tested for record in other.records} - {None, ""}
                remark = ", which is not what every target above had" if in_folds - {candidate} else ""
                table.rows.append(Row(f"  chose {candidate}{remark}", []))
        table.rows += images_left_out(self.untested, table.header)
        return table

    def paired_differences(self, score: str = "test_acc", key: str = "", title: str = "") -> Table:
        """Runs are paired by target and seed, and only where their test sets are the same."""
        table = self.by_target(key, f"{title} in points", "difference", marks_best=False)
        test_sizes = {record["target"]: record.get("n_test") for record in self.records}

        def summarise(differences: list[float], targets: list[str]) -> Number:
            one_image = max(100 / test_sizes[target] if test_sizes[target] else 0 for target in targets) / len(targets)
            return mean_and_interval(differences, one_image)

        for series, baseline in product(self.tested, repeat=2):
            if not series.has_baseline(baseline):
                continue
            ours = series.scores(score)
            theirs = baseline.scores(score)
            comparable = dict(series.test_sets.items() & baseline.test_sets.items())
            differences = {run: ours[run] - theirs[run] for run in ours.keys() & theirs.keys() if run[0] in comparable}
            if not differences:
                continue
            is_another_method = baseline.method != series.method
            label = f"{series.label} minus {baseline.method if is_another_method else baseline.label}"
            in_print = f"{series.title} minus {title_of(baseline.method) if is_another_method else baseline.title}"
            table.rows.append(Row(label, self.cells(series, differences, summarise), in_print))
        return table

    def long_form(self) -> list[dict[str, Any]]:
        """A row of plain numbers for each cell of the accuracy table."""
        rows = []
        for series in self.tested:
            targets = self.targets_of(series)
            rows += [self.plain_numbers(series, target, [target]) for target in targets]
            rows.append(self.plain_numbers(series, "(mean)", targets))
        return rows + [self.plain_numbers(series, NO_TARGET, [NO_TARGET]) for series in self.untested]

    def plain_numbers(self, series: Series, column: str, targets: list[str]) -> dict[str, Any]:
        values = over_targets(series.scores(), targets)
        row: dict[str, Any] = {"dataset": self.dataset, "method": series.label, "target": column}
        row["mean"] = round(mean(values), 2) if values else None
        row["std"] = round(stdev(values), 2) if len(values) > 1 else None
        row["n"] = len(values)
        for score in ("val_acc", "val_balanced_acc", "test_balanced_acc", "test_ece"):
            values = over_targets(series.scores(score), targets)
            row[score] = round(mean(values), 4) if values else None
        row["guessing"] = sum(bool(record.get("guessing")) for record in series.records if record["target"] in targets)
        row["n_left_out"] = sum(count for target, (count, _) in series.test_sets.items() if target in targets)
        return row

    def mixed_code(self) -> list[str]:
        """The rows whose runs did not all have the same code. Format 2 had a hash for each backbone."""
        labels = []
        for series in self.tested:
            codes = defaultdict(set)
            for record in series.records:
                if record.get("code"):
                    codes[record["config"].get("backbone")].add(record["code"])
            if any(len(versions) > 1 for versions in codes.values()):
                labels.append(series.label)
        return labels


def validation(series: Series, score: str, spread: Callable[[Sequence[float]], Number] = mean_and_spread) -> Cell:
    values = over_targets(series.scores(score), sorted(series.targets))
    if not values:
        return ""
    guessing = sum(bool(record.get("guessing")) for record in series.records)
    return replace(spread(values), remark=f"{guessing} run(s) no better than guessing" if guessing else "")


def images_left_out(rows: list[Series], header: list[str]) -> list[Row]:
    """The rows that end a table: how many images the leak guard took out of each set."""
    labels_by_counts = defaultdict(list)
    for series in rows:
        counts = {target: count for target, (count, _) in series.test_sets.items()}
        counts["validation"] = max(record.left_out("val") for record in series.records)
        labels_by_counts[tuple(counts.get(column, 0) for column in header[1:])].append(series.label)
    last_rows = []
    for cells, labels in labels_by_counts.items():
        whose = f" of {', '.join(labels)}" if len(labels_by_counts) > 1 else ""
        if any(cells):
            last_rows.append(Row(f"images left out{whose}", [str(count or "") for count in cells]))
    return last_rows


def compare(records: Iterable[Record]) -> list[Comparison]:
    tables = sorted(same_data(records), key=lambda table: table[0]["dataset"])
    versions = Counter(table[0]["dataset"] for table in tables)
    comparisons = []
    for table in tables:
        dataset = table[0]["dataset"]
        rows = series_of(table)
        tested = [series for series in rows if series.is_tested]
        untested = [series for series in rows if not series.is_tested]
        targets = set()
        for series in tested:
            targets |= series.targets
            if not series.key["sources"]:  # then its sources are targets too, which may be missing
                targets |= {name for record in series.records for name in record["sources"]}
        comparisons.append(
            Comparison(dataset, table[0]["data_hash"], sorted(targets), tested, untested, versions[dataset] > 1)
        )
    return comparisons
