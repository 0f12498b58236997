"""DisEnt's two-stage search (section 4.3), on source validation."""

from collections.abc import Callable

from domaingen.errors import UserError, note
from domaingen.options import Flags
from domaingen.storage import write_csv
from domaingen.training.runs import Run

WIDTHS, FIRST_ALPHA, ALPHAS = (16, 32, 64, 128), 0.5, (0.05, 0.1, 0.5, 1.0)


def two_stage_search(flags: Flags, train: Callable[[Flags], Run]) -> Run:
    """The domain width at a fixed alpha, then alpha. The chosen run gets search.csv, with every point tried."""
    if "alpha" in flags or "domain_dim" in flags:
        raise UserError("--search chooses --domain-dim and --alpha itself: leave them out")
    rows = []

    def best_of(stage: int, points: list[Flags]) -> Run:
        runs = []
        for point in points:
            runs.append(run := train(flags | point))
            if (val_acc := run.result()["val_acc"]) is None:
                raise UserError("--search needs a validation set: raise --val-fraction, or add images")
            rows.append({"stage": stage, **point, "val_acc": val_acc, "run": run.folder.name})
        return max(runs, key=lambda run: run.result()["val_acc"])

    widths = [{"domain_dim": width, "alpha": FIRST_ALPHA} for width in WIDTHS]
    width = best_of(1, widths).options.domain_dim
    chosen = best_of(2, [{"domain_dim": width, "alpha": alpha} for alpha in ALPHAS])
    write_csv(chosen.folder / "search.csv", (row | {"chosen": row["run"] == chosen.folder.name} for row in rows))
    note(f"source validation chose --domain-dim {width} --alpha {chosen.options.alpha}")
    return chosen
