"""One run, for any method: from flags to its options, its data and its folder."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domaingen.algorithm import find_method
from domaingen.data.domains import OWN_COPY, Dataset
from domaingen.data.tasks import Task, choose_domains, load_task
from domaingen.errors import UserError, note
from domaingen.fast.int8 import has_int8
from domaingen.fingerprint import code_of, modules_of
from domaingen.hardware import fastest_precision, pick_device
from domaingen.metrics import describe
from domaingen.options import NAMED_WEIGHTS, NO_TARGET, Flags, Options, flag
from domaingen.presets import FindBackbone, resolve, without_effect
from domaingen.storage import digest, file_digest, slug

CHOOSE_THE_PRESET = ("method", "target", "seed", "recipe", "backbone", "frozen", "anchored", "precision")
TRIALS = "trials"  # the folder under --out for the runs of searches
GUESSING = "validation is no better than guessing: check the labels, or train longer"

# Beside the options, a job's flags may hold:
#   role     "sweep": it shares its frozen backbone's file; "trial": it keeps no checkpoint, and is in no table
#   choice   what a search asked for and found, which the run records


@dataclass(frozen=True)
class Run:
    options: Options
    config: dict[str, Any]  # all that bears on the result, with no paths
    overrides: dict[str, Any]  # the part of it that differs from the preset
    asked: dict[str, Any]  # the part of it that the user gave
    task: Task
    device: torch.device
    folder: Path
    code: str
    role: str
    choice: dict[str, Any]

    def result(self) -> dict[str, Any]:
        return stored_json(self.folder / "result.json")

    @property
    def log_folder(self) -> Path:
        """TensorBoard names a run by its path, so the last part of that says what the hash does not."""
        if any(self.folder.glob("events.out.tfevents.*")):  # begun by 0.2.1
            return self.folder
        words = [self.config[name] for name in ("backbone", "recipe") if name in self.config]
        words += [name for name in ("frozen", "anchored") if self.config.get(name)]
        words += [f"{name}={value}" for name, value in self.overrides.items()]
        return self.folder / re.sub(r"[^\w.,=-]+", "_", ",".join(words), flags=re.ASCII)[:200]

    def summary(self) -> str:
        result = self.result()
        scores = describe(result, train="sources", val="validation", test="target", fresh="fresh images")
        warning = f"; {GUESSING}" if result.get("guessing") else ""
        if left_out := len(self.task.seen + self.task.unreadable):
            warning += f"; {left_out} image(s) left out, listed in left_out.csv"
        return f"{result['method']} on {result['dataset']}, target {result['target']}: {scores}{warning}\n{self.folder}"


def stored_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def settings_of(options: Options) -> dict[str, Any]:
    return options.settings(find_method(options.method).option_names())


def config_of(options: Options, dataset: str) -> dict[str, Any]:
    config = {"dataset": dataset, "method": options.method, **settings_of(options)}
    if options.weights not in NAMED_WEIGHTS:
        if not Path(options.weights).is_file():
            raise UserError(f"--weights: there is no file {options.weights}. Give a file, pretrained or none.")
        config["weights"] = f"sha256:{file_digest(Path(options.weights))}"
    return config


def as_asked(flags: Flags, config: dict[str, Any]) -> dict[str, Any]:
    """What makes the runs of one command a row, whatever defaults and choices each target leads to."""
    names = {*flags, "recipe", "sources"} - {"target", "seed"}
    return {name: value for name, value in config.items() if name in names}


def folder_name(config: dict[str, Any], data_hash: str, *extras: object) -> str:
    defaults = settings_of(Options(config["method"]))
    changed = {name: value for name, value in config.items() if name not in defaults or value != defaults[name]}
    words = (slug(config[key]) for key in ("dataset", "method", "target"))
    return "-".join([*words, f"seed{config['seed']}", digest([changed, data_hash, *filter(None, extras)])[:10]])


def latest_revision(first: Path, code: str, n_test: int, rerun: bool) -> Path:
    """A run's folder. What other code or another test set gave stays as it is, and NAME-r2 follows it."""
    folder, revision = first, 1
    while (following := first.with_name(f"{first.name}-r{revision + 1}")).exists():
        folder, revision = following, revision + 1
    result = stored_json(folder / "result.json")
    if stored_json(folder / "code.json").get("code", code) != code or result.get("n_test", n_test) != n_test:
        note(f"note: the method, the network or the test set has changed since {folder}, so this is a new run")
        return following
    return following if rerun and result else folder


def resolve_for(flags: Flags, dataset: Dataset, find_backbone: FindBackbone) -> tuple[Options, list[str]]:
    """The options and the sources. It decodes no image."""
    method, device = find_method(flags["method"]), pick_device(flags.get("device", Options.device))
    target, sources = choose_domains(dataset, flags)
    subset = sources if len(sources) + (target != NO_TARGET) < len(dataset.domains) else []
    flags = {name: flags[name] for name in flags if name not in ("role", "choice")} | {
        "target": target,
        "sources": subset,
    }
    options = resolve(method, flags, dataset.benchmark, dataset.side_of(sources), find_backbone)
    flags = {name: value for name, value in flags.items() if name in ("method", *method.option_names())}
    if idle := without_effect(flags, options, dataset, sources, find_backbone(options.backbone)):
        for name, reason in idle.items():
            note(f"note: {flag(name)} has no effect, because {reason}")
        flags = {name: value for name, value in flags.items() if name not in idle}
        options = resolve(method, flags, dataset.benchmark, dataset.side_of(sources), find_backbone)
    if options.precision == "auto":
        options = replace(options, precision=fastest_precision(device, bool(find_backbone(options.backbone).load)))
    if options.precision == "int8" and not (options.frozen and has_int8(device)):
        raise UserError("--precision int8 is for a frozen backbone on an x86 CPU: add --frozen, or leave it out")
    return options, sources


def prepare_run(flags: Flags, dataset: Dataset, find_backbone: FindBackbone) -> Run:
    method, (options, sources) = find_method(flags["method"]), resolve_for(flags, dataset, find_backbone)
    role, choice = flags.get("role", ""), flags.get("choice", {})
    method.refuse(dataset, options, sources)
    task = load_task(dataset, options, sources)
    counts = np.bincount(np.concatenate([split.labels for split in task.sources.train]))
    counts_differ = bool(np.ptp(counts))
    options = replace(options, balance=options.balance and counts_differ)  # equal classes need none
    config = config_of(options, dataset.name)
    choosers = {name: config[name] for name in CHOOSE_THE_PRESET if name in config} | {"dataset": options.dataset}
    preset = resolve(method, choosers, dataset.benchmark, dataset.side_of(sources), find_backbone)
    usual = settings_of(replace(preset, balance=preset.balance and counts_differ))
    overrides = {name: config[name] for name, value in usual.items() if config[name] not in (value, None)}
    asked = choice.get("asked") or as_asked(flags, config)

    def folder_for(**changes: Any) -> Path:
        out = options.out / TRIALS if role == "trial" else options.out
        return out / folder_name(config | changes, task.data_hash, task.guards, choice.get("asked"))

    first = folder_for()
    if not (first.exists() or options.rerun or role == "trial" or "interpolation" in flags):
        # 0.2.1 resized bilinearly, had one name for a benchmark and a copy of it, and could call a frozen run "paper".
        then = {"interpolation": "bilinear", "dataset": dataset.name.removesuffix(OWN_COPY)}
        names = [folder_for(**then), *([folder_for(**then, recipe="paper")] if options.frozen else [])]
        for folder in (name for name in names if name.exists() and not (name / "code.json").exists()):
            if stored_json(folder / "result.json").get("n_test", len(task.test or ())) == len(task.test or ()):
                first, options = folder, replace(options, interpolation="bilinear")
                config, task = config_of(options, then["dataset"]), load_task(dataset, options, sources)
    code = digest(code_of(modules_of(method)))
    folder = latest_revision(first, code, len(task.test or ()), options.rerun)
    device = pick_device(options.device)
    return Run(options, config, overrides, asked, task, device, folder, code, role, choice)
