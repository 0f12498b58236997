"""Predictions to scores, in percent, and the temperature that makes confidence match accuracy."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from domaingen.data.splits import Split

Scores = dict[str, Any]
CALIBRATION_BINS = 15


def percent_correct(predicted: np.ndarray | np.integer[Any], labels: np.ndarray) -> float:
    return round(100 * float(np.mean(predicted == labels)), 4)


def recalls(predicted: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """For each class that occurs."""
    counts = np.bincount(labels)
    right = np.bincount(labels, predicted == labels)
    return {label: round(100 * float(right[label] / counts[label]), 4) for label in np.flatnonzero(counts).tolist()}


def balanced_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    return round(float(np.mean(list(recalls(predicted, labels).values()))), 4)


def effective_size(labels: np.ndarray) -> float:
    """As many images of equal classes would give a balanced accuracy that is as certain."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(len(counts) ** 2 / np.sum(1 / counts)) if len(labels) else 0.0


def are_uneven(labels: np.ndarray) -> bool:
    """Enough for balanced accuracy to be worth showing: a class is rare, or a tenth of the images are in excess."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() >= 3 * counts.min() or (counts - counts.mean()).clip(0).sum() >= 0.1 * len(labels))


def could_be_guessing(predicted: np.ndarray, labels: np.ndarray) -> bool:
    """Whether labels that were shuffled would give this balanced accuracy more often than once in a hundred times."""
    rng = np.random.default_rng(0)
    achieved = balanced_accuracy(predicted, labels)
    chance = 100 / len(np.unique(labels))
    if achieved > (100 + chance) / 2:  # on a handful of images, no test can tell
        return False
    shuffled = [balanced_accuracy(rng.permutation(predicted), labels) for _ in range(200)]
    return bool(achieved <= np.mean(shuffled) + 2.33 * np.std(shuffled))


def validation_scores(predicted: np.ndarray, splits: list[Split], by_source: bool = False) -> Scores:
    """On the pooled sources and on each one. With `by_source`, a small source counts as much as a large one."""
    labels = np.concatenate([split.labels for split in splits])
    parts = np.split(predicted, np.cumsum([len(split) for split in splits])[:-1])
    pairs = zip(splits, parts, strict=True)
    each = {f"val_acc_{split.domain}": percent_correct(part, split.labels) for split, part in pairs if len(split)}
    overall = round(mean(each.values()), 4) if by_source else percent_correct(predicted, labels)
    return {"val_acc": overall, "val_balanced_acc": balanced_accuracy(predicted, labels)} | each


def deciding_score(row: Scores, balance: bool) -> float:
    return row["val_balanced_acc" if balance else "val_acc"]


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy over equal bins, from 0 to 1 (Guo et al., 2017)."""
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return round(float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right)), 4)


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The one with the least cross-entropy. As in Platt's scaling, n images never prove more than (n + 1) / (n + 2)."""
    known = labels < logits.shape[1]
    z = torch.from_numpy(logits[known]).double()
    y = torch.from_numpy(labels[known])
    wanted = torch.lerp(z[range(len(y)), y], z.mean(1), 1 / (len(y) + 2)).mean()
    low = 0.02
    high = 50.0
    for _ in range(20):  # the loss is least where the expected logit is that of the labels
        middle = (low * high) ** 0.5
        too_sure = ((z / middle).softmax(1) * z).sum(1).mean() > wanted
        low, high = (middle, high) if too_sure else (low, middle)
    return round(middle, 4)


def probe_accuracy(features: np.ndarray, labels: np.ndarray, new_features: np.ndarray, new_labels: np.ndarray) -> float:
    """What logistic regression can read from features."""
    from sklearn.linear_model import LogisticRegression  # slow to import
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000, tol=1e-3))
    with threadpool_limits(1):  # on matrices this small, threads cost far more than they save
        return percent_correct(probe.fit(features, labels).predict(new_features), new_labels)


def target_scores(
    labels: np.ndarray, predicted: np.ndarray, confidence: np.ndarray | None, names: Sequence[str]
) -> Scores:
    return {
        "test_acc": percent_correct(predicted, labels),
        "test_balanced_acc": balanced_accuracy(predicted, labels),
        "test_recall": {names[label]: recall for label, recall in recalls(predicted, labels).items()},
        "test_ece": None if confidence is None else calibration_error(confidence, predicted == labels),
        "test_is_uneven": are_uneven(labels),
    }


def in_words(result: Scores, **titles: str) -> str:
    """These parts' accuracies; where classes are uneven, the balanced one too, and the worst class."""
    phrases = []
    for part, title in titles.items():
        if result.get(f"{part}_acc") is None or (part == "train" and result.get("val_acc") is not None):
            continue
        phrase = f"{title} {result[f'{part}_acc']:.2f}%"
        if result.get(f"{part}_is_uneven"):
            recall = result.get(f"{part}_recall")
            worst = recall and min(recall, key=recall.get)
            lowest = f"; lowest recall {recall[worst]:.2f}%, of {worst}" if recall else ""
            phrase += f" (balanced {result[f'{part}_balanced_acc']:.2f}%{lowest})"
        phrases.append(phrase)
    return ", ".join(phrases)
