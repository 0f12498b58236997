"""Predictions to the figures in result.json."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from domaingen.data.splits import Split, count
from domaingen.storage import write_csv
from domaingen.training.runs import Run, Scores


def percent_correct(predicted: np.ndarray, labels: np.ndarray) -> float:
    return round(100 * float(np.mean(predicted == labels)), 4)


def validation_scores(predicted: np.ndarray, splits: list[Split]) -> Scores:
    """Accuracy on the pooled sources and on each one."""
    scores = {"val_acc": percent_correct(predicted, np.concatenate([split.labels for split in splits]))}
    parts = np.split(predicted, np.cumsum([len(split) for split in splits])[:-1])
    pairs = zip(splits, parts, strict=True)
    return scores | {
        f"val_acc_{split.domain}": percent_correct(part, split.labels) for split, part in pairs if len(split)
    }


def final_scores(run: Run, predict: Callable[..., np.ndarray]) -> Scores:
    """The one look at the target, after everything has been chosen. `predict` takes one or more splits."""
    sources, test, fresh, scores = run.task.sources, run.task.test, run.task.fresh, {}
    if not count(sources.val):
        labels = np.concatenate([split.labels for split in sources.train])
        scores["train_acc"] = percent_correct(predict(*sources.train), labels)
    if test:
        predicted, names = predict(test), [*sources.classes, "(in no source)"]
        scores["test_acc"] = percent_correct(predicted, test.labels)
        pairs = sorted(Counter(zip(test.labels, predicted, strict=True)).items())
        write_csv(
            run.folder / "confusion.csv",
            ({"class": names[a], "predicted": names[b], "count": n} for (a, b), n in pairs),
        )
    if fresh:
        scores["fresh_acc"] = percent_correct(predict(fresh), fresh.labels)
    return scores
