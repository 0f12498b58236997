"""The end of a run: calibration on the sources, the one look at the target, and the answer for each image."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from domaingen.data.batches import Pool
from domaingen.data.camera import retaken
from domaingen.data.domains import evenly
from domaingen.data.splits import SourceData, Split, count, labels_of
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
from domaingen.networks.familiarity import SourceSummary
from domaingen.networks.network import Network, resized
from domaingen.runs import Run
from domaingen.storage import atomic_write, write_csv

SUMMARY_IMAGES = 1000
MIN_UNSEEN_IMAGES = 20  # to set the summary's limit on
SAMPLE_FEATURES = 600  # in all
SAMPLE_IMAGES = 8  # of each domain
SHOWN_ERRORS = 16  # of the target, and as many of the sources
SHOWN_SIDE = 96


class Answers(NamedTuple):
    """For each image of some splits. A non-neural method has only the first."""

    predicted: np.ndarray
    confidence: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None


Predict = Callable[[list[Split]], Answers]
AsInput = Callable[[Split], Split]  # turns images into features, for a frozen network


@torch.no_grad()
def evaluate(run: Run, network: Network, as_input: AsInput, device: torch.device) -> Scores:
    """Gives the network its summary of the sources and its temperature, and then scores it."""
    sources = run.task.sources

    def observe(splits: list[Split]) -> Tensor:
        observed = infer(network, Pool(list(map(as_input, splits)), device), network.observe)
        require_finite(observed, run.options.steps or 0)
        return observed.to(device)

    on_val = observe(sources.val) if count(sources.val) else None

    def predict(splits: list[Split]) -> Answers:
        observed = on_val if on_val is not None and splits is sources.val else observe(splits)
        probabilities, unfamiliar = network.answer(observed)
        confidence, predicted = probabilities.cpu().max(1)
        return Answers(predicted.numpy(), confidence.numpy(), None if unfamiliar is None else unfamiliar.cpu().numpy())

    if run.job.is_trial:
        return score(run, predict) | trial_scores(run, predict)
    network.summary = summarise(network, sources, observe, on_val).to(device)
    if on_val is not None:
        logits, _ = network.cautious_logits(on_val)
        temperature = best_temperature(logits.cpu().numpy(), labels_of(sources.val))
        network.spec = replace(network.spec, temperature=temperature)
    return {"temperature": network.spec.temperature} | score(run, predict)


def summarise(
    network: Network, sources: SourceData, observe: Callable[[list[Split]], Tensor], on_val: Tensor | None
) -> SourceSummary:
    per_class = max(2, SUMMARY_IMAGES // (len(sources.classes) * len(sources.train)))
    sample = [split.sample_each_class(per_class) for split in sources.train]
    labels = labels_of(sample)
    domains = np.repeat(np.arange(len(sample)), list(map(len, sample)))
    fitted = observe(sample)
    unseen = fitted[:0] if on_val is None else on_val
    if len(unseen) < MIN_UNSEEN_IMAGES:  # training images must stand in, but each class keeps its first
        is_held_out = np.zeros(len(labels), bool)
        is_held_out[evenly(len(labels), len(labels) // 4)] = True
        is_held_out[np.unique(labels, return_index=True)[1]] = False
        unseen = torch.cat([unseen, fitted[torch.from_numpy(is_held_out)]])
        fitted = fitted[torch.from_numpy(~is_held_out)]
        labels = labels[~is_held_out]
        domains = domains[~is_held_out]

    def views(observed: Tensor) -> list[Tensor]:
        return [z.cpu() for z in network.views(observed)]

    return SourceSummary.fit(views(fitted), labels, domains, views(unseen if len(unseen) else fitted))


def trial_scores(run: Run, predict: Predict) -> Scores:
    val = run.task.sources.val
    scores = {"effective_n": effective_size(labels_of([run.task.test] if run.task.test else val))}
    if run.options.fold and count(val) and val[0].pixels.ndim == 4:
        predicted = predict([retaken(split) for split in val]).predicted
        scores["retaken_acc"] = percent_correct(predicted, labels_of(val))
        scores["retaken_balanced_acc"] = balanced_accuracy(predicted, labels_of(val))
    return scores


def score(run: Run, predict: Predict) -> Scores:
    """For any kind of model, after everything about it has been chosen."""
    task = run.task
    sources = task.sources
    names = [*sources.classes, *task.unseen_classes]
    scores: Scores = {}
    answered: dict[str, tuple[list[Split], Answers]] = {}
    if count(sources.val):
        labels = labels_of(sources.val)
        answers = predict(sources.val)
        answered["val"] = (sources.val, answers)
        scores["val_balanced_acc"] = balanced_accuracy(answers.predicted, labels)
        scores["val_is_uneven"] = are_uneven(labels)
        scores["guessing"] = could_be_guessing(answers.predicted, labels)
    if not count(sources.val) or (run.options.frozen and not run.job.is_trial):  # on cached features it is free
        answers = predict(sources.train)
        answered["train"] = (sources.train, answers)
        scores["train_acc"] = percent_correct(answers.predicted, labels_of(sources.train))
    if task.test:
        labels = task.test.labels
        answers = predict([task.test])
        answered["test"] = ([task.test], answers)
        scores |= target_scores(labels, answers.predicted, answers.confidence, names)
        scores["test_guessing"] = could_be_guessing(answers.predicted, labels)
        scores["test_majority_acc"] = percent_correct(np.bincount(labels).argmax(), labels)
        pairs = sorted(Counter(zip(labels, answers.predicted, strict=True)).items())
        rows = ({"class": names[true], "predicted": names[answer], "count": n} for (true, answer), n in pairs)
        write_csv(run.folder / "confusion.csv", rows)
    if task.fresh:
        scores["fresh_acc"] = percent_correct(predict([task.fresh]).predicted, task.fresh.labels)
    if not run.job.is_trial:
        write_answers(run, answered, names)
    return scores


def write_answers(run: Run, answered: dict[str, tuple[list[Split], Answers]], names: list[str]) -> None:
    """Writes predictions.csv, and keeps the images of the most confident errors for the report's gallery."""
    images = [
        image for part, (splits, answers) in answered.items() for image in each_image(part, splits, answers, names)
    ]
    write_csv(run.folder / "predictions.csv", (row for row, _, _ in images))
    errors = [image for image in images if image[0]["class"] != image[0]["answer"] and "confidence" in image[0]]
    errors.sort(key=lambda image: -float(image[0]["confidence"]))
    shown = [image for image in errors if image[0]["part"] == "test"][:SHOWN_ERRORS]
    shown += [image for image in errors if image[0]["part"] != "test"][:SHOWN_ERRORS]
    if shown and run.task.sources.train[0].pixels.ndim == 4:
        pixels = torch.from_numpy(np.stack([split.pixels[row] for _, split, row in shown])).float()
        pixels = resized(pixels, min(SHOWN_SIDE, pixels.shape[-1]))
        columns = {
            name: [row[name] for row, _, _ in shown] for name in ("path", "part", "class", "answer", "confidence")
        }
        with atomic_write(run.folder / "errors.npz") as file:
            np.savez(file, images=pixels.round().byte().numpy(), **columns)  # type: ignore[arg-type]


def each_image(
    part: str, splits: list[Split], answers: Answers, names: list[str]
) -> Iterator[tuple[dict[str, Any], Split, int]]:
    """Its row of predictions.csv, and where its pixels are."""
    place = 0
    for split in splits:
        for row, label in zip(split.rows.tolist(), split.labels.tolist(), strict=True):
            cells: dict[str, Any] = {"path": split.paths[row] if split.paths else f"{split.domain} #{row}"}
            cells |= {"domain": split.domain, "part": part, "class": names[label]}
            cells["answer"] = names[answers.predicted[place]]
            if answers.confidence is not None and answers.unfamiliar is not None:
                cells["confidence"] = f"{answers.confidence[place]:.4f}"
                cells["unfamiliar"] = int(answers.unfamiliar[place])
            yield cells, split, row
            place += 1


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
            features=infer(network, pool, network.features).numpy(),
            labels=pool.labels,
            domains=pool.domains,
            invariant_dim=network.invariant_dim,
            images=shown.gather(np.arange(len(shown))),
            image_domains=shown.domains,
        )
