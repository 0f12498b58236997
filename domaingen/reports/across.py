"""The table across datasets that DomainBed's protocol asks for."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import mean

from domaingen.reports.comparison import MISSING, Comparison, by_seed, mean_and_standard_error
from domaingen.reports.grouping import Series
from domaingen.reports.published import DOMAINBED_ERM, ERM_LABEL
from domaingen.reports.tables import Cell, Number, Row, Table

Results = dict[
    str, tuple[Series, list[str]]
]  # one command's runs on each dataset, and the targets that they should have


def across_datasets(comparisons: Sequence[Comparison]) -> Table | None:
    """Of the runs with --recipe domainbed. Where a dataset has several versions, the newest counts."""
    commands: dict[tuple[bool, str], Results] = defaultdict(dict)
    for comparison in sorted(comparisons, key=lambda it: max(record.finished_at for record in it.records)):
        for series in comparison.tested:
            if series.is_domainbed:
                results = commands[series.follows_domainbed, series.label]
                results[comparison.dataset] = (series, comparison.targets_of(series))
    if not commands:
        return None
    present = {dataset for results in commands.values() for dataset in results}
    datasets = [name for name in DOMAINBED_ERM if name in present] + sorted(present - DOMAINBED_ERM.keys())
    titles = [DOMAINBED_ERM[name].title if name in DOMAINBED_ERM else name for name in datasets]
    title = "DomainBed's recipe: target accuracy in percent, averaged over each dataset's targets"
    table = Table("across", title, ["method", *titles, "mean"], spread="standard error")

    def rows(follow_the_protocol: bool) -> list[Row]:
        chosen = [results for (follows, _), results in commands.items() if follows == follow_the_protocol]
        return [row for results in chosen for row in measured_rows(results, datasets)]

    if rows(True):
        table.rows += rows(True) + published_rows(datasets)
    if rows(False):
        table.rows += [Row("shortened or off-protocol:", []), *rows(False)]
    return table


def measured_rows(results: Results, datasets: list[str]) -> list[Row]:
    """A dataset counts for the seeds that have all of its targets, and the mean for those that have all datasets."""
    means: list[dict[int, float]] = []
    worst: list[dict[int, float]] = []
    for name in datasets:
        series, targets = results.get(name, (None, []))
        scores = series.scores() if series else {}
        means.append(by_seed(scores, targets))
        each_target = [{seed: scores[target, seed] for seed in means[-1]} for target in targets]
        worst.append(min(each_target, key=lambda values: sum(values.values()), default={}))
    first, _ = next(iter(results.values()))
    return [Row(first.label, cells(means), first.title), Row("  worst target", cells(worst))]


def cells(columns: list[dict[int, float]]) -> list[Cell]:
    seeds = set.intersection(*map(set, columns))
    overall = {seed: mean(column[seed] for column in columns) for seed in seeds}
    return [mean_and_standard_error(list(column.values())) if column else MISSING for column in (*columns, overall)]


def published_rows(datasets: list[str]) -> list[Row]:
    def row(label: str, figures: dict[str, float]) -> Row:
        cells: list[Cell] = [Number(figures[name]) if name in figures else "" for name in datasets]
        if all(cells):
            cells.append(Number(mean(figures[name] for name in datasets)))
        return Row(label, cells)

    return [
        row(ERM_LABEL, {name: erm.mean for name, erm in DOMAINBED_ERM.items()}),
        row("  worst target", {name: min(erm.by_target.values()) for name, erm in DOMAINBED_ERM.items()}),
    ]
