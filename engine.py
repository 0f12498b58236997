"""The one training loop: validation, selection, checkpoints, logs, and the final test."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from averaging import WeightAverage
from batches import Pool, Sources
from checkpoints import load_network, read, save
from config import Options
from frozen import BackboneCache
from graphs import fastest_update
from hardware import inference_batch_size, random_state, restore_random_state, synchronize, tune
from logs import Stopwatch, event_writer, log_scalars
from messages import UserError, note
from method import Method, Metrics, Problem
from models import Classifier
from pretrained import load_pretrained
from runs import Run, Scores, final_scores, validation_scores
from splits import SourceData, Split
from storage import atomic_write, write_csv, write_json

LOG_EVERY = 100  # steps, within an epoch that is longer
SAMPLE_FEATURES, SAMPLE_IMAGES = 600, 8  # in all; per domain
FIRST_SAVE_SECONDS, LONGEST_SAVE_SECONDS = 1.0, 60.0


@dataclass
class Progress:
    step: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # metrics.csv
    selected: dict[str, Any] = field(default_factory=dict)  # the row whose weights are in best.pt
    names: list[str] = field(default_factory=list)  # of the metrics in `sums`
    sums: Tensor = field(default_factory=lambda: torch.zeros(()))  # since the last row

    def add(self, metrics: Metrics) -> None:
        self.step, self.names = self.step + 1, list(metrics)
        self.sums = self.sums + torch.stack(list(metrics.values()))

    def take_means(self) -> dict[str, float]:
        means = self.sums / (self.step - (self.rows[-1]["step"] if self.rows else 0))
        self.sums = torch.zeros(())
        return {name: float(f"{mean:.6g}") for name, mean in zip(self.names, means.tolist(), strict=True)}


def is_better(row: dict[str, Any], selected: dict[str, Any]) -> bool:
    """Pooled source validation accuracy decides; a small set often ties, and then its loss does."""
    return not selected or (row["val_acc"], -row["val_loss"]) > (selected["val_acc"], -selected["val_loss"])


def require_finite(values: Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise UserError(f"the loss became NaN or infinite by step {step}. Lower --lr, or the weights of the losses.")


@torch.no_grad()
def infer(network: Classifier, pool: Pool, features: bool = False) -> Tensor:
    """Logits, or features, for a whole pool."""
    network.eval()
    batches = pool.in_order(inference_batch_size(pool.device, network.spec.image_size))
    return torch.cat([network.features(batch.x) if features else network(batch.x) for batch in batches]).cpu()


class Trainer:
    """Trains on the sources and leaves best.pt. It is never given the target."""

    def __init__(self, run: Run, data: SourceData, method: Method) -> None:
        self.options, self.config, self.folder, self.device = run.options, run.config, run.folder, run.device
        self.method, self.network = method, method.network
        self.sources, self.val = Sources(data.train, self.options, self.device), Pool(data.val, self.device)
        self.epoch_steps = self.sources.steps_per_epoch(method.pooled)
        self.total_steps = self.options.steps or (self.options.epochs or 1) * self.epoch_steps
        self.progress, self.best_weights, self.best_is_saved = Progress(), dict[str, Tensor](), False
        self.average = WeightAverage(method, self.total_steps)
        self.watch, self.save_at, self.saves = Stopwatch(), 0.0, 0

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["progress"])
        self.progress.sums = self.progress.sums.to(self.device)
        if state := checkpoint.get("training"):
            self.method.load_state_dict(state["other_heads"], strict=False)
            for name, optimizer in self.method.optimizers.items():
                optimizer.load_state_dict(state["optimizers"][name])
            self.sources.positions, self.best_weights = state["positions"], state["best_weights"]
            self.average.means = [mean.to(self.device) for mean in state.get("averages", ())]
            restore_random_state(state["random"], self.device)
        note(f"resuming from step {self.progress.step} of {self.total_steps}")

    def save(self, writer: SummaryWriter) -> None:
        """last.pt goes last and holds the best weights too, so a kill between the files loses nothing."""
        progress, extra = self.progress, {}
        require_finite(progress.sums, progress.step)
        writer.flush()
        if self.best_weights and not self.best_is_saved:
            save(self.folder / "best.pt", self.network, self.best_weights)
            self.best_is_saved = True
        if progress.rows:
            write_csv(self.folder / "metrics.csv", progress.rows)
        if progress.step < self.total_steps:
            extra["training"] = {
                "other_heads": {k: v for k, v in self.method.state_dict().items() if not k.startswith("network.")},
                "optimizers": {name: optimizer.state_dict() for name, optimizer in self.method.optimizers.items()},
                "positions": self.sources.positions,
                "random": random_state(self.device),
                "best_weights": self.best_weights,
                "averages": self.average.means,
            }
        save(self.folder / "last.pt", self.network, self.network.state_dict(), progress=vars(progress), **extra)

    def save_is_due(self) -> bool:
        return time.perf_counter() >= self.save_at

    def plan_next_save(self, cost: float) -> None:
        """Often at first, for the sake of short runs, and then at a cost of a few percent at most."""
        now = time.perf_counter()
        wait = max(FIRST_SAVE_SECONDS, (now - self.watch.started) / 3, 15 * cost)
        self.save_at, self.saves = now + min(wait, LONGEST_SAVE_SECONDS), self.saves + 1

    def select(self, row: dict[str, Any]) -> None:
        """Nothing changes a frozen backbone, so it needs no copy."""
        constant = "backbone." if self.options.frozen else ()
        weights = self.network.state_dict().items()
        self.best_weights = {name: value if name.startswith(constant) else value.clone() for name, value in weights}
        self.progress.selected, self.best_is_saved = row, False

    def validate(self) -> Scores:
        logits = infer(self.network, self.val)
        self.method.train()
        require_finite(logits, self.progress.step)
        labels = torch.from_numpy(self.val.labels)
        loss = cross_entropy(logits, labels, ignore_index=-1).nan_to_num().item()
        return {"val_loss": float(f"{loss:.6g}"), **validation_scores(logits.argmax(1).numpy(), list(self.val.splits))}

    def record(self, lr: float, epoch_ends: bool) -> dict[str, Any]:
        progress = self.progress
        require_finite(progress.sums, progress.step)
        row = {
            "step": progress.step,
            "epoch": round(progress.step / self.epoch_steps, 3),
            "lr": lr,
            **progress.take_means(),
        }
        finished = progress.step == self.total_steps
        if averaged := finished and self.average.steps:
            self.average.apply(self.sources)
        if epoch_ends and len(self.val):
            row |= self.validate()
        if averaged or (is_better(row, progress.selected) if "val_acc" in row else finished):
            self.select(row)
        progress.rows.append(row)
        return row

    def run(self, writer: SummaryWriter) -> None:
        progress, watch, first_step = self.progress, self.watch, self.progress.step + 1
        if not progress.step and self.sources.are_images:
            writer.add_images("training_batch", self.method.restyled(self.sources.preview(8)).x.clamp(0, 255).byte(), 0)
        update = fastest_update(self.method.train(), self.sources)
        watch.lap("set_up")
        self.save_at = time.perf_counter() + FIRST_SAVE_SECONDS
        with tqdm(total=self.total_steps, initial=progress.step, unit="step", mininterval=0.5) as bar:
            while progress.step < self.total_steps:
                lr = self.method.anneal(progress.step / self.total_steps)
                progress.add(update(self.sources))
                self.average.add(progress.step)
                bar.update()
                finished = progress.step == self.total_steps
                epoch_ends = finished or progress.step % self.epoch_steps == 0
                row_due = epoch_ends or progress.step % self.epoch_steps % LOG_EVERY == 0
                save_due = finished or self.save_is_due()
                if row_due or save_due or progress.step == first_step:
                    synchronize(self.device)
                    watch.lap("first_step" if progress.step == first_step else "other_steps")
                if row_due:
                    row = self.record(lr, epoch_ends)
                    log_scalars(writer, row, progress.step)
                    bar.set_postfix({name: row[name] for name in ("loss_cls", "val_acc") if name in row}, refresh=False)
                    watch.lap("validation")
                if save_due:
                    self.save(writer)
                    self.plan_next_save(watch.lap("checkpoints"))


def save_sample(run: Run, network: Classifier, as_input: Callable[[Split], Split]) -> None:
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


def train_heads(method: Method, sources: Sources) -> None:
    """An untrained head would send the backbone large, random gradients (Kumar et al., 2022)."""
    update = fastest_update(method.train(), sources)
    for _ in range(method.options.head_steps):
        update(sources)


def start(
    run: Run, method: Method, initialize: Callable[[Classifier], None] | None
) -> tuple[Trainer, Callable[[Split], Split]]:
    """A trainer at its first or its last saved step, and what turns a split into the network's input."""
    options, data, network = run.options, run.task.sources, method.network
    checkpoint = read(run.folder / "last.pt") if (run.folder / "last.pt").exists() else None
    if checkpoint:
        network.load_state_dict(checkpoint["weights"])
    elif initialize:
        initialize(network)
    else:
        load_pretrained(network, options.weights)
    method.prepare(run.device)
    as_features = BackboneCache(network, run.device, options.cache_dir)
    if options.head_steps and not (checkpoint or initialize):
        train_heads(method, Sources(list(map(as_features, data.train)), options, run.device))
    as_input: Callable[[Split], Split] = as_features if options.frozen else lambda split: split
    trainer = Trainer(run, data.map(as_input), method)
    if checkpoint:
        trainer.restore(checkpoint)
    return trainer, as_input


def fit(
    run: Run,
    build: Callable[[Options, Problem], Method],
    initialize: Callable[[Classifier], None] | None = None,
    measure: Callable[[Classifier, SourceData, torch.device], Scores] | None = None,
) -> Scores:
    """Trains or resumes, then tests best.pt. `initialize` replaces --weights; `measure` adds to result.json."""
    options, data, device = run.options, run.task.sources, run.device
    tune(device, options.precision == "bf16", options.deterministic)
    torch.manual_seed(options.seed)
    problem = Problem(tuple(data.classes), data.train[0].pixels.shape[1:], tuple(map(len, data.train)))
    trainer, as_input = start(run, build(options, problem), initialize)
    first_step, last_step, watch = trainer.progress.step, trainer.total_steps, trainer.watch
    with event_writer(run.folder, run.config, first_step) as writer:
        trainer.run(writer)
        selected, saves = trainer.progress.selected, trainer.saves
        del trainer  # frees the optimizers and the sources on the device
        network = load_network(run.folder / "best.pt").fold_batch_norms().to(device)

        def predict(*splits: Split) -> np.ndarray:
            logits = infer(network, Pool(list(map(as_input, splits)), device))
            require_finite(logits, last_step)
            return logits.argmax(1).numpy()

        scores = {"selected_step": selected["step"], "val_acc": selected.get("val_acc")}
        scores |= final_scores(run, predict)
        log_scalars(writer, {name: scores.get(name) for name in ("test_acc", "fresh_acc")}, last_step)
        watch.lap("test")
    save_sample(run, network, as_input)
    scores |= measure(network, data.map(as_input), device) if measure else {}
    timing = {"started_at": watch.started_at, "steps": last_step - first_step, "saves": saves, "seconds": watch.seconds}
    write_json(run.folder / "timing.json", timing)
    return scores
