"""The papers' figures, from run folders: samples, training curves, t-SNE, confusion matrices and errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from domaingen.errors import note
from domaingen.logs import replace_images
from domaingen.options import NO_TARGET
from domaingen.reports.comparison import Comparison
from domaingen.reports.grouping import title_of
from domaingen.reports.plotting import contact_sheet, error_gallery, label, new_figure, save_figure
from domaingen.reports.records import Record
from domaingen.storage import DAMAGED_ARRAYS, digest, read_table, slug

ER_FAMILY = ("deepall", "basic_adv", "er")
DISENTANGLING = ("disent_final", "disent_latent")
MAX_LEGEND = 20
MAX_CONFUSION_CLASSES = 40
# Any other metric that a method logs is plotted under its own name.
CURVE_TITLES = {
    "loss_cls": "classification loss",
    "batch_acc": "training accuracy (%)",
    "val_acc": "source validation accuracy (%)",
    "loss_adv": "adversarial loss (ER, Eq. 2)",
    "discriminator_acc": "the adversary's accuracy (%)",
    "loss_er": "entropy regularization (Eq. 7)",
    "loss_cel_own": "experts on their own domain (Eq. 9)",
    "loss_cel_cross": "experts on the other domains (Eq. 9)",
    "loss_dom": "domain loss (DisEnt, Eq. 2)",
    "domain_head_acc": "the domain head's accuracy (%)",
}


@dataclass
class Shown:
    """A run that the figures show."""

    title: str
    record: Record
    folder: Path

    @property
    def method(self) -> str:
        return self.record["method"]

    @property
    def is_neural(self) -> bool:
        return "backbone" in self.record["config"]

    @property
    def domains(self) -> list[str]:
        target = self.record["target"]
        return self.record["sources"] + ([] if target == NO_TARGET else [f"{target} (target)"])

    def table(self, name: str) -> list[dict[str, str]]:
        path = self.folder / name
        if not path.exists():
            return []
        table = read_table(path, ())
        return [{table.titles[column]: cell for column, cell in row.items()} for row in table.rows.values()]

    @cached_property
    def sample(self) -> dict[str, np.ndarray]:
        return self.arrays("sample.npz")

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        path = self.folder / name
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return dict(arrays)
        except DAMAGED_ARRAYS:
            note(f"note: {path} is missing or damaged, so some figures leave that run out")
            return {}


def draw_figures(comparison: Comparison, folder: Path) -> None:
    """As PNG and PDF files, and in TensorBoard. A target's are drawn again only when the runs that they show change."""
    paths = []
    stamps = []
    is_changed = False
    targets = [*comparison.targets, NO_TARGET]
    for target in targets:
        shown = choose_runs(comparison, target)
        if not shown:
            continue
        stamp = folder / f".figures-{digest([(run.title, run.record.name, run.record.finished_at) for run in shown])}"
        stamps.append(stamp)
        names = stamp.read_text().split() if stamp.exists() else []
        if not (stamp.exists() and all((folder / name).exists() for name in names)):
            is_changed = True
            is_ambiguous = [slug(other) for other in targets].count(slug(target)) > 1
            ending = f"{slug(target)}-{digest(target)[:4]}" if is_ambiguous else slug(target)
            names = []
            for name, figure in figures_of(shown):
                names += [save_figure(figure, folder / f"{name}-{ending}.{kind}").name for kind in ("png", "pdf")]
            stamp.write_text(" ".join(names))
        paths += [folder / name for name in names if name.endswith(".png")]
    if is_changed:
        for outdated in set(folder.glob(".figures-*")) - set(stamps):
            outdated.unlink()
        replace_images(folder, paths)


def choose_runs(comparison: Comparison, target: str) -> list[Shown]:
    """For each method, the row with the most runs, at its first seed."""
    candidates = comparison.untested if target == NO_TARGET else comparison.tested
    shown = []
    for method in dict.fromkeys(series.method for series in candidates):
        rows = [series for series in candidates if series.method == method]
        rows.sort(key=lambda series: (-len(series.records), len(series.changed)))
        runs = [
            Shown(series.title, record, record.folder)
            for series in rows
            for record in sorted(series.records, key=lambda record: record["seed"])
            if record.folder and record["target"] == target
        ]
        shown += runs[:1]
    # Runs on other sources have other domains, and perhaps other classes.
    return [run for run in shown if run.domains == shown[0].domains]


def figures_of(shown: list[Shown]) -> Iterator[tuple[str, Figure]]:
    with_curves = [run for run in shown if run.is_neural and run.table("metrics.csv")]
    if with_curves:
        yield "training_curves", training_curves(with_curves)

    sampled = [run for run in shown if run.is_neural and run.sample]
    if sampled and sampled[0].sample["images"].ndim == 4:
        yield "samples", sample_images(sampled[0])
    of_er = [(title_of(run.method), run, slice(None)) for run in sampled if run.method in ER_FAMILY]
    if of_er:
        yield "tsne_er", tsne_panels(of_er)
    halves = []
    for run in sampled:
        if run.method in DISENTANGLING:
            border = int(run.sample["invariant_dim"])
            halves.append((f"{title_of(run.method)}\ninvariant half", run, slice(border)))
            halves.append((f"{title_of(run.method)}\ndomain half", run, slice(border, None)))
        elif run.method not in ER_FAMILY:
            yield f"tsne_{slug(run.method)}", tsne_panels([(title_of(run.method), run, slice(None))])
    if halves:
        yield "tsne_disent", tsne_panels(halves)

    if shown[0].record["target"] != NO_TARGET and len(shown[0].record["classes"]) <= MAX_CONFUSION_CLASSES:
        yield "confusion", confusion_matrices(shown)
    with_errors = [run for run in shown if (run.folder / "errors.npz").exists()]
    if with_errors:  # the best on validation is the one that a user would keep
        run = max(with_errors, key=lambda run: run.record.get("val_acc") or 0)
        if run.arrays("errors.npz"):
            yield "errors", most_confident_errors(run)


def most_confident_errors(run: Shown) -> Figure:
    errors = run.arrays("errors.npz")
    images = errors.pop("images")
    on_target = f"{run.title}: the most confident errors on the target, {run.record['target']}"
    on_sources = "The most confident errors on the sources, which are also their likeliest wrong labels"
    sections = defaultdict(list)
    for place, image in enumerate(images):
        row = {column: str(cells[place]) for column, cells in errors.items()}
        sections[on_target if row["part"] == "test" else on_sources].append((image, row))
    return error_gallery(sections)


def heading(shown: list[Shown]) -> str:
    seeds = sorted({run.record["seed"] for run in shown})
    return f"Target {label(shown[0].record['target'])}, seed {', '.join(map(str, seeds))}"


def sample_images(run: Shown) -> Figure:
    images = run.sample["images"]
    return contact_sheet({name: list(images[run.sample["image_domains"] == i]) for i, name in enumerate(run.domains)})


def training_curves(shown: list[Shown]) -> Figure:
    curves = [run.table("metrics.csv") for run in shown]
    logged = dict.fromkeys(name for rows in curves for row in rows for name in row if row[name])
    own = [name for name in logged if name not in ("step", "epoch", "lr") and not name.startswith("val_")]
    metrics = list(dict.fromkeys([*(name for name in CURVE_TITLES if name in logged), *own]))
    across = min(3, len(metrics))
    down = ceil(len(metrics) / across)
    names = [fill(label(run.title, 80), 40) for run in shown]
    titles = [label(CURVE_TITLES.get(name, name)) for name in metrics]
    title = heading(shown)
    figure = new_figure(3.6 * across, 2.6 * down + 0.4 + 0.35 * ceil(len(shown) / across))
    for place, metric in enumerate(metrics):
        axes = figure.add_subplot(down, across, place + 1, title=titles[place], xlabel="epoch")
        for i, rows in enumerate(curves):
            epochs = [float(row["epoch"]) for row in rows if row.get(metric)]
            values = [float(row[metric]) for row in rows if row.get(metric)]
            line = "-" if i < 10 else "--"  # there are ten colours
            marker = "." if len(epochs) < 3 else ""
            axes.plot(epochs, values, line + marker, color=f"C{i}", label=names[i], linewidth=1)
    first = figure.axes[0]
    if metrics[0] == "loss_cls" and first.dataLim.ymax > 10 * first.dataLim.ymin:  # else its ticks would look alike
        first.set_yscale("log")
        first.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())  # the default needs math text
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=across, frameon=False)
    figure.suptitle(title)
    return figure


def embed(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE  # slow to import

    if len(features) < 5 or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2))
    return TSNE(perplexity=min(30, len(features) // 3), max_iter=500, random_state=0).fit_transform(features)


def scatter(axes: Axes, points: np.ndarray, groups: np.ndarray, names: Sequence[str], has_legend: bool) -> None:
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    marks = []
    for i in range(len(names)):
        x, y = points[groups == i].T
        marks.append(axes.scatter(x, y, s=5, color=palette(i % palette.N), linewidths=0))
    axes.set(xticks=[], yticks=[])
    if has_legend and len(names) <= MAX_LEGEND:
        axes.legend(marks, names, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2.5, frameon=False)


def tsne_panels(panels: list[tuple[str, Shown, slice]]) -> Figure:
    """A column for each run's features, or a slice of them: coloured by class above, and by domain below."""
    _, first, _ = panels[0]
    classes = list(map(label, first.record["classes"]))
    domains = list(map(label, first.domains))
    titles = ["\n".join(map(label, title.split("\n"))) for title, _, _ in panels]
    figure = new_figure(2.8 * len(panels) + 1.6, 5.8)
    grid = figure.subplots(2, len(panels), squeeze=False)
    for i, (_, run, units) in enumerate(panels):
        points = embed(run.sample["features"][:, units])
        is_last = i == len(panels) - 1
        scatter(grid[0, i], points, run.sample["labels"], classes, is_last)
        scatter(grid[1, i], points, run.sample["domains"], domains, is_last)
        grid[0, i].set_title(titles[i])
    grid[0, 0].set_ylabel("t-SNE by class")
    grid[1, 0].set_ylabel("t-SNE by domain")
    return figure


def confusion_matrices(shown: list[Shown]) -> Figure:
    classes = shown[0].record["classes"]
    index = {name: i for i, name in enumerate(classes)}
    names = list(map(label, classes))
    longest = max(map(len, names))
    titles = [label(f"{title_of(run.method)}: {run.record['test_acc']:.1f}%") for run in shown]
    title = f"{heading(shown)}: images of each true class (rows) by predicted class"
    across = min(4, len(shown))
    down = ceil(len(shown) / across)
    side = 1.4 + 0.24 * len(classes) + 0.05 * longest
    figure = new_figure(side * across + 1.5, side * down + 0.5)
    for i, run in enumerate(shown):
        counts = np.zeros((len(classes), len(classes)))
        for cell in run.table("confusion.csv"):
            if cell["class"] in index and cell["predicted"] in index:
                counts[index[cell["class"]], index[cell["predicted"]]] = int(cell["count"])
        axes = figure.add_subplot(down, across, i + 1, title=titles[i])
        shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 55 else "black"
            text = axes.text(column, row, f"{counts[row, column]:.0f}", color=colour, size=7, ha="center", va="center")
            text.set_in_layout(False)  # measuring each would take longer than the rest
        axes.set_xticks(range(len(names)), names, rotation=90 if longest > 2 else 0)
        axes.set_yticks(range(len(names)), names)
    figure.colorbar(image, ax=figure.axes, label="% of the true class", shrink=0.8)
    figure.suptitle(title)
    return figure
