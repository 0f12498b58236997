"""A run's folder: its name, whether it is done, and result.json."""

import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from domaingen.data.domains import Dataset
from domaingen.data.splits import count
from domaingen.data.tasks import Task
from domaingen.errors import UserError, note
from domaingen.fast.int8 import has_int8
from domaingen.fingerprint import code_of, modules_of
from domaingen.hardware import fastest_precision, pick_device
from domaingen.logs import log_hyperparameters
from domaingen.method import Method, find_method, settings_of
from domaingen.metrics import Scores, in_words
from domaingen.networks.backbones import find_backbone
from domaingen.networks.saving import is_sound, read_checkpoint, read_if_sound, write_checkpoint
from domaingen.options import NAMED_WEIGHTS, Flags, Options
from domaingen.presets import effective_flags, on_preset, side_of_sources
from domaingen.storage import FORMAT_VERSION, digest, file_digest, slug, stamp, write_csv, write_json

TRIALS = "trials"  # the folder under --out for the runs of searches
# These flags pick a preset, and so do not override one.
PRESET_FLAGS = ("method", "target", "seed", "recipe", "backbone", "frozen", "anchored", "fit_head", "precision")
SCORES = ("val_acc", "val_balanced_acc", "test_acc", "test_balanced_acc", "test_recall", "test_ece")
GUESSING = "validation is no better than guessing: check the labels, or train longer"
CHOSEN = "(chosen)"  # in a table's row, for a setting that the sources chose
BY_TARGET = "by target"  # and for a default that follows the sources' image size


@dataclass(frozen=True)
class Choice:
    """What --recipe auto and --search have found."""

    flags: Flags = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)  # the rows of search.csv
    search_size: int = 0
    candidate: str = ""  # the name of auto's
    held_out_acc: float | None = None  # the winner's score on held-out sources


@dataclass(frozen=True)
class Job:
    """A run that is asked for."""

    given: Flags
    choice: Choice = field(default_factory=Choice)
    is_trial: bool = False  # it lies under trials/, and is in no table
    keeps_checkpoint: bool = True
    shares_backbone: bool = False  # a sweep stores a frozen backbone once for all its runs

    @property
    def flags(self) -> Flags:
        return self.given | self.choice.flags


class Outcome(NamedTuple):
    """What becomes of a job, in a form that passes between processes."""

    folder: str = ""
    error: str = ""
    summary: str = ""
    result: Scores = {}  # noqa: RUF012


@dataclass(frozen=True)
class Run:
    folder: Path
    job: Job
    options: Options
    task: Task
    record: dict[str, Any]  # all of result.json that is known before training

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def result(self) -> dict[str, Any]:
        """Empty until the run is done."""
        return stored_json(self.folder / "result.json")

    @property
    def log_folder(self) -> Path:
        """TensorBoard names a run by its path, so the last part of that says what the hash does not."""
        words = [self.config[name] for name in ("backbone", "recipe") if name in self.config]
        words += [name for name in ("frozen", "anchored") if self.config.get(name)]
        words += [f"{name}={value}" for name, value in self.record["overrides"].items()]
        return self.folder / re.sub(r"[^\w.,=-]+", "_", ",".join(words), flags=re.ASCII)[:200]

    def is_done(self) -> bool:
        """A run that should have a checkpoint is done only while that is sound."""
        if not self.result:
            return False
        if not (self.job.keeps_checkpoint and issubclass(find_method(self.options.method), Method)):
            return True
        best = read_if_sound(self.folder / "best.pt")
        return best is not None and is_sound(self.folder / best.get("backbone_file", "best.pt"))

    def make_self_contained(self) -> None:
        """For a single command that finds the run of a sweep."""
        path = self.folder / "best.pt"
        if self.options.frozen and not (self.job.shares_backbone or self.job.is_trial):
            best = read_if_sound(path)
            if best and "backbone_file" in best:
                write_checkpoint(path, read_checkpoint(path))

    def begin(self) -> None:
        code = code_of_method(self.options.method)
        if has_begun(self.folder):
            # Under --reuse, a file that has changed meanwhile counts as neither of its versions.
            earlier = stored_json(self.folder / "code.json").get("files", {})
            code = {name: value if earlier.get(name) == value else "mixed" for name, value in code.items()}
        write_json(self.folder / "code.json", {"code": digest(code), "files": code})
        left_out = self.task.seen + self.task.unreadable
        if left_out:
            write_csv(self.folder / "left_out.csv", (image._asdict() for image in left_out))

    def finish(self, scores: Scores, timing: dict[str, Any]) -> None:
        """result.json is written last, so a run that has it is whole."""
        identity = {name: self.config[name] for name in ("dataset", "method", "target", "seed")}
        result: Scores = {"format_version": FORMAT_VERSION, **identity}
        result |= dict.fromkeys((*SCORES, "selected_step", "temperature")) | scores | self.record
        result["code"] = stored_json(self.folder / "code.json")["code"]
        if self.job.choice.trials:
            write_csv(self.folder / "search.csv", self.job.choice.trials)
        log_hyperparameters(self.log_folder, self.config, result)
        write_json(self.folder / "timing.json", timing | {"finished_at": time.time()})
        write_json(self.folder / "result.json", result)
        if not self.job.keeps_checkpoint:
            for path in self.folder.glob("*.pt"):
                path.unlink()

    def summary(self) -> str:
        result = self.result
        phrases = []
        if result.get("held_out_acc") is not None:
            phrases.append(f"held-out sources {result['held_out_acc']:.1f}%, which is what to expect of a new domain")
        elif result.get("why") and len(result["sources"]) == 1:
            phrases.append("one source gives no estimate for a new domain, where accuracy may be far lower")
        phrases.append(in_words(result, train="sources", val="validation", test="target", fresh="fresh images"))
        if result.get("guessing"):
            phrases.append(GUESSING)
        elif result.get("test_guessing"):
            phrases.append("the target is no better than guessing")
        left_out = len(self.task.seen + self.task.unreadable)
        if left_out:
            phrases.append(f"{left_out} image(s) left out, listed in left_out.csv")
        return f"{result['method']} on {result['dataset']}, target {result['target']}: {'; '.join(phrases)}"

    def other_candidates(self) -> str:
        """For a model on all domains: a line for the runs beside it whose target accuracy is another candidate's."""
        ours = self.result
        others = {}
        for path in self.folder.parent.glob(f"{slug(ours['dataset'])}-{slug(ours['method'])}-*/result.json"):
            theirs = stored_json(path)
            is_a_fold = theirs.get("test_acc") is not None and theirs.get("domain_hashes") == ours["domain_hashes"]
            if is_a_fold and theirs.get("candidate") not in (None, "", ours["candidate"]):
                others[theirs["target"]] = theirs["candidate"]
        if not others:
            return ""
        listed = "; ".join(f"{target}: {candidate}" for target, candidate in sorted(others.items()))
        return f"This model is {ours['candidate']}. These targets' accuracies are of other candidates: {listed}.\n"


def find_run(job: Job, dataset: Dataset, options: Options, task: Task) -> Run:
    """The run of this job, whether it is new, half-finished or done. Nothing is written yet."""
    flags = effective_flags(job.flags, dataset)
    options = settled(options, task)
    config = config_of(options, dataset.name)
    asked_names = (job.given.keys() & flags.keys()) - {"target", "seed"} | {"recipe", "sources"}
    asked = {name: value for name, value in config.items() if name in asked_names}
    if job.choice.search_size:
        asked["search"] = job.choice.search_size

    preset_flags = {name: config[name] for name in PRESET_FLAGS if name in config}
    preset = on_preset(preset_flags, dataset.benchmark, side_of_sources(flags, dataset))
    usual = settings_of(settled(preset, task))
    sources = task.sources
    record: dict[str, Any] = {
        "n_train": count(sources.train),
        "n_val": count(sources.val),
        "n_test": len(task.test or ()),
        "n_left_out": {"val": 0, "test": 0} | Counter(image.part for image in task.seen),
        "left_out_hash": task.left_out_hash,
        "grouped_by": task.grouped_by,
        "sources": [split.domain for split in sources.train],
        "classes": sources.classes,
        "data_hash": task.data_hash,
        "domain_hashes": task.domain_hashes,
        "config": config,
        "overrides": {name: config[name] for name, value in usual.items() if config[name] not in (value, None)},
        "asked": asked,
    }
    if job.choice.trials:
        record |= {"chosen": job.choice.flags, "why": job.choice.reasons}
        record |= {"candidate": job.choice.candidate, "held_out_acc": job.choice.held_out_acc}
    if job.is_trial:
        record["trial"] = True
    else:
        record["row"] = table_row(job, flags, dataset, config, asked)

    out = options.out / TRIALS if job.is_trial else options.out
    name = folder_name(config, task.data_hash, task.guards, job.choice.trials and asked)
    return Run(revision_to_use(out / name, options, record["n_test"]), job, options, task, record)


def settled(options: Options, task: Task) -> Options:
    """Settles the two options that depend on the device and on the splits."""
    device = pick_device(options.device)
    precision = options.precision
    if precision == "auto":
        precision = fastest_precision(device, find_backbone(options.backbone).is_pretrained)
    if precision == "int8" and not has_int8(device):
        raise UserError("--precision int8 needs an x86 CPU: add --device cpu, or leave it out")
    counts = np.bincount(np.concatenate([split.labels for split in task.sources.train]))
    return replace(options, precision=precision, balance=options.balance and bool(np.ptp(counts)))


def config_of(options: Options, dataset: str) -> dict[str, Any]:
    """All that bears on the result, with no paths."""
    config = {"dataset": dataset, "method": options.method, **settings_of(options)}
    if options.weights not in NAMED_WEIGHTS:
        if not Path(options.weights).is_file():
            raise UserError(f"--weights: there is no file {options.weights}. Give a file, pretrained or none.")
        config["weights"] = f"sha256:{weights_digest(options.weights, *stamp(options.weights))}"
    return config


@cache
def weights_digest(path: str, *file_version: object) -> str:
    return file_digest(Path(path))


def table_row(job: Job, flags: Flags, dataset: Dataset, config: Flags, asked: Flags) -> Flags:
    """The key of the run's row in a table. It is the same for every target and seed of one command."""
    if config.get("recipe") == "auto":
        # What became of a flag may depend on the candidate and on the splits, so these count as they were given.
        as_given = [name for name in job.given if name in config and (name not in flags or name == "balance")]
        return asked | {name: job.given[name] for name in as_given}
    # Defaults follow the sources' image size, and so they may differ between the targets.
    others = ([name for name in dataset.domains if name != target] for target in dataset.domains)
    possible_sources = [flags["sources"]] if flags["sources"] else [*others, list(dataset.domains)]
    sides = {dataset.side_of(sources) for sources in possible_sources if sources}
    variants = [config_of(on_preset(flags, dataset.benchmark, side), dataset.name) for side in sides]
    row = {}
    for name, value in variants[0].items():
        is_the_same = all(variant[name] == value for variant in variants)
        row[name] = value if is_the_same else BY_TARGET
    del row["target"], row["seed"]
    if "precision" in row:
        row["precision"] = config["precision"]
    return row | dict.fromkeys(job.choice.flags, CHOSEN) | {"search": job.choice.search_size}


def folder_name(config: dict[str, Any], data_hash: str, *extras: object) -> str:
    defaults = settings_of(Options(config["method"]))
    changed = {name: value for name, value in config.items() if name not in defaults or value != defaults[name]}
    words = [slug(config[key]) for key in ("dataset", "method", "target")]
    return "-".join([*words, f"seed{config['seed']}", digest([changed, data_hash, *filter(None, extras)])[:10]])


def revision_to_use(first: Path, options: Options, n_test: int) -> Path:
    """What other code or another test set gave stays as it is, and NAME-r2 follows it."""
    latest = first
    following = first.with_name(f"{first.name}-r2")
    revision = 2
    while following.exists():
        revision += 1
        latest = following
        following = first.with_name(f"{first.name}-r{revision}")
    if not has_begun(latest):
        return latest

    result = stored_json(latest / "result.json")
    if result.get("n_test", n_test) != n_test:
        note(f"note: the test set has changed since {latest}, so this is a new run")
        return following
    changed = changed_files(latest, options.method)
    if changed and not options.reuse:
        note(f"note: {changed} changed since {latest}, so this is a new run. To accept that one, give --reuse.")
        return following
    return following if options.rerun and result else latest


def changed_files(folder: Path, method: str) -> str:
    then = stored_json(folder / "code.json").get("files")
    if not then:
        return "the release has"
    now = code_of_method(method)
    changed = [name for name in sorted(then | now) if then.get(name) != now.get(name)]
    return f"{', '.join(changed)} {'has' if len(changed) == 1 else 'have'}" if changed else ""


def code_of_method(name: str) -> dict[str, str]:
    """A method's script imports experiment.py, and so all else that a run executes."""
    return code_of(modules_of(find_method(name)))


def has_begun(folder: Path) -> bool:
    return any(folder.glob("[!.]*"))


def stored_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}
