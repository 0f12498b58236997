"""The end of a run: calibration on the sources, and the one look at the target."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from domaingen.data.batches import Pool
from domaingen.data.camera import retaken
from domaingen.data.splits import Split, count, labels_of
from domaingen.engine import infer, require_finite
from domaingen.metrics import (
    Scores,
    are_uneven,
    balanced_accuracy,
    best_temperature,
    could_be_guessing,
    effective_size,
    percent_correct,
    target_scores,
)
from domaingen.networks.network import Network
from domaingen.runs import Run
from domaingen.storage import atomic_write, write_csv

SAMPLE_FEATURES = 600  # in all
SAMPLE_IMAGES = 8  # of each domain

Predict = Callable[[list[Split]], tuple[np.ndarray, np.ndarray | None]]  # gives classes, and any confidences
AsInput = Callable[[Split], Split]  # turns images into features, for a frozen network


def evaluate(run: Run, network: Network, as_input: AsInput, device: torch.device) -> Scores:
    """Sets the network's temperature on source validation, and then scores it."""
    computed: dict[tuple[int, ...], tuple[list[Split], Tensor]] = {}  # it holds the splits, so their ids stay theirs

    def logits_of(splits: list[Split]) -> Tensor:
        key = tuple(map(id, splits))
        if key not in computed:
            logits = infer(network, Pool(list(map(as_input, splits)), device))
            require_finite(logits, run.options.steps or 0)
            computed[key] = (splits, logits)
        return computed[key][1]

    def predict(splits: list[Split]) -> tuple[np.ndarray, np.ndarray]:
        logits = logits_of(splits)
        confidence = (logits / network.spec.temperature).softmax(1).amax(1)
        return logits.argmax(1).numpy(), confidence.numpy()

    val = run.task.sources.val
    if count(val):
        temperature = best_temperature(logits_of(val).numpy(), labels_of(val))
        network.spec = replace(network.spec, temperature=temperature * run.job.choice.temperature_ratio)
    scores = {"temperature": network.spec.temperature} | score(run, predict)
    if run.options.fold and count(val) and network.is_image:
        predicted, _ = predict([retaken(split) for split in val])
        scores["retaken_acc"] = percent_correct(predicted, labels_of(val))
        scores["retaken_balanced_acc"] = balanced_accuracy(predicted, labels_of(val))
    held_out = run.task.test
    if run.job.is_trial:
        scores["effective_n"] = effective_size(labels_of([held_out] if held_out else val))
    if run.job.is_trial and held_out:
        needed = best_temperature(logits_of([held_out]).numpy(), held_out.labels)
        scores["temperature_ratio"] = needed / network.spec.temperature
    return scores


def score(run: Run, predict: Predict) -> Scores:
    """For any kind of model, after everything about it has been chosen."""
    task = run.task
    sources = task.sources
    scores: Scores = {}
    if count(sources.val):
        labels = labels_of(sources.val)
        predicted, _ = predict(sources.val)
        scores["val_balanced_acc"] = balanced_accuracy(predicted, labels)
        scores["val_is_uneven"] = are_uneven(labels)
        scores["guessing"] = could_be_guessing(predicted, labels)
    else:
        predicted, _ = predict(sources.train)
        scores["train_acc"] = percent_correct(predicted, labels_of(sources.train))
    if task.test:
        names = [*sources.classes, *task.unseen_classes]
        predicted, confidence = predict([task.test])
        scores |= target_scores(task.test.labels, predicted, confidence, names)
        scores["test_guessing"] = could_be_guessing(predicted, task.test.labels)
        scores["test_majority_acc"] = percent_correct(np.bincount(task.test.labels).argmax(), task.test.labels)
        pairs = sorted(Counter(zip(task.test.labels, predicted, strict=True)).items())
        rows = ({"class": names[true], "predicted": names[answer], "count": n} for (true, answer), n in pairs)
        write_csv(run.folder / "confusion.csv", rows)
    if task.fresh:
        predicted, _ = predict([task.fresh])
        scores["fresh_acc"] = percent_correct(predicted, task.fresh.labels)
    return scores


def save_sample(run: Run, network: Network, as_input: AsInput, device: torch.device) -> None:
    """Keeps features and a few images of each domain, so that figures need only the run's folder."""
    sources = run.task.sources
    splits = [val or train for train, val in zip(sources.train, sources.val, strict=True)]
    if run.task.test:
        splits.append(run.task.test)
    pool = Pool([as_input(split).sample(SAMPLE_FEATURES // len(splits) + 1) for split in splits], device)
    shown = Pool([split.sample(SAMPLE_IMAGES) for split in splits], device)
    with atomic_write(run.folder / "sample.npz") as file:
        np.savez(
            file,
            features=infer(network, pool, features=True).numpy(),
            labels=pool.labels,
            domains=pool.domains,
            invariant_dim=network.invariant_dim,
            images=shown.gather(np.arange(len(shown))),
            image_domains=shown.domains,
        )
