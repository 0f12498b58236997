"""A neural method's run, from its first weights to the test of best.pt."""

from collections.abc import Callable

import numpy as np
import torch

from domaingen.data.batches import Pool, Sampler
from domaingen.data.splits import Split
from domaingen.hardware import tune
from domaingen.networks.network import Network
from domaingen.networks.saving import read_checkpoint
from domaingen.storage import atomic_write, write_json
from domaingen.training.frozen import BackboneCache
from domaingen.training.graphs import fastest_update
from domaingen.training.logs import event_writer, log_scalars
from domaingen.training.loop import Trainer, infer, require_finite
from domaingen.training.method import Method, Problem
from domaingen.training.pacing import Clock
from domaingen.training.runs import Run, Scores
from domaingen.training.scores import final_scores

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


def start(
    run: Run, method: Method, initialize: Callable[[Network], None] | None
) -> tuple[Trainer, Callable[[Split], Split]]:
    """A trainer at its first or its last saved step, and what turns a split into the network's input."""
    options, data, network = run.options, run.task.sources, method.network
    checkpoint = read_checkpoint(run.folder / "last.pt") if (run.folder / "last.pt").exists() else None
    if checkpoint:
        network.load_state_dict(checkpoint["weights"])
    elif initialize:
        initialize(network)
    elif network.kind.load and options.weights != "none":
        network.kind.load(network, options.weights)
    method.prepare(run.device)
    as_features = BackboneCache(network, run.device, options.cache_dir)
    if options.head_steps and not (checkpoint or initialize):
        train_heads(method, Sampler(list(map(as_features, data.train)), options, run.device))
    as_input: Callable[[Split], Split] = as_features if options.frozen else lambda split: split
    trainer = Trainer(run, data.map(as_input), method)
    if checkpoint:
        trainer.restore(checkpoint)
    return trainer, as_input


def fit(
    run: Run,
    build: type[Method],
    initialize: Callable[[Network], None] | None = None,
) -> Scores:
    """Trains or resumes, then tests best.pt. `initialize` replaces --weights."""
    options, data, device = run.options, run.task.sources, run.device
    tune(device, options.precision == "bf16", options.deterministic)
    torch.manual_seed(options.seed)
    problem = Problem(tuple(data.classes), data.train[0].pixels.shape[1:], tuple(map(len, data.train)))
    trainer, as_input = start(run, build(options, problem), initialize)
    first_step, last_step, clock = trainer.progress.step, trainer.total_steps, Clock(device)
    with event_writer(run.folder, run.config, first_step) as writer:
        trainer.run(writer, clock)
        selected, network = trainer.progress.selected, trainer.network
        del trainer  # frees the optimizers and the sources on the device
        network.load_state_dict(read_checkpoint(run.folder / "best.pt")["weights"])
        network.eval().fold_batch_norms()

        def predict(*splits: Split) -> np.ndarray:
            logits = infer(network, Pool(list(map(as_input, splits)), device))
            require_finite(logits, last_step)
            return logits.argmax(1).numpy()

        scores = {"selected_step": selected["step"], "val_acc": selected.get("val_acc")}
        scores |= final_scores(run, predict)
        log_scalars(writer, {name: scores.get(name) for name in ("test_acc", "fresh_acc")}, last_step)
        clock.lap("test")
    save_sample(run, network, as_input)
    scores |= build.measure(network, data.map(as_input), device)
    timing = {
        "started_at": clock.started_at,
        "steps": last_step - first_step,
        "saves": clock.saves,
        "seconds": clock.seconds,
    }
    write_json(run.folder / "timing.json", timing)
    return scores
