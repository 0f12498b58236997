"""One run, for any method: from flags to its data and folder, and from its scores to result.json."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import NAMED_WEIGHTS, NEURAL, NO_TARGET, Flags, Options
from datasets import Dataset, open_dataset
from hardware import has_bf16, pick_device
from messages import UserError, note
from presets import resolve
from splits import Split, Task, choose_domains, count, load_task
from storage import FORMAT_VERSION, digest, exclusive, file_digest, slug, write_csv, write_json

CHOOSE_THE_PRESET = ("method", "target", "seed", "recipe", "backbone", "frozen", "precision")

Scores = dict[str, Any]


@dataclass(frozen=True)
class Run:
    options: Options
    config: dict[str, Any]  # all that bears on the result, with no paths
    overrides: dict[str, Any]  # the part of it that differs from the preset
    task: Task
    device: torch.device
    folder: Path

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except ValueError:
            raise UserError(f"{path} is damaged. Delete it and run the same command again.") from None

    def summary(self) -> str:
        result = self.result()
        names = {"train_acc": "sources", "val_acc": "validation", "test_acc": "target", "fresh_acc": "fresh images"}
        scores = ", ".join(f"{title} {result[key]:.2f}%" for key, title in names.items() if result.get(key) is not None)
        return f"{result['method']} on {result['dataset']}, target {result['target']}: {scores}\n{self.folder}"


def _config(options: Options, dataset: str) -> dict[str, Any]:
    config = {"dataset": dataset, "method": options.method, **options.settings()}
    if options.weights not in NAMED_WEIGHTS:
        if not Path(options.weights).is_file():
            raise UserError(f"--weights: there is no file {options.weights}. Give a file, pretrained or none.")
        config["weights"] = f"sha256:{file_digest(Path(options.weights))}"
    return config


def _overrides(config: dict[str, Any], options: Options, side: int) -> dict[str, Any]:
    identity = {name: config[name] for name in CHOOSE_THE_PRESET if name in config}
    preset = resolve(identity | {"dataset": options.dataset}, side).settings()
    return {name: config[name] for name, value in preset.items() if config[name] not in (value, None)}


def folder_name(config: dict[str, Any], data_hash: str) -> str:
    defaults = Options(config["method"]).settings()
    changed = {name: value for name, value in config.items() if name not in defaults or value != defaults[name]}
    words = (slug(config[key]) for key in ("dataset", "method", "target"))
    return "-".join([*words, f"seed{config['seed']}", digest([changed, data_hash])[:10]])


def execute(
    flags: Flags, fit: Callable[[Run], Scores], precheck: Callable[[Dataset, Options, list[str]], None] | None = None
) -> Run:
    """Calls `fit` unless the run is done. `precheck` may refuse the job before any image is decoded."""
    device = pick_device(flags.get("device", Options.device))
    dataset = open_dataset(flags["dataset"], flags.get("data_dir", Options.data_dir), flags.get("seed", Options.seed))
    target, sources = choose_domains(dataset, flags)
    subset = sources if len(sources) + (target != NO_TARGET) < len(dataset.domains) else []
    side = dataset.side_of(sources)
    options = resolve(flags | {"target": target, "sources": subset}, side)
    if options.method in NEURAL and options.precision == "auto":
        options = replace(options, precision="bf16" if has_bf16(device) else "fp32")
    if precheck:
        precheck(dataset, options, sources)
    config, task = _config(options, dataset.name), load_task(dataset, options, sources)
    folder = options.out / folder_name(config, task.data_hash)
    run = Run(options, config, _overrides(config, options, side), task, device, folder)
    with exclusive(run.folder):
        if (run.folder / "result.json").exists():
            note(f"already done: {run.folder}")
        else:
            _finish(run, fit(run))
    return run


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


def _finish(run: Run, scores: Scores) -> None:
    sources = run.task.sources
    result = {
        "format_version": FORMAT_VERSION,
        **{key: run.config[key] for key in ("dataset", "method", "target", "seed")},
        **dict.fromkeys(("val_acc", "test_acc", "selected_step")),
        **scores,
        "n_train": count(sources.train),
        "n_val": count(sources.val),
        "n_test": len(run.task.test or ()),
        "sources": [split.domain for split in sources.train],
        "classes": sources.classes,
        "data_hash": run.task.data_hash,
        "config": run.config,
        "overrides": run.overrides,
    }
    write_json(run.folder / "result.json", result)
