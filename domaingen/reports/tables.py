"""Tables whose cells stay numbers until they are printed, as plain text, Markdown or LaTeX."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

Grid = Sequence[Sequence[str]]  # its first row is the header

LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be read as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    '"': "''",
    "\n": " ",
}
MAX_ROOMY_COLUMNS = 5  # a wider table gets a smaller font
MAX_COLUMNS_BESIDE_LONG_NAMES = 6  # in a wider one, the methods' names wrap


@dataclass(frozen=True)
class Number:
    value: float
    spread: float | None = None  # of a difference, it is half of the interval
    n: int | None = None  # seeds; a paper's figure has none
    is_difference: bool = False
    remark: str = ""

    def __str__(self) -> str:
        words = [f"{self.value:+z.2f}" if self.is_difference else f"{self.value:.2f}"]
        if self.spread is not None and self.is_difference:
            words.append(f"[{self.value - self.spread:+z.2f}, {self.value + self.spread:+z.2f}]")
        elif self.spread is not None:
            words.append(f"± {self.spread:.2f}")
        if self.n:
            words.append(f"(n={self.n})")
        text = " ".join(words)
        return f"{text}, {self.remark}" if self.remark else text


Cell = Number | str


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[Cell]
    in_print: str = ""  # the label with the methods' names as a paper spells them


@dataclass
class Table:
    key: str
    title: str
    header: list[str]
    rows: list[Row] = field(default_factory=list)
    spread: str = "std"  # what follows the ± sign
    marks_best: bool = True

    @property
    def has_differences(self) -> bool:
        return any(
            isinstance(cell, Number) and cell.is_difference and cell.n for row in self.rows for cell in row.cells
        )

    @property
    def caption(self) -> str:
        if self.has_differences:
            return f"{self.title}, with 95% intervals over n seeds"
        return f"{self.title}, mean ± {self.spread} over n seeds"

    def padded(self, row: Row) -> list[Cell]:
        return row.cells + [""] * (len(self.header) - 1 - len(row.cells))

    def grid(self) -> list[list[str]]:
        return [self.header, *([row.label, *map(str, self.padded(row))] for row in self.rows)]


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def as_text(grid: Grid) -> str:
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]
    lines = []
    for row in [grid[0], ["-" * width for width in widths], *grid[1:]]:
        cells = [cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text.replace("\n", " "))


def as_markdown(grid: Grid) -> str:
    rows = [[markdown_text(cell) for cell in row] for row in grid]
    rows.insert(1, ["---"] * len(grid[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def latex_text(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(character, character) for character in text).replace("--", "-{}-")


def as_latex(table: Table, label: str) -> str:
    """A float that needs no package. What would not fit a plain cell goes into the caption, behind a mark."""
    rows = [table.padded(row) for row in table.rows]
    main_rows = [cells for row, cells in zip(table.rows, rows, strict=True) if not row.label.startswith(" ")]
    columns = len(table.header) - 1
    by_column = [[cells[i] for cells in main_rows] for i in range(columns)]
    measured = [[it for it in column if isinstance(it, Number) and it.n] for column in by_column]
    counts = Counter(cell.n for column in measured for cell in column)
    usual_n = max(counts, key=lambda n: (n != 1, counts[n]), default=1)
    comparable = [[cell.value for cell in column if not cell.remark] for column in measured]
    best = [max(values) if table.marks_best and len(values) > 1 else None for values in comparable]
    footnotes: list[str] = []

    def latex_cell(cell: Cell, best_value: float | None) -> str:
        if isinstance(cell, str):  # a long text wraps, so that it does not widen its column
            return latex_text(cell) if len(cell) < 10 else rf"\parbox[t]{{4.6em}}{{\centering\tiny {latex_text(cell)}}}"
        text = f"{cell.value:+z.1f}".replace("-", "$-$") if cell.is_difference else f"{cell.value:.1f}"
        if cell.n and not cell.remark and cell.value == best_value:
            text = rf"\textbf{{{text}}}"
        if cell.spread is not None:
            text += rf" $\pm$ {cell.spread:.1f}"
        seeds = "" if cell.n in (None, usual_n) else f"of {cell.n} seed(s)"
        footnote = ", ".join(filter(None, (seeds, cell.remark)))
        if footnote and footnote not in footnotes:
            footnotes.append(footnote)
        return text + f"$^{{{footnotes.index(footnote) + 1}}}$" if footnote else text

    lines = []
    for row, cells in zip(table.rows, rows, strict=True):
        indent = r"\quad " if row.label.startswith(" ") else ""
        name = latex_text((row.in_print or row.label).strip()).replace(r"\_", r"\_\allowbreak{}")
        lines.append(" & ".join([rf"\raggedright {indent}{name}", *map(latex_cell, cells, best)]) + r" \\")

    spread = "half of the 95% interval" if table.has_differences else table.spread
    seeds = "of one seed" if usual_n == 1 else f"mean ± {spread} over {usual_n} seeds"
    caption = latex_text(f"{table.title}, {seeds}.")
    caption += "".join(f" $^{{{number}}}${latex_text(text)}." for number, text in enumerate(footnotes, 1))
    is_roomy = columns <= MAX_ROOMY_COLUMNS
    size = r"\footnotesize\setlength{\tabcolsep}{3pt}" if is_roomy else r"\scriptsize\setlength{\tabcolsep}{1.5pt}"
    name_width = 0.24 if columns <= MAX_COLUMNS_BESIDE_LONG_NAMES else 0.13
    return "\n".join(
        [
            r"\begin{table*}",
            rf"\centering{size}",
            rf"\caption{{{caption}}}\label{{{label}}}",
            rf"\begin{{tabular}}{{p{{{name_width}\textwidth}}{'c' * columns}}}",
            r"\hline",
            " & ".join(map(latex_text, table.header)) + r" \\",
            r"\hline",
            *lines,
            r"\hline",
            r"\end{tabular}",
            "\\end{table*}\n",
        ]
    )
