"""One run, from its settings to result.json. The trainers and sweep.py all end up in `run_job`."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

import models as models  # it registers the backbones
from datasets import open_dataset
from domaingen.classical import Classical, fit_classical
from domaingen.cli import parse_flags
from domaingen.data.domains import Dataset
from domaingen.data.tasks import Task, load_task
from domaingen.engine import Trainer, last_checkpoint
from domaingen.errors import already_noted, clear_errors, note
from domaingen.estimate import announce_time
from domaingen.evaluation import evaluate, save_sample
from domaingen.fast.gpu import fit_to_memory
from domaingen.features import FeatureCache
from domaingen.fingerprint import read_code_again
from domaingen.hardware import pick_device, tune
from domaingen.heads import warm_start_head
from domaingen.logs import Clock, event_writer, log_scalars
from domaingen.method import Method, find_method
from domaingen.networks.network import HALVES, Network, Problem
from domaingen.networks.saving import (
    Checkpoint,
    Weights,
    checkpoint_of,
    frozen_weights,
    read_file,
    write_checkpoint,
    write_shared_backbone,
)
from domaingen.options import LISTING, NO_TARGET, Flags, Options
from domaingen.presets import resolve
from domaingen.runs import Job, Run, find_run
from domaingen.selection import choose, needs_trials, refuse_before_trials
from domaingen.storage import exclusive
from domaingen.sweeps.local import Workers


def run_job(job: Job) -> Run:
    """Trains a run, resumes it, or finds it done."""
    # Settings and data
    dataset = dataset_of(job.flags)
    options = resolve(job.flags, dataset)
    task = load_task(dataset, options)
    run = find_run(job, dataset, options, task)
    options = run.options
    method_class = find_method(options.method)

    with exclusive(run.folder):
        if run.is_done():
            note(f"already done: {run.folder}")
            run.make_self_contained()
            return run
        run.begin()
        if issubclass(method_class, Classical):
            run.finish(fit_classical(run, method_class), timing={})
            return run
        assert issubclass(method_class, Method)

        # The method and its network
        encoder = encoder_for(run, method_class)
        device = pick_device(options.device)
        tune(device, options.precision in HALVES, options.deterministic)
        torch.manual_seed(options.seed)
        method = method_class(options, problem_of(task))
        network = method.network
        network.load_state_dict(encoder, strict=False)
        method.prepare(device)
        fit_to_memory(method, device)
        as_features = FeatureCache(network, options, dataset, device)
        as_input = as_features if options.frozen else lambda split: split
        checkpoint = last_checkpoint(run.folder)
        if not checkpoint:
            warm_start_head(method, task.sources, as_features, has_encoder=bool(encoder))

        # Training, which sees the sources alone
        sources = task.sources.map(as_input)
        trainer = Trainer(method, sources, run.folder, device, job.is_trial)
        if checkpoint:
            trainer.resume(checkpoint)
        clock = Clock(device)
        with event_writer(run.log_folder, run.config, trainer.progress.step) as writer:
            trainer.train(writer, clock)
            progress = trainer.progress
            del trainer  # frees the sources on the device
            method.optimizers.clear()

            # The test of the selected weights
            best_weights = read_file(run.folder / "best.pt")["weights"]
            network.load_state_dict(best_weights, strict=False)
            checkpoint = checkpoint_of(method, best_weights)
            scores = {"selected_step": progress.selected["step"], "val_acc": progress.selected.get("val_acc")}
            scores |= evaluate(run, network.for_inference(), as_input, device)
            clock.lap("test")
            if not job.is_trial:
                log_scalars(writer, {name: scores.get(name) for name in ("test_acc", "fresh_acc")}, progress.step)
                save_sample(run, network, as_input, device)
        scores |= method.measure(network, sources, device)

        if not job.is_trial:
            save_best(run, checkpoint, network)
        run.finish(scores, clock.timing())
    return run


def problem_of(task: Task) -> Problem:
    sources = task.sources
    input_shape = sources.train[0].pixels.shape[1:]
    return Problem(tuple(sources.classes), input_shape, tuple(map(len, sources.train)), task.viewer)


def save_best(run: Run, checkpoint: Checkpoint, network: Network) -> None:
    """best.pt gets its calibration. A frozen backbone joins it only now, so that it is written once."""
    assert network.summary
    checkpoint["summary"] = network.summary.as_stored()
    checkpoint["spec"]["temperature"] = network.spec.temperature
    if network.frozen and run.job.shares_backbone:
        checkpoint["backbone_file"] = write_shared_backbone(network, run.folder.parent)
    elif network.frozen:
        checkpoint["weights"] |= frozen_weights(network)
        del checkpoint["backbone_file"]
    write_checkpoint(run.folder / "best.pt", checkpoint)


def encoder_for(run: Run, method_class: type[Method]) -> Weights:
    """The weights that a method takes from the run of another, which is trained first if need be."""
    if not method_class.starts_from:
        return {}
    job = run.job
    shared = set(find_method(method_class.starts_from).option_names()) - {"rerun", "search", "trials"}
    flags = {name: value for name, value in job.flags.items() if name in shared}
    flags["method"] = method_class.starts_from
    if job.is_trial or job.choice.trials:  # its settings were chosen for another method, so it is no result of its own
        flags |= {"target": NO_TARGET, "sources": run.record["sources"]}
        earlier = run_job(Job(flags, is_trial=True))
    else:
        earlier = run_job(replace(job, given=flags))
    weights = read_file(earlier.folder / "best.pt")["weights"]
    return {name: value for name, value in weights.items() if not name.startswith("head.")}


def dataset_of(flags: Flags) -> Dataset:
    """The runs of one command list a dataset once. A rotated set draws its images by the seed."""
    listing = tuple((name, flags[name]) for name in ("dataset", "data_dir", *LISTING) if name in flags)
    dataset = listed(listing)
    seed = flags.get("seed", Options.seed)
    return listed((*listing, ("seed", seed))) if dataset.shared_images and seed != Options.seed else dataset


@lru_cache(4)
def listed(listing: tuple[tuple[str, Any], ...]) -> Dataset:
    return open_dataset(dict(listing))


def run_command(flags: Flags, parallel: bool = False) -> Run:
    """One command: any trials that --recipe auto or --search needs, and then the run."""
    listed.cache_clear()  # in a notebook, files and code may have changed since the last command
    already_noted.clear()
    read_code_again()
    dataset = dataset_of(flags)
    refuse_before_trials(flags, dataset)
    on_gpu = pick_device(flags.get("device", Options.device)).type == "cuda"
    if needs_trials(flags, dataset):
        announce_time([(flags, dataset)], on_gpu)
    with Workers(run_job, dataset_of, flags.get("jobs"), in_this_process=not parallel) as workers:
        choice = choose(flags, dataset, workers.run_many, on_gpu)
    return run_job(Job(flags, choice))


def run_trainer(script: str, description: str | None) -> None:
    with clear_errors():
        flags = parse_flags(script, description)
        run = run_command(flags, parallel=flags.get("jobs") != 1)
        print(run.summary())
        if run.job.choice.candidate and run.options.target == NO_TARGET:
            print(run.other_candidates(), end="")
        print(run.folder)
