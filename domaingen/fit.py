"""A neural method's run, from its first weights to the test of best.pt."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domaingen.anchors import anchor_head
from domaingen.data.batches import Pool, Sampler
from domaingen.data.splits import Split, count
from domaingen.engine import Trainer, infer, require_finite
from domaingen.errors import note
from domaingen.fast.graphs import fastest_update
from domaingen.features import BackboneCache
from domaingen.hardware import tune
from domaingen.logs import event_writer, log_scalars
from domaingen.method import Method, Problem
from domaingen.metrics import Scores, best_temperature
from domaingen.networks.network import HALVES, Network
from domaingen.networks.saving import Weights, read_checkpoint, read_if_sound
from domaingen.pacing import Clock
from domaingen.results import final_scores
from domaingen.runs import Run
from domaingen.storage import atomic_write

SAMPLE_FEATURES, SAMPLE_IMAGES = 600, 8  # in all; per domain


def save_sample(run: Run, network: Network, as_input: Callable[[Split], Split]) -> None:
    """Features and a few images of each domain, so that figures need only the run's folder."""
    sources, test = run.task.sources, run.task.test
    splits = [val or train for train, val in zip(sources.train, sources.val, strict=True)] + ([test] if test else [])
    pool = Pool([as_input(split).sample(SAMPLE_FEATURES // len(splits) + 1) for split in splits], run.device)
    shown = Pool([split.sample(SAMPLE_IMAGES) for split in splits], run.device)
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


def train_heads(method: Method, sampler: Sampler) -> None:
    """An untrained head would send the backbone large, random gradients (Kumar et al., 2022)."""
    update = fastest_update(method.train(), sampler)
    for _ in range(method.options.head_steps):
        update()


def last_checkpoint(run: Run) -> dict[str, Any] | None:
    """None if training must start again. Once it has ended, only best.pt has the selected weights."""
    checkpoint = read_if_sound(run.folder / "last.pt", whole=False)
    if checkpoint and ("training" in checkpoint or read_if_sound(run.folder / "best.pt", whole=False)):
        return checkpoint
    if (run.folder / "last.pt").exists():
        note(f"note: a checkpoint in {run.folder} is missing or damaged, so training starts again")
    return None


def set_up(run: Run, build: type[Method]) -> tuple[Method, BackboneCache]:
    options, data = run.options, run.task.sources
    tune(run.device, options.precision in HALVES, options.deterministic)
    torch.manual_seed(options.seed)
    sizes = tuple(map(len, data.train))
    method = build(options, Problem(tuple(data.classes), data.train[0].pixels.shape[1:], sizes, run.task.viewer))
    return method, BackboneCache(method.network, run.config["dataset"], run.device, options.cache_dir)


def cache_features(run: Run, build: type[Method]) -> None:
    """All that a frozen run will ask for."""
    method, as_features = set_up(run, build)
    method.network.place(run.device)
    for split in filter(None, (*run.task.sources.train, *run.task.sources.val, run.task.test, run.task.fresh)):
        as_features(split)


def start(run: Run, build: type[Method], encoder: Weights) -> tuple[Trainer, Callable[[Split], Split]]:
    """A trainer at its first or its last saved step, and what turns a split into the network's input."""
    (method, as_features), checkpoint = set_up(run, build), last_checkpoint(run)
    options, data, network = run.options, run.task.sources, method.network
    if weights := checkpoint["weights"] if checkpoint else encoder:
        network.load_state_dict(weights, strict=False)
    elif not options.frozen:
        network.load_pretrained(options.weights)
    method.prepare(run.device)
    if not weights and (options.anchored or options.head_steps):
        features = Sampler(list(map(as_features, data.train)), options, run.device)
        anchor_head(network, features.pool, options)
        train_heads(method, features)
    as_input: Callable[[Split], Split] = as_features if options.frozen else lambda split: split
    trainer = Trainer(run, data.map(as_input), method)
    if checkpoint:
        trainer.restore(checkpoint)
    return trainer, as_input


def fit(run: Run, build: type[Method], encoder: Weights) -> Scores:
    """Trains or resumes, calibrates best.pt, and tests it. An `encoder` replaces --weights."""
    data, device, test = run.task.sources, run.device, run.task.test
    trainer, as_input = start(run, build, encoder)
    first_step, last_step, clock = trainer.progress.step, trainer.total_steps, Clock(device)
    with event_writer(run.log_folder, run.config, first_step) as writer:
        trainer.run(writer, clock)
        selected, network, store = trainer.progress.selected, trainer.network, trainer.store
        del trainer  # frees the optimizers and the sources on the device
        weights = read_checkpoint(run.folder / "best.pt", whole=False)["weights"]
        network.load_state_dict(weights, strict=False)
        if not run.options.frozen:
            network.for_inference()

        def logits_of(*splits: Split) -> Tensor:
            logits = infer(network, Pool(list(map(as_input, splits)), device))
            require_finite(logits, last_step)
            return logits

        def predict(*splits: Split) -> tuple[np.ndarray, np.ndarray]:
            logits = logits_of(*splits)
            if run.role == "trial" and splits[0] is test:  # how much less sure to be on an unseen domain
                scores["caution"] = best_temperature(logits.numpy(), splits[0].labels) / network.spec.temperature
            return logits.argmax(1).numpy(), (logits / network.spec.temperature).softmax(1).amax(1).numpy()

        scores, on_val = {"selected_step": selected["step"], "val_acc": selected.get("val_acc")}, np.empty((0, 1))
        if count(data.val):
            on_val = logits_of(*data.val).numpy()
            temperature = best_temperature(on_val, np.concatenate([split.labels for split in data.val]))
            network.spec = replace(network.spec, temperature=temperature * run.choice.get("caution", 1.0))
        store.save("best.pt", weights)
        scores |= {"temperature": network.spec.temperature} | final_scores(run, predict, on_val.argmax(1))
        if run.role != "trial":
            log_scalars(writer, {name: scores.get(name) for name in ("test_acc", "fresh_acc")}, last_step)
        clock.lap("test")
    if run.role != "trial":
        save_sample(run, network, as_input)
    scores |= build.measure(network, data.map(as_input), device)
    timing = {"started_at": clock.started_at, "steps": last_step - first_step, "saves": clock.saves}
    return scores | {"timing": timing | {"seconds": clock.seconds}}
