"""The papers' figures, from run folders: samples, training curves, t-SNE and confusion matrices."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from domaingen.errors import note
from domaingen.logs import replace_images
from domaingen.reports.comparison import Comparison
from domaingen.reports.latex import with_real_names
from domaingen.reports.plotting import contact_sheet, label, new_figure, save_figure
from domaingen.reports.records import Record
from domaingen.storage import DAMAGED_ARRAYS, digest, read_table

PAPERS_TARGETS = ("photo", "mnist_m")  # the ones that their figures show
MAX_LEGEND, MAX_CONFUSION_CLASSES = 20, 40
CURVES = {
    "loss_cls": "classification loss",
    "batch_acc": "training accuracy (%)",
    "val_acc": "source validation accuracy (%)",
    "loss_adv": "adversarial loss (Eq. 2)",
    "discriminator_acc": "domain read from the features (%)",
    "loss_er": "entropy regularization (Eq. 7)",
    "loss_cel_own": "experts on their own domain (Eq. 9)",
    "loss_cel_cross": "experts on the other domains (Eq. 9)",
}

Shown = list[tuple[str, Record, Path]]  # for each method: its label, its run and that run's folder


def _read_csv(path: Path) -> list[dict[str, str]]:
    return list(read_table(path, ()).rows.values()) if path.exists() else []


def _read_sample(folder: Path) -> dict[str, np.ndarray]:
    try:
        with (folder / "sample.npz").open("rb") as file, np.load(file) as sample:
            return dict(sample)
    except DAMAGED_ARRAYS:
        note(f"note: {folder / 'sample.npz'} is missing or damaged, so the samples and t-SNE leave that run out")
        return {}


def _heading(shown: Shown) -> str:
    seeds = sorted({record["seed"] for _, record, _ in shown})
    return f"Target {label(shown[0][1]['target'])}, seed {', '.join(map(str, seeds))}"


def _choose_runs(comparison: Comparison) -> Shown:
    """One target, and for each method the setting with the most runs, at its first seed."""
    present = [r["target"] for setting in comparison.settings for r in setting.records if r.folder]
    if not present:
        return []
    target = max(comparison.targets, key=lambda name: (present.count(name), name in PAPERS_TARGETS))
    shown = {}
    for setting in sorted(comparison.settings, key=lambda it: (len(it.records), -len(it.overrides))):
        for record in sorted(setting.records, key=lambda record: -record["seed"]):
            if record.folder and record["target"] == target:
                shown[setting.method] = (setting.label, record, record.folder)
    return [
        shown[method] for method in dict.fromkeys(setting.method for setting in comparison.settings) if method in shown
    ]


def _domain_names(record: Record) -> list[str]:
    return [*record["sources"], f"{record['target']} (target)"]


def training_curves(shown: Shown) -> Figure:
    curves = {
        fill(label(with_real_names(name), 80), 40): _read_csv(folder / "metrics.csv") for name, _, folder in shown
    }
    columns = [name for name in CURVES if any(row.get(name) for rows in curves.values() for row in rows)]
    across = min(3, len(columns))
    down, legend_rows = -(-len(columns) // across), -(-len(curves) // across)
    heading = _heading(shown)
    figure = new_figure(3.6 * across, 2.6 * down + 0.4 + 0.35 * legend_rows)
    for place, column in enumerate(columns, 1):
        axes = figure.add_subplot(down, across, place, title=CURVES[column], xlabel="epoch")
        for i, (name, rows) in enumerate(curves.items()):
            points = np.array([(float(row["epoch"]), float(row[column])) for row in rows if row.get(column)])
            style: dict[str, Any] = {
                "color": f"C{i}",
                "linestyle": "-" if i < 10 else "--",
                "marker": "." if len(points) < 3 else "",
            }
            axes.plot(*points.reshape(-1, 2).T, label=name, linewidth=1, **style)
    figure.axes[0].set_yscale("log")
    figure.axes[0].yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())  # the default needs math text
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=across, frameon=False)
    figure.suptitle(heading)
    return figure


def _embed(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE  # slow to import

    if len(features) < 5 or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2))
    return TSNE(perplexity=min(30, len(features) // 3), max_iter=500, random_state=0).fit_transform(features)


def _scatter(axes: Axes, points: np.ndarray, groups: np.ndarray, names: Sequence[str], legend: bool) -> None:
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    x, y = points.T
    marks = [
        axes.scatter(x[groups == i], y[groups == i], s=5, color=palette(i % palette.N), linewidths=0)
        for i in range(len(names))
    ]
    axes.set(xticks=[], yticks=[])
    if legend and len(names) <= MAX_LEGEND:
        axes.legend(marks, names, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2.5, frameon=False)


def tsne_panels(panels: list[tuple[str, np.ndarray, Any]], record: Record) -> Figure:
    """A column for each set of features: coloured by class above, and by domain below."""
    classes, domains = list(map(label, record["classes"])), list(map(label, _domain_names(record)))
    titles = ["\n".join(map(label, title.split("\n"))) for title, _, _ in panels]
    figure = new_figure(2.8 * len(panels) + 1.6, 5.8)
    grid = figure.subplots(2, len(panels), squeeze=False)
    for i, (_, features, sample) in enumerate(panels):
        points, last = _embed(features), i == len(panels) - 1
        _scatter(grid[0, i], points, sample["labels"], classes, last)
        _scatter(grid[1, i], points, sample["domains"], domains, last)
        grid[0, i].set_title(titles[i])
    grid[0, 0].set_ylabel("t-SNE by class")
    grid[1, 0].set_ylabel("t-SNE by domain")
    return figure


def confusion_matrices(shown: Shown) -> Figure:
    classes = shown[0][1]["classes"]
    names, titles = (
        list(map(label, classes)),
        [f"{with_real_names(record['method'])}: {record['test_acc']:.1f}%" for _, record, _ in shown],
    )
    heading = f"{_heading(shown)}: images of each true class (rows) by predicted class"
    index, columns = {name: i for i, name in enumerate(classes)}, min(4, len(shown))
    rows, side = -(-len(shown) // columns), 1.4 + 0.24 * len(classes) + 0.05 * max(map(len, names))
    figure = new_figure(side * columns + 1.5, side * rows + 0.5)
    for i, (_, _, folder) in enumerate(shown):
        counts = np.zeros((len(classes), len(classes)))
        for cell in _read_csv(folder / "confusion.csv"):
            if cell["class"] in index and cell["predicted"] in index:
                counts[index[cell["class"]], index[cell["predicted"]]] = int(cell["count"])
        axes = figure.add_subplot(rows, columns, i + 1, title=titles[i])
        shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 55 else "black"
            number = axes.text(
                column, row, f"{counts[row, column]:.0f}", color=colour, size=7, ha="center", va="center"
            )
            number.set_in_layout(False)  # measuring each would take longer than the rest
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(len(names)), names)
    figure.colorbar(image, ax=figure.axes, label="% of the true class", shrink=0.8)
    figure.suptitle(heading)
    return figure


def _figures(shown: Shown) -> Iterator[tuple[str, Figure]]:
    neural = [run for run in shown if "backbone" in run[1]["config"]]
    if with_curves := [run for run in neural if _read_csv(run[2] / "metrics.csv")]:
        yield "training_curves", training_curves(with_curves)
    samples = {record["method"]: sample for _, record, folder in neural if (sample := _read_sample(folder))}
    if samples:
        record = next(record for _, record, _ in neural if record["method"] in samples)
        sample = samples[record["method"]]
        if sample["images"].ndim == 4:
            rows = enumerate(_domain_names(record))
            yield (
                "samples",
                contact_sheet({name: list(sample["images"][sample["image_domains"] == i]) for i, name in rows}),
            )
        if whole := [
            (with_real_names(method), samples[method]["features"], samples[method])
            for method in ("deepall", "basic_adv", "er")
            if method in samples
        ]:
            yield "tsne_er", tsne_panels(whole, record)
        halves = [
            (f"{with_real_names(method)}\n{half}", features, sample)
            for method, sample in samples.items()
            if method in ("disent_final", "disent_latent")
            for half, features in zip(
                ("invariant half", "domain half"), np.hsplit(sample["features"], [sample["invariant_dim"]]), strict=True
            )
        ]
        if halves:
            yield "tsne_disent", tsne_panels(halves, record)
    if len(shown[0][1]["classes"]) <= MAX_CONFUSION_CLASSES:
        yield "confusion", confusion_matrices(shown)


def draw_figures(comparison: Comparison, folder: Path) -> None:
    """As PNG and PDF files, and in TensorBoard. They are drawn again only when the runs that they show change."""
    shown = _choose_runs(comparison)
    # Runs on a subset of the sources have other domains and perhaps other classes.
    shown = [run for run in shown if run[1]["sources"] == shown[0][1]["sources"]]
    stamp = folder / f".figures-{digest([(name, record.name, record.finished_at) for name, record, _ in shown])}"
    if not shown or (stamp.exists() and all((folder / name).exists() for name in stamp.read_text().split())):
        return
    for outdated in folder.glob(".figures-*"):
        outdated.unlink()
    paths = [
        save_figure(figure, folder / f"{name}.{kind}") for name, figure in _figures(shown) for kind in ("png", "pdf")
    ]
    replace_images(folder, [path for path in paths if path.suffix == ".png"])
    stamp.write_text(" ".join(path.name for path in paths))
