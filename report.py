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

from collections.abc import Collection, Sequence

import train_baselines as train_baselines  # tables need every method's name and baselines
from domaingen.errors import clear_errors
from domaingen.reports.comparison import Comparison, compare
from domaingen.reports.records import read_records, write_records
from domaingen.reports.tables import Grid, as_latex, as_markdown, as_text, latex_text, markdown_text
from domaingen.storage import exclusive, slug, write_csv, write_text


def sections(comparison: Comparison) -> dict[str, Grid]:
    name = comparison.caption()
    grids = {
        f"{name}: target accuracy in percent, mean ± std over n seeds": comparison.accuracy("test_acc"),
        f"{name}: accuracy on fresh images at the target's angle": comparison.accuracy("fresh_acc"),
        f"{name}: paired differences in points, with 95% intervals over n seeds": comparison.paired_differences(),
    }
    return {title: grid for title, grid in grids.items() if len(grid) > 1}


def write_tables(comparison: Comparison, folder: Path) -> str:
    grids = sections(comparison).items()
    text = "\n\n".join(f"{title}\n\n{as_text(grid)}" for title, grid in grids)
    write_text(folder / "table.txt", text + "\n")
    write_text(
        folder / "table.md", "\n".join(f"{markdown_text(title)}\n\n{as_markdown(grid)}\n" for title, grid in grids)
    )
    floats = (
        f"\\begin{{table*}}\n\\centering\n\\caption{{{latex_text(title)}}}\n{as_latex(grid)}\n\\end{{table*}}\n"
        for title, grid in grids
    )
    write_text(folder / "table.tex", "\n".join(floats))
    write_csv(folder / "table.csv", comparison.long_form())
    return text


def report(places: Sequence[Path], out: Path, figures: bool = True, show: Collection[str] | None = None) -> str:
    """Writes everything under `out` and returns the tables; with `show`, only those that hold one of those runs."""
    records, texts = read_records(places), []
    with exclusive(out):
        write_records(out / "runs.csv", records)
        for comparison in compare(records):
            if show is None or any(record.name in show for row in comparison.settings for record in row.records):
                folder = out / f"{slug(comparison.dataset)}-{comparison.data_hash[:6]}"
                folder.mkdir(exist_ok=True)
                texts.append(write_tables(comparison, folder))
                if figures:
                    from domaingen.reports.figures import draw_figures  # slow to import

                    draw_figures(comparison, folder)
    return "\n\n".join([*texts, f"{len(records)} run(s) in {out / 'runs.csv'}, with the tables beside it"])


if __name__ == "__main__":
    given = arguments.places or [Path("runs")]
    with clear_errors():
        print(
            report(given, arguments.out or next(filter(Path.is_dir, given), Path("runs")) / "report", arguments.figures)
        )
