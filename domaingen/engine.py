"""The one training loop: validation, selection, checkpoints and logs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter

from domaingen.averaging import WeightAverage
from domaingen.data.batches import Pool, Sampler
from domaingen.data.splits import SourceData, equal_class_weights
from domaingen.data.style import Restyled
from domaingen.errors import UserError, note, progress_bar
from domaingen.fast.graphs import fastest_update
from domaingen.hardware import inference_batch_size, random_state, restore_random_state
from domaingen.logs import log_scalars
from domaingen.method import Method, Metrics
from domaingen.metrics import Scores, deciding_score, validation_scores
from domaingen.networks.network import Network
from domaingen.networks.saving import Weights, of_backbone
from domaingen.pacing import Clock
from domaingen.runs import Run
from domaingen.storage import write_csv
from domaingen.store import Store

LOG_EVERY = 100  # steps, within an epoch that is longer


@dataclass
class Progress:
    step: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # metrics.csv
    selected: dict[str, Any] = field(default_factory=dict)  # the row whose weights are in best.pt
    names: list[str] = field(default_factory=list)  # of the metrics in `sums`
    sums: Tensor = field(default_factory=lambda: torch.zeros(()))  # since the last row

    def add(self, metrics: Metrics) -> None:
        self.step, self.names = self.step + 1, self.names or list(metrics)
        self.sums = self.sums + torch.stack([metrics[name] for name in self.names])

    def take_means(self) -> dict[str, float]:
        means = self.sums / (self.step - (self.rows[-1]["step"] if self.rows else 0))
        self.sums = torch.zeros(())
        return {name: float(f"{mean:.6g}") for name, mean in zip(self.names, means.tolist(), strict=True)}


def is_better(row: dict[str, Any], selected: dict[str, Any], balance: bool = False) -> bool:
    """Pooled source validation accuracy decides; a small set often ties, and then its loss does."""
    if not selected:
        return True
    return (deciding_score(row, balance), -row["val_loss"]) > (deciding_score(selected, balance), -selected["val_loss"])


def require_finite(values: Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise UserError(f"the loss became NaN or infinite by step {step}. Lower --lr, or the weights of the losses.")


@torch.no_grad()
def infer(network: Network, pool: Pool, features: bool = False) -> Tensor:
    """Logits, or features, for a whole pool."""
    network.eval()
    batches = pool.in_order(inference_batch_size(pool.device, network.spec.image_size))
    return torch.cat([network.features(batch.x) if features else network(batch.x) for batch in batches]).cpu()


class Trainer:
    """Trains on the sources and leaves best.pt. It is never given the target."""

    def __init__(self, run: Run, data: SourceData, method: Method) -> None:
        self.options, self.folder, self.device = run.options, run.folder, run.device
        self.method, self.network, self.store = method, method.network, Store(run, method.network)
        self.sampler, self.val = Sampler(data.train, self.options, self.device), Pool(data.val, self.device)
        self.is_trial = run.role == "trial"
        self.sources = Restyled(self.sampler, self.options)
        self.epoch_steps = self.sampler.steps_per_epoch(method.pooled)
        self.total_steps = self.options.steps or (self.options.epochs or 1) * self.epoch_steps
        self.progress, self.best_weights, self.best_is_saved = Progress(), dict[str, Tensor](), False
        self.average = WeightAverage(method, self.total_steps)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["progress"])
        self.progress.sums = self.progress.sums.to(self.device)
        if state := checkpoint.get("training"):
            self.method.load_state_dict(state["other_heads"], strict=False)
            for name, optimizer in self.method.optimizers.items():
                optimizer.load_state_dict(state["optimizers"][name])
            self.sampler.positions, self.best_weights = state["positions"], state["best_weights"]
            self.average.means = [mean.to(self.device) for mean in state.get("averages", ())]
            self.method.scaler.load_state_dict(state.get("scaler", {}))
            restore_random_state(state["random"], self.device)
        note(f"resuming from step {self.progress.step} of {self.total_steps}")

    def save(self, writer: SummaryWriter) -> None:
        """last.pt goes last and holds the best weights too, so a kill between the files loses nothing."""
        progress, extra = self.progress, {}
        require_finite(progress.sums, progress.step)
        writer.flush()
        if self.best_weights and not self.best_is_saved:
            self.store.save("best.pt", self.best_weights)
            self.best_is_saved = True
        if progress.rows:
            write_csv(self.folder / "metrics.csv", progress.rows)
        if progress.step < self.total_steps:
            extra["training"] = {
                "other_heads": {k: v for k, v in self.method.state_dict().items() if not k.startswith("network.")},
                "optimizers": {name: optimizer.state_dict() for name, optimizer in self.method.optimizers.items()},
                "positions": self.sampler.positions,
                "random": random_state(self.device),
                "best_weights": self.best_weights,
                "averages": self.average.means,
                "scaler": self.method.scaler.state_dict(),
            }
        self.store.save("last.pt", self.own_weights(), progress=vars(progress), **extra)

    def own_weights(self) -> Weights:
        """Nothing changes a frozen backbone, so it is neither copied nor saved again and again."""
        weights = self.network.state_dict()
        return of_backbone(weights, inside=False) if self.options.frozen else weights

    def select(self, row: dict[str, Any]) -> None:
        self.best_weights = {name: value.clone() for name, value in self.own_weights().items()}
        self.progress.selected, self.best_is_saved = row, False

    def validate(self) -> Scores:
        logits = infer(self.network, self.val)
        self.method.train()
        require_finite(logits, self.progress.step)
        labels = torch.from_numpy(self.val.labels)
        losses = cross_entropy(logits, labels, reduction="none").nan_to_num().numpy()
        loss = np.average(losses, weights=equal_class_weights(self.val.labels) if self.options.balance else None)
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
        is_watched = finished or not (self.is_trial and self.average.steps)  # an average is not selected on validation
        if epoch_ends and len(self.val) and is_watched:
            row |= self.validate()
        if averaged or (is_better(row, progress.selected, self.options.balance) if "val_acc" in row else finished):
            self.select(row)
        progress.rows.append(row)
        return row

    def run(self, writer: SummaryWriter, clock: Clock) -> None:
        progress, update = self.progress, fastest_update(self.method.train(), self.sampler)
        if not progress.step and self.sampler.are_images:
            writer.add_images("training_batch", self.sources.apply(self.sampler.preview(8)).x.clamp(0, 255).byte(), 0)
        clock.start_steps()
        steps = range(progress.step, self.total_steps)
        for step in (bar := progress_bar(steps, total=self.total_steps, initial=progress.step, unit="step")):
            lr = self.method.anneal(step / self.total_steps)
            progress.add(update())
            self.average.add(progress.step)
            clock.after_step()
            finished = progress.step == self.total_steps
            epoch_ends = finished or progress.step % self.epoch_steps == 0
            if epoch_ends or progress.step % self.epoch_steps % LOG_EVERY == 0:
                with clock.pause("validation"):
                    row = self.record(lr, epoch_ends)
                    log_scalars(writer, row, progress.step)
                    bar.set_postfix({name: row[name] for name in ("loss_cls", "val_acc") if name in row}, refresh=False)
            if finished or clock.save_is_due():
                with clock.saving():
                    self.save(writer)
