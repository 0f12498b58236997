"""The papers' figures, from run folders: samples, training curves, t-SNE and confusion matrices."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from domaingen.reports.comparison import Comparison
from domaingen.reports.plotting import contact_sheet, label, new_figure, save_figure
from domaingen.reports.records import Record
from domaingen.storage import as_cell, digest
from domaingen.training.logs import replace_images

PAPERS_TARGETS = ("photo", "mnist_m")  # the ones that their figures show
MAX_LEGEND, MAX_CONFUSION_CLASSES = 20, 40

Shown = list[tuple[str, Record, Path]]  # for each method: its label, its run and that run's folder


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _choose_runs(comparison: Comparison) -> Shown:
    """One target, and for each method the setting with the most runs, at its first seed."""
    present = [r["target"] for setting in comparison.settings for r in setting.records if r.folder]
    target = max(comparison.targets, key=lambda name: (present.count(name), name in PAPERS_TARGETS))
    shown = {}
    for setting in sorted(comparison.settings, key=lambda it: (len(it.records), -len(it.records[0]["overrides"]))):
        for record in sorted(setting.records, key=lambda record: -record["seed"]):
            if record.folder and record["target"] == target:
                shown[setting.method] = (setting.label, record, record.folder)
    return [
        shown[method] for method in dict.fromkeys(setting.method for setting in comparison.settings) if method in shown
    ]


def _domain_names(record: Record) -> list[str]:
    return [*record["sources"], f"{record['target']} (target)"]


def training_curves(shown: Shown) -> Figure:
    titles = {
        "loss_cls": "classification loss",
        "batch_acc": "training accuracy (%)",
        "val_acc": "source validation accuracy (%)",
    }
    curves = {label(name): _read_csv(folder / "metrics.csv") for name, _, folder in shown}
    columns = [column for column in titles if any(column in rows[0] or column in rows[-1] for rows in curves.values())]
    figure = new_figure(3.6 * len(columns) + 1.6, 3.2)
    for axes, column in zip(figure.subplots(1, len(columns)), columns, strict=True):
        for i, (name, rows) in enumerate(curves.items()):
            points = np.array([(float(row["epoch"]), float(row[column])) for row in rows if row.get(column)]).reshape(
                -1, 2
            )
            axes.plot(*points.T, color=f"C{i}", label=name, linewidth=1, marker="." if len(points) < 3 else "")
        axes.set(title=titles[column], xlabel="epoch")
    figure.axes[0].set_yscale("log")
    figure.axes[0].yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())  # the default needs math text
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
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
        [f"{record['method']}: {record['test_acc']:.1f}%" for _, record, _ in shown],
    )
    heading = f"Target {label(shown[0][1]['target'])}: the true class (rows) against the predicted one"
    index, columns = {as_cell(name): i for i, name in enumerate(classes)}, min(4, len(shown))
    rows, side = -(-len(shown) // columns), 2 + 0.06 * len(classes) + 0.05 * max(map(len, names))
    figure = new_figure(side * columns + 1.5, side * rows + 0.5)
    for i, (_, _, folder) in enumerate(shown):
        counts = np.zeros((len(classes), len(classes)))
        for cell in _read_csv(folder / "confusion.csv"):
            if cell["class"] in index and cell["predicted"] in index:
                counts[index[cell["class"]], index[cell["predicted"]]] = int(cell["count"])
        axes = figure.add_subplot(rows, columns, i + 1, title=titles[i])
        image = axes.imshow(100 * counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(len(names)), names)
    figure.colorbar(image, ax=figure.axes, label="% of the true class", shrink=0.8)
    figure.suptitle(heading)
    return figure


def _figures(shown: Shown) -> Iterator[tuple[str, Figure]]:
    neural = [run for run in shown if (run[2] / "sample.npz").exists()]
    samples = {record["method"]: dict(np.load(folder / "sample.npz")) for _, record, folder in neural}
    if neural:
        record = neural[0][1]
        sample = samples[record["method"]]
        if sample["images"].ndim == 4:
            rows = enumerate(_domain_names(record))
            yield (
                "samples",
                contact_sheet({name: list(sample["images"][sample["image_domains"] == i]) for i, name in rows}),
            )
        yield "training_curves", training_curves(neural)
        if whole := [
            (method, samples[method]["features"], samples[method])
            for method in ("deepall", "basic_adv", "er")
            if method in samples
        ]:
            yield "tsne_er", tsne_panels(whole, record)
        halves = [
            (f"{method}\n{half}", features, sample)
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
    """As PNG files and in TensorBoard. They are drawn again only when the runs that they show change."""
    shown = _choose_runs(comparison)
    # Runs on a subset of the sources have other domains and perhaps other classes.
    shown = [run for run in shown if run[1]["sources"] == shown[0][1]["sources"]]
    stamp = folder / f".figures-{digest([(name, record.name) for name, record, _ in shown])}"
    if not shown or (stamp.exists() and all((folder / name).exists() for name in stamp.read_text().split())):
        return
    for outdated in folder.glob(".figures-*"):
        outdated.unlink()
    paths = [save_figure(figure, folder / f"{name}.png") for name, figure in _figures(shown)]
    replace_images(folder, paths)
    stamp.write_text(" ".join(path.name for path in paths))
