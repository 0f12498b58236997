"""One run, for any method: from flags to its data and folder, and from its scores to result.json."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from domaingen.data.domains import Dataset
from domaingen.data.splits import Task, choose_domains, count, load_task
from domaingen.errors import UserError, note
from domaingen.hardware import has_bf16, pick_device
from domaingen.options import NAMED_WEIGHTS, NO_TARGET, Flags, Options
from domaingen.storage import FORMAT_VERSION, digest, exclusive, file_digest, slug, write_json
from domaingen.training.algorithm import find_method
from domaingen.training.presets import FindBackbone, resolve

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


def settings_of(options: Options) -> dict[str, Any]:
    return options.settings(find_method(options.method).option_names())


def _config(options: Options, dataset: str) -> dict[str, Any]:
    config = {"dataset": dataset, "method": options.method, **settings_of(options)}
    if options.weights not in NAMED_WEIGHTS:
        if not Path(options.weights).is_file():
            raise UserError(f"--weights: there is no file {options.weights}. Give a file, pretrained or none.")
        config["weights"] = f"sha256:{file_digest(Path(options.weights))}"
    return config


def folder_name(config: dict[str, Any], data_hash: str) -> str:
    defaults = settings_of(Options(config["method"]))
    changed = {name: value for name, value in config.items() if name not in defaults or value != defaults[name]}
    words = (slug(config[key]) for key in ("dataset", "method", "target"))
    return "-".join([*words, f"seed{config['seed']}", digest([changed, data_hash])[:10]])


def prepare_run(flags: Flags, dataset: Dataset, find_backbone: FindBackbone) -> Run:
    method, device = find_method(flags["method"]), pick_device(flags.get("device", Options.device))
    target, sources = choose_domains(dataset, flags)
    subset = sources if len(sources) + (target != NO_TARGET) < len(dataset.domains) else []
    options_of = partial(
        resolve, method, benchmark=dataset.benchmark, side=dataset.side_of(sources), find_backbone=find_backbone
    )
    options = options_of(flags | {"target": target, "sources": subset})
    if options.precision == "auto":
        options = replace(options, precision="bf16" if has_bf16(device) else "fp32")
    method.refuse(dataset, options, sources)
    config, task = _config(options, dataset.name), load_task(dataset, options, sources)
    preset = settings_of(options_of({name: config[name] for name in CHOOSE_THE_PRESET if name in config}))
    overrides = {name: config[name] for name, value in preset.items() if config[name] not in (value, None)}
    folder = options.out / folder_name(config, task.data_hash)
    if (
        options.frozen
        and (as_paper := options.out / folder_name(config | {"recipe": "paper"}, task.data_hash)).exists()
    ):
        folder = as_paper  # 0.2.1 named frozen runs so
    return Run(options, config, overrides, task, device, folder)


def execute(run: Run, fit: Callable[[Run], Scores]) -> Run:
    """Calls `fit` unless the run is done."""
    with exclusive(run.folder):
        if (run.folder / "result.json").exists():
            note(f"already done: {run.folder}")
        else:
            _finish(run, fit(run))
    return run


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
