"""A run's end: the one look at the target, and result.json."""

import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from domaingen.data.splits import count
from domaingen.errors import note
from domaingen.logs import log_hyperparameters
from domaingen.metrics import (
    Scores,
    are_uneven,
    balanced_accuracy,
    could_be_guessing,
    percent_correct,
    target_scores,
)
from domaingen.runs import Run
from domaingen.storage import FORMAT_VERSION, exclusive, write_csv, write_json

Predict = Callable[..., tuple[np.ndarray, np.ndarray | None]]  # one or more splits to classes, and any confidences


def final_scores(run: Run, predict: Predict, on_val: np.ndarray) -> Scores:
    """After everything has been chosen. `on_val` are the predictions for the validation set."""
    sources, test, fresh, scores = run.task.sources, run.task.test, run.task.fresh, Scores()
    if count(sources.val):
        labels = np.concatenate([split.labels for split in sources.val])
        scores["val_balanced_acc"] = balanced_accuracy(on_val, labels)
        scores["val_is_uneven"], scores["guessing"] = are_uneven(labels), could_be_guessing(on_val, labels)
    else:
        labels = np.concatenate([split.labels for split in sources.train])
        scores["train_acc"] = percent_correct(predict(*sources.train)[0], labels)
    if test:
        (predicted, confidence), names = predict(test), [*sources.classes, *run.task.unseen_classes]
        scores |= target_scores(test.labels, predicted, confidence, names)
        pairs = sorted(Counter(zip(test.labels, predicted, strict=True)).items())
        write_csv(
            run.folder / "confusion.csv",
            ({"class": names[a], "predicted": names[b], "count": n} for (a, b), n in pairs),
        )
    if fresh:
        scores["fresh_acc"] = percent_correct(predict(fresh)[0], fresh.labels)
    return scores


def execute(run: Run, fit: Callable[[Run], Scores], is_intact: Callable[[Run], bool]) -> Run:
    """Calls `fit` unless the run is done and `is_intact`."""
    with exclusive(run.folder):
        if not any(run.folder.glob("[!.]*")):  # 0.2.1's runs stay without
            write_json(run.folder / "code.json", {"code": run.code})
        if left_out := run.task.seen + run.task.unreadable:
            write_csv(run.folder / "left_out.csv", (image._asdict() for image in left_out))
        if not (run.result() and is_intact(run)):
            _finish(run, fit(run))
        elif (run.folder / "code.json").exists():
            note(f"already done: {run.folder}")
        else:
            note(f"already done by an earlier release, and perhaps by other code; --rerun trains again: {run.folder}")
    return run


def _finish(run: Run, scores: Scores) -> None:
    sources, timing = run.task.sources, scores.pop("timing", {})
    result: Scores = {
        "format_version": FORMAT_VERSION,
        **{key: run.config[key] for key in ("dataset", "method", "target", "seed")},
        **dict.fromkeys(("val_acc", "val_balanced_acc", "test_acc", "test_balanced_acc", "test_recall", "test_ece")),
        **dict.fromkeys(("selected_step", "temperature")),
        **scores,
        "n_train": count(sources.train),
        "n_val": count(sources.val),
        "n_test": len(run.task.test or ()),
        "n_left_out": {part: sum(image.part == part for image in run.task.seen) for part in ("val", "test")},
        "left_out_hash": run.task.left_out_hash,
        "grouped_by": run.task.grouped_by,
        "sources": [split.domain for split in sources.train],
        "classes": sources.classes,
        "data_hash": run.task.data_hash,
        "domain_hashes": run.task.domain_hashes,
        "config": run.config,
        "overrides": run.overrides,
        "asked": run.asked,
        "code": run.code,
        **{key: run.choice[key] for key in ("chosen", "why") if key in run.choice},
        **({"trial": True} if run.role == "trial" else {}),
    }
    if run.choice:
        write_csv(run.folder / "search.csv", run.choice["trials"])
    log_hyperparameters(run.log_folder, run.config, result)
    write_json(run.folder / "timing.json", timing | {"finished_at": time.time()})
    write_json(run.folder / "result.json", result)
