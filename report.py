"""Turns finished runs into one CSV, tables (text, CSV, Markdown, LaTeX) and figures.

python report.py runs
"""

from pathlib import Path

from domaingen.cli import command_parser

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("places", nargs="*", type=Path, metavar="RUNS_DIR", help="or a runs.csv (default: runs)")
    parser.add_argument("--out", type=Path, help="(default: report, inside the first folder of runs)")
    parser.add_argument("--no-figures", dest="figures", action="store_false", help="write the tables only")
    arguments = parser.parse_args()

import re
from collections.abc import Collection, Sequence

import train_baselines as train_baselines  # tables need every method's name and baselines
from domaingen.errors import UserError, clear_errors
from domaingen.reports.comparison import Comparison, compare
from domaingen.reports.latex import as_latex
from domaingen.reports.records import read_records, write_records
from domaingen.reports.tables import Grid, as_markdown, as_text, markdown_text
from domaingen.storage import exclusive, slug, write_csv, write_text


def sections(comparison: Comparison) -> dict[str, tuple[str, Grid]]:
    """By a short name: the title and the table."""
    seeds, paired = "in percent, mean ± std over n seeds", "in points, with 95% intervals over n seeds"
    grids = {
        "accuracy": (f"target accuracy {seeds}", comparison.accuracy("test_acc")),
        "fresh": (f"accuracy on fresh images at the target's angle, {seeds}", comparison.accuracy("fresh_acc")),
        "paired": (f"paired differences {paired}", comparison.paired_differences()),
    }
    if comparison.is_uneven:
        balanced = "test_balanced_acc"
        grids["balanced"] = (f"balanced accuracy {seeds}", comparison.accuracy(balanced))
        grids["paired-balanced"] = (
            f"paired differences of balanced accuracy {paired}",
            comparison.paired_differences(balanced),
        )
        grids["recall"] = (f"recall of the worst classes {seeds}", comparison.recalls())
    grids["untested"] = (f"trained with no target; validation accuracy {seeds}", comparison.without_a_target())
    return {
        key: (f"{comparison.caption()}: {title}", grid + comparison.left_out(grid[0]))
        for key, (title, grid) in grids.items()
        if len(grid) > 1
    }


def write_tables(comparison: Comparison, folder: Path) -> str:
    grids = sections(comparison)
    text = "\n\n".join(f"{title}\n\n{as_text(grid)}" for title, grid in grids.values())
    if mixed := comparison.mixed_code():
        text += f"\n\nThe code changed between the runs of: {'; '.join(mixed)}. Run their sweep again, with --rerun."
    write_text(folder / "table.txt", text + "\n")
    markdown = (f"{markdown_text(title)}\n\n{as_markdown(grid)}\n" for title, grid in grids.values())
    write_text(folder / "table.md", "\n".join(markdown))
    name = re.sub(r"[^a-zA-Z0-9]+", "-", folder.name).strip("-")
    floats = (
        as_latex(grid, title, f"tab:{name}-{key}", bold_best=not key.startswith(("paired", "recall")))
        for key, (title, grid) in grids.items()
    )
    write_text(folder / "table.tex", "\n".join(floats))
    write_csv(folder / "table.csv", comparison.long_form())
    return text


def report(places: Sequence[Path], out: Path, figures: bool = True, show: Collection[str] | None = None) -> str:
    """Writes everything under `out` and returns the tables; with `show`, only those that hold one of those runs."""
    texts, kept = [], out / "runs.csv"
    if missing := [place for place in places if not place.exists()]:
        raise UserError(f"there is no {missing[0]}. Give the --out folder of some runs, or a runs.csv.")
    with exclusive(out):
        records = read_records([kept, *places] if kept.exists() else places)
        write_records(kept, records)
        for comparison in compare(records):
            if show is None or any(record.name in show for record in comparison.records):
                folder = out / f"{slug(comparison.dataset)}-{comparison.data_hash[:6]}"
                folder.mkdir(exist_ok=True)
                texts.append(write_tables(comparison, folder))
                if figures:
                    from domaingen.reports.figures import draw_figures  # slow to import

                    draw_figures(comparison, folder)
    return "\n\n".join([*texts, f"{len(records)} run(s) in {kept}, with the tables beside it"])


if __name__ == "__main__":
    given = arguments.places or [Path("runs")]
    with clear_errors():
        print(
            report(given, arguments.out or next(filter(Path.is_dir, given), Path("runs")) / "report", arguments.figures)
        )
