"""A table as a LaTeX float that needs no package."""

import re
from collections import Counter

from domaingen.method import METHODS
from domaingen.reports.tables import Grid

ESCAPES = {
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
FIGURE = re.compile(r"(?P<mean>[+-]?\d+\.\d+) ?(?P<spread>± \S+|\[.*\])? ?(?:\(n=(?P<n>\d+)\))?(?P<remark>.*)")
MAX_SIDE_BY_SIDE = 3  # with more columns than this, a spread goes under its mean


def latex_text(text: str) -> str:
    return "".join(ESCAPES.get(character, character) for character in text).replace("--", "-{}-")


def with_real_names(label: str) -> str:
    """`er (cnn) minus deepall` becomes `ER (cnn) minus DeepAll`."""
    titles = {name: method.title for name, method in METHODS.items()}
    return re.sub(r"(?:^|(?<= minus ))\w+", lambda word: titles.get(word[0], word[0]), label)


def _cell(text: str, usual_n: str, is_best: bool, columns: int) -> str:
    if not (parts := FIGURE.fullmatch(text)):
        return latex_text(text)
    mean, spread = (latex_text(parts[name] or "").replace("-", "$-$") for name in ("mean", "spread"))
    small = spread.replace(", ", ",\n" if columns > MAX_SIDE_BY_SIDE else ", ").splitlines()
    if parts["n"] not in (None, usual_n):
        small.append(f"$n={parts['n']}$")
    if remark := parts["remark"].strip():
        small.append("guessing" if "guessing" in remark else latex_text(remark))
    lines = [rf"\textbf{{{mean}}}" if is_best else mean, *(rf"{{\scriptsize {words}}}" for words in small)]
    if columns <= MAX_SIDE_BY_SIDE or not small:
        return " ".join(lines)
    return r"\begin{tabular}[t]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"


def as_latex(grid: Grid, caption: str = "", label: str = "", bold_best: bool = True) -> str:
    """The number of seeds goes in the caption, and stays only in the cells that have another."""
    header, *rows = grid
    ours = [[FIGURE.fullmatch(cell) for cell in row] for row in rows]
    ours = [[parts if parts and parts["n"] else None for parts in row[1:]] for row in ours]  # a paper's has no n
    counts = Counter(parts["n"] for row in ours for parts in row if parts)
    n = max(counts, key=lambda n: (n != "1", counts[n]), default="1")
    columns = [[float(parts["mean"]) for parts in column if parts] for column in zip(*ours, strict=True)]
    best = [max(column) if bold_best and len(column) > 1 else None for column in columns]
    lines = []
    for (name, *cells), figures in zip(rows, ours, strict=True):
        indent = r"\quad " if name.startswith(" ") else ""
        shown = (
            _cell(cell, n, bool(parts and float(parts["mean"]) == top), len(cells))
            for cell, parts, top in zip(cells, figures, best, strict=True)
        )
        title = latex_text(with_real_names(name.strip())).replace(r"\_", r"\_\allowbreak{}")
        lines.append(" & ".join([r"\raggedright " + indent + title, *shown]))
    seeds = "of one seed" if n == "1" else f"over {n} seeds"
    caption = (
        caption.replace("over n seeds", seeds)
        .replace(", mean ± std of", ", of")
        .replace(", with 95% intervals of", ", of")
    )
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{latex_text(caption)}.}}\label{{{label}}}",
            rf"\begin{{tabular}}{{p{{0.29\textwidth}}{'r' * (len(header) - 1)}}}",
            r"\hline",
            " & ".join(map(latex_text, header)) + r" \\",
            r"\hline",
            *(line + r" \\" for line in lines),
            r"\hline",
            r"\end{tabular}",
            "\\end{table*}\n",
        ]
    )
