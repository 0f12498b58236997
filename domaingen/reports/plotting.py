"""Matplotlib figures in which users' names stay plain text."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font

from domaingen.storage import atomic_write

matplotlib.rcParams.update({"text.parse_math": False, "font.family": ["DejaVu Sans"], "font.size": 9})
matplotlib.rcParams["pdf.fonttype"] = 42  # publishers refuse Type 3 fonts

GALLERY_COLUMNS = 8


@cache
def _drawable(character: str) -> str:
    """Adds an installed font that has the character. With none, its code point stands in for an empty box."""
    families = matplotlib.rcParams["font.family"]
    regular = [font for font in fontManager.ttflist if font.weight == 400 and "Last Resort" not in font.name]
    for font in sorted(regular, key=lambda font: (font.name not in families, font.name)):
        if font.style == "normal" and get_font(font.fname).get_char_index(ord(character)):
            if font.name not in families:
                families.append(font.name)
            return character
    return f"<U+{ord(character):04X}>"


def label(text: str, at_most: int = 40) -> str:
    """Call it on users' names before the figure is made."""
    return "".join(map(_drawable, text if len(text) <= at_most else text[: at_most - 1] + "…"))


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=120, layout="constrained")


def save_figure(figure: Figure, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], bbox_inches="tight")
    return path


def contact_sheet(cells: Mapping[str, Sequence[np.ndarray | None]], titles: Sequence[str] = ()) -> Figure:
    """A row of (C, S, S) images for each domain."""
    rows = list(map(label, cells))
    titles = list(map(label, titles))
    shown = [(r, c, image) for r, row in enumerate(cells.values()) for c, image in enumerate(row) if image is not None]
    columns = max(map(len, cells.values()))
    side = shown[0][2].shape[-1]
    pitch = side + max(1, side // 16)
    sheet = np.full((len(rows) * pitch, columns * pitch, 3), 255, np.uint8)
    for r, c, image in shown:
        sheet[r * pitch : r * pitch + side, c * pitch : c * pitch + side] = image.transpose(1, 2, 0)
    margin = 0.05 * max(map(len, titles), default=0)
    figure = new_figure(0.7 * columns + 0.5 + 0.08 * max(map(len, rows)) + margin, 0.7 * len(rows) + 0.3 + margin)
    axes = figure.subplots()
    axes.imshow(sheet, interpolation="nearest")
    axes.xaxis.tick_top()
    axes.set_xticks(np.arange(len(titles)) * pitch + side / 2, titles, rotation=35, ha="left", rotation_mode="anchor")
    axes.set_yticks(np.arange(len(rows)) * pitch + side / 2, rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def error_gallery(sections: Mapping[str, Sequence[tuple[np.ndarray, Mapping[str, str]]]]) -> Figure:
    """Each section is a heading, and (C, S, S) images with their rows of predictions.csv."""
    headings = [label(heading, 120) for heading in sections]
    captions: list[list[str]] = []
    for images in sections.values():
        captions.append([])
        for _, row in images:
            answer = f"{label(row['answer'], 17)} ({float(row['confidence']):.2f})"
            name = label(Path(row["path"]).name, 24)
            captions[-1].append(f"label: {label(row['class'], 19)}\nsaid: {answer}\n{name}")
    heights = [ceil(len(images) / GALLERY_COLUMNS) for images in sections.values()]
    figure = Figure((1.65 * GALLERY_COLUMNS, 1.85 * sum(heights) + 0.35 * len(sections)), dpi=120)
    parts = figure.subfigures(len(sections), squeeze=False, height_ratios=[1.85 * rows + 0.35 for rows in heights])
    for part, heading, images, texts, rows in zip(
        parts.flat, headings, sections.values(), captions, heights, strict=True
    ):
        part.suptitle(heading, y=1)
        margin = 1 / (1.85 * rows + 0.35)  # of an inch
        grid = part.add_gridspec(
            rows, GALLERY_COLUMNS, left=0, right=1, top=1 - 0.3 * margin, bottom=0.5 * margin, hspace=0.4
        )
        for place, (image, _) in enumerate(images):
            axes = part.add_subplot(grid[place])
            axes.imshow(np.broadcast_to(image, (3, *image.shape[1:])).transpose(1, 2, 0), interpolation="nearest")
            axes.text(0.5, -0.03, texts[place], size=7, ha="center", va="top", transform=axes.transAxes)
            axes.set_axis_off()
    return figure
