"""The one training loop: steps, validation, the choice of the best weights, checkpoints and logs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import update_bn
from torch.utils.tensorboard import SummaryWriter

from domaingen.data.batches import Pool, Restyled, Sampler, Sources
from domaingen.data.splits import SourceData, equal_class_weights
from domaingen.errors import UserError, note, progress_bar
from domaingen.fast.gpu import fastest_update
from domaingen.hardware import inference_batch_size, random_state, restore_random_state
from domaingen.logs import Clock, log_scalars
from domaingen.method import Method, Metrics
from domaingen.metrics import Scores, deciding_score, validation_scores
from domaingen.networks.network import Network
from domaingen.networks.saving import Checkpoint, Weights, checkpoint_of, is_sound, read_if_sound, write_checkpoint
from domaingen.storage import write_csv

LOG_EVERY = 100  # steps, between validations that are further apart
MAX_BATCH_NORM_BATCHES = 50


class Trainer:
    """Trains a method on the sources, and leaves the selected weights in best.pt. It is never given the target."""

    def __init__(self, method: Method, data: SourceData, folder: Path, device: torch.device, is_trial: bool) -> None:
        self.method = method
        self.network = method.network
        self.options = method.options
        self.folder = folder
        self.device = device
        self.sampler = Sampler(data.train, self.options, device)
        self.sources = Restyled(self.sampler, self.options)
        self.val = Pool(data.val, device)
        self.epoch_steps = self.sampler.steps_per_epoch(method.pooled)
        self.total_steps = self.options.steps or (self.options.epochs or 1) * self.epoch_steps
        self.average = WeightAverage(method, self.total_steps)
        self.is_trial = is_trial
        self.progress = Progress()
        self.best_weights: Weights = {}
        self.best_is_saved = False

    def train(self, writer: SummaryWriter, clock: Clock) -> None:
        progress = self.progress
        update = fastest_update(self.method.train(), self.sampler)
        if progress.step == 0 and self.sampler.are_images:
            preview = self.sources.apply(self.sampler.preview(8))
            writer.add_images("training_batch", preview.x.clamp(0, 255).byte(), 0)
        clock.start_steps()
        steps = range(progress.step, self.total_steps)
        bar = progress_bar(steps, total=self.total_steps, initial=progress.step, unit="step", leave=not self.is_trial)
        for step in bar:
            self.method.steps_done = step
            lr = self.method.anneal(step / self.total_steps)
            progress.add(update())
            self.average.add(progress.step)
            clock.after_step()

            is_last = progress.step == self.total_steps
            since_validation = progress.step % (self.options.val_every or self.epoch_steps)
            if is_last or since_validation % LOG_EVERY == 0:
                with clock.pause("validation"):
                    row = self.record(lr, validates=is_last or since_validation == 0)
                    log_scalars(writer, row, progress.step)
                    bar.set_postfix({name: row[name] for name in ("loss_cls", "val_acc") if name in row}, refresh=False)
            if is_last or clock.save_is_due():
                with clock.saving():
                    self.save(writer)

    def record(self, lr: float, validates: bool) -> dict[str, Any]:
        """Adds a row to metrics.csv, and keeps the weights if they are the best so far."""
        progress = self.progress
        row = {"step": progress.step, "epoch": round(progress.step / self.epoch_steps, 3), "lr": lr}
        row |= progress.take_means()
        is_last = progress.step == self.total_steps
        is_averaged = is_last and self.average.steps > 0
        if is_averaged:
            self.average.apply(self.sources)

        # Averaged weights are not selected on validation, and nobody reads a trial's curves.
        only_at_the_end = self.is_trial and self.average.steps > 0
        if len(self.val) and validates and (is_last or not only_at_the_end):
            row |= self.validate()

        is_best = "val_acc" in row and is_better(row, progress.selected, self.options.balance)
        if is_best or is_averaged or (is_last and not len(self.val)):
            self.select(row)
        progress.rows.append(row)
        return row

    def validate(self) -> Scores:
        logits = infer(self.network, self.val)
        self.method.train()
        require_finite(logits, self.progress.step)
        losses = cross_entropy(logits, torch.from_numpy(self.val.labels), reduction="none").nan_to_num()
        weights = equal_class_weights(self.val.labels) if self.options.balance else None
        loss = np.average(losses.numpy(), weights=weights)
        scores = validation_scores(logits.argmax(1).numpy(), list(self.val.splits), self.options.val_by_source)
        return {"val_loss": float(f"{loss:.6g}"), **scores}

    def select(self, row: dict[str, Any]) -> None:
        self.best_weights = {name: value.clone() for name, value in self.network.state_dict().items()}
        self.best_is_saved = False
        self.progress.selected = row

    def save(self, writer: SummaryWriter) -> None:
        """last.pt is written last and holds the best weights too, so a kill between the files loses nothing."""
        progress = self.progress
        progress.require_finite()
        writer.flush()
        if self.best_weights and not self.best_is_saved:
            write_checkpoint(self.folder / "best.pt", checkpoint_of(self.method, self.best_weights))
            self.best_is_saved = True
        if progress.rows:
            write_csv(self.folder / "metrics.csv", progress.rows)
        checkpoint = checkpoint_of(self.method, self.network.state_dict()) | {"progress": vars(progress)}
        if progress.step < self.total_steps:
            weights = self.method.state_dict()
            checkpoint["training"] = {
                "other_heads": {name: value for name, value in weights.items() if not name.startswith("network.")},
                "optimizers": {name: optimizer.state_dict() for name, optimizer in self.method.optimizers.items()},
                "positions": self.sampler.positions,
                "random": random_state(self.device),
                "best_weights": self.best_weights,
                "averages": self.average.means,
                "scaler": self.method.scaler.state_dict(),
            }
        write_checkpoint(self.folder / "last.pt", checkpoint)

    def resume(self, checkpoint: Checkpoint) -> None:
        self.network.load_state_dict(checkpoint["weights"], strict=False)
        self.progress = Progress(**checkpoint["progress"])
        self.progress.sums = {name: value.to(self.device) for name, value in self.progress.sums.items()}
        if "training" in checkpoint:
            state = checkpoint["training"]
            self.method.load_state_dict(state["other_heads"], strict=False)
            for name, optimizer in self.method.optimizers.items():
                saved = state["optimizers"][name]
                if self.network.frozen and checkpoint["format_version"] < 3:
                    drop_untrained_parameters(saved)
                optimizer.load_state_dict(saved)
            self.sampler.positions = state["positions"]
            self.best_weights = state["best_weights"]
            self.average.means = [mean.to(self.device) for mean in state.get("averages", ())]
            self.method.scaler.load_state_dict(state.get("scaler", {}))
            restore_random_state(state["random"], self.device)
        note(f"resuming from step {self.progress.step} of {self.total_steps}")


def drop_untrained_parameters(optimizer_state: dict[str, Any]) -> None:
    """Up to format 2, an optimizer listed the frozen backbone's parameters too."""
    for group in optimizer_state["param_groups"]:
        group["params"] = [index for index in group["params"] if index in optimizer_state["state"]]


def last_checkpoint(folder: Path) -> Checkpoint | None:
    """None if training must start from the beginning. Once it has ended, only best.pt has the selected weights."""
    checkpoint = read_if_sound(folder / "last.pt")
    if checkpoint and ("training" in checkpoint or is_sound(folder / "best.pt")):
        return checkpoint
    if (folder / "last.pt").exists():
        note(f"note: a checkpoint in {folder} is missing or damaged, so training starts again")
    return None


@dataclass
class Progress:
    step: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # of metrics.csv
    selected: dict[str, Any] = field(default_factory=dict)  # the row whose weights are in best.pt
    sums: Metrics = field(default_factory=dict)  # of each metric since the last row
    counts: dict[str, int] = field(default_factory=dict)  # how many of those steps logged it

    def add(self, metrics: Metrics) -> None:
        self.step += 1
        for name, value in metrics.items():
            self.sums[name] = value + self.sums.get(name, 0)
            self.counts[name] = self.counts.get(name, 0) + 1

    def take_means(self) -> dict[str, float]:
        self.require_finite()
        means = {name: (total / self.counts[name]).item() for name, total in self.sums.items()}
        self.sums = {}
        self.counts = {}
        return {name: float(f"{mean:.6g}") for name, mean in means.items()}

    def require_finite(self) -> None:
        for total in self.sums.values():
            require_finite(total, self.step)


class WeightAverage:
    """Averages the weights (Izmailov et al., 2018) over every step of the run's last part, as SWAD does."""

    def __init__(self, method: Method, total_steps: int) -> None:
        self.method = method
        self.steps = round(method.options.average * total_steps)
        self.first_step = total_steps - self.steps + 1
        self.parameters = [weight.detach() for weight in method.network.parameters() if weight.requires_grad]
        self.means: list[Tensor] = []

    def add(self, step: int) -> None:
        if step == self.first_step:
            self.means = [parameter.clone() for parameter in self.parameters]
        elif step > self.first_step:
            torch._foreach_lerp_(self.means, self.parameters, 1 / (step - self.first_step + 1))

    def apply(self, sources: Sources) -> None:
        """BatchNorm's statistics are measured again, because no step has run with the averaged weights."""
        torch._foreach_copy_(self.parameters, self.means)
        if not self.method.network.freeze_bn:
            batches = (self.method.draw(sources).x for _ in range(min(self.steps, MAX_BATCH_NORM_BATCHES)))
            update_bn(batches, self.method.network)


def is_better(row: dict[str, Any], selected: dict[str, Any], balance: bool = False) -> bool:
    """Accuracy on source validation decides. A small set often ties, and then the lower loss wins."""
    if not selected:
        return True
    ours = deciding_score(row, balance)
    theirs = deciding_score(selected, balance)
    return ours > theirs or (ours == theirs and row["val_loss"] < selected["val_loss"])


def require_finite(values: Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise UserError(f"the loss became NaN or infinite by step {step}. Lower --lr, or the weights of the losses.")


@torch.no_grad()
def infer(network: Network, pool: Pool, compute: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The logits of a whole pool, or what another of the network's functions computes."""
    network.eval()
    compute = compute or network
    batches = pool.in_order(inference_batch_size(pool.device, network.spec.image_size))
    return torch.cat([compute(batch.x) for batch in batches]).cpu()
