"""The one training loop: validation, selection, checkpoints and logs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from domaingen.data.batches import Pool, Sampler
from domaingen.data.splits import SourceData
from domaingen.data.style import Restyled
from domaingen.errors import UserError, note
from domaingen.hardware import inference_batch_size, random_state, restore_random_state
from domaingen.networks.network import Network
from domaingen.networks.saving import save_checkpoint
from domaingen.storage import write_csv
from domaingen.training.averaging import WeightAverage
from domaingen.training.graphs import fastest_update
from domaingen.training.logs import log_scalars
from domaingen.training.method import Method, Metrics
from domaingen.training.pacing import Clock
from domaingen.training.runs import Run, Scores
from domaingen.training.scores import validation_scores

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


def is_better(row: dict[str, Any], selected: dict[str, Any]) -> bool:
    """Pooled source validation accuracy decides; a small set often ties, and then its loss does."""
    return not selected or (row["val_acc"], -row["val_loss"]) > (selected["val_acc"], -selected["val_loss"])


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
        self.method, self.network = method, method.network
        self.sampler, self.val = Sampler(data.train, self.options, self.device), Pool(data.val, self.device)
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
            restore_random_state(state["random"], self.device)
        note(f"resuming from step {self.progress.step} of {self.total_steps}")

    def save(self, writer: SummaryWriter) -> None:
        """last.pt goes last and holds the best weights too, so a kill between the files loses nothing."""
        progress, extra = self.progress, {}
        require_finite(progress.sums, progress.step)
        writer.flush()
        if self.best_weights and not self.best_is_saved:
            save_checkpoint(self.folder / "best.pt", self.network, self.best_weights)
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
            }
        save_checkpoint(
            self.folder / "last.pt", self.network, self.network.state_dict(), progress=vars(progress), **extra
        )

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

    def run(self, writer: SummaryWriter, clock: Clock) -> None:
        progress, update = self.progress, fastest_update(self.method.train(), self.sampler)
        if not progress.step and self.sampler.are_images:
            writer.add_images("training_batch", self.sources.apply(self.sampler.preview(8)).x.clamp(0, 255).byte(), 0)
        clock.start_steps()
        steps = range(progress.step, self.total_steps)
        for step in (bar := tqdm(steps, total=self.total_steps, initial=progress.step, unit="step", mininterval=0.5)):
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
