"""What the training loop asks of a method, and the pieces that methods share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from domaingen.algorithm import Algorithm
from domaingen.data.batches import Batch, Sources
from domaingen.data.splits import SourceData
from domaingen.data.viewing import PLAIN
from domaingen.errors import UserError
from domaingen.networks.network import Network
from domaingen.options import ANY, NEURAL, Options
from domaingen.selection import DEFAULT_TRIALS, Planning, Range, Search, Trial, random_points, random_search

WARMUP_LOSS_SCALE = 0.01

Metrics = dict[str, Tensor]  # scalars that stay on the device; the loop averages them


@dataclass(frozen=True)
class Problem:
    """What a method knows of its sources when it is built."""

    classes: tuple[str, ...]
    input_shape: tuple[int, ...]
    domain_sizes: tuple[int, ...]
    viewer: int = PLAIN  # how its files were read

    def require_two_sources(self, who: str) -> None:
        if len(self.domain_sizes) < 2:
            raise UserError(
                f"{who} compares domains, so it needs two sources beside the target, and there is one. "
                "Add a domain, or use train_baselines.py --method deepall."
            )


class Log:
    """`log(name, value)` returns `value`, and adds it to the step's metrics."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}

    def __call__(self, name: str, value: Tensor) -> Tensor:
        self.metrics[name] = self.metrics[name] + value.detach() if name in self.metrics else value.detach()
        return value


class Method(Algorithm, nn.Module):
    """A neural method: a network, any other heads, and their optimizers. A subclass writes `step`."""

    scopes = (*ANY, *NEURAL)
    pooled: ClassVar[bool] = False  # whether `batch_size` counts all sources together or each one
    ranges: ClassVar[dict[str, Range]] = {"lr": Range(0.3, 3, relative=True), "weight_decay": Range(1e-6, 1e-2)}
    starts_from: ClassVar[str] = ""  # a method whose finished run gives this one its encoder

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__()
        self.options, self.k = options, len(problem.domain_sizes)
        self.network = self.build_network(problem)
        self.network.precision, self.network.freeze_bn = options.precision, options.freeze_bn or options.frozen
        self.network.backbone.requires_grad_(not options.frozen)
        self.optimizers: dict[str, Optimizer] = {}
        self.decay_at, self.loss_scale, self.log = options.decay_at, 1.0, Log()

    @classmethod
    def search(cls, search: Search, preset: Options) -> Planning[tuple[list[Trial], Trial]]:
        """For --search: all trials, and the best. What a flag has set stays, as does a term that is switched off."""
        free = {name: span for name, span in cls.ranges.items() if name not in search.flags}
        free = {name: span for name, span in free.items() if getattr(preset, name) or name in Method.ranges}
        return random_search(search, random_points(free, preset, preset.trials or DEFAULT_TRIALS))

    def build_network(self, problem: Problem) -> Network:
        raise NotImplementedError

    @staticmethod
    def measure(network: Network, data: SourceData, device: torch.device) -> dict[str, Any]:
        """What the method adds to result.json."""
        return {}

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        """The groups of each optimizer. `main` comes first, and its first group has the rate that is logged."""
        return {"main": [group(self.parameters(), self.options.lr)]}

    def step(self, sources: Sources) -> None:
        """One update. It reads nothing back from the device, and draws the same kinds of batch every time."""
        raise NotImplementedError

    def draw(self, sources: Sources) -> Batch:
        return sources.pooled() if self.pooled else sources.from_each(range(self.k))

    def update(self, sources: Sources) -> Metrics:
        self.log.metrics = {}
        self.step(sources)
        return self.log.metrics

    def prepare(self, device: torch.device) -> None:
        self.to(device).network.place(device)
        # fp16's small gradients would vanish. The scale is linear, so a reversed gradient is scaled like any other.
        self.scaler = torch.GradScaler(device.type, enabled=self.options.precision == "fp16")
        shared: dict[str, Any] = {"weight_decay": self.options.weight_decay, "fused": True}
        for name, groups in self.parameter_groups().items():
            groups = [part for whole in groups for part in self._backbone_apart(whole)]
            sgd = self.options.optimizer == "sgd"
            self.optimizers[name] = (
                torch.optim.SGD(groups, momentum=0.9, **shared) if sgd else torch.optim.Adam(groups, **shared)
            )

            if sgd and self.scaler.is_enabled():  # a first step that overflows would leave fused SGD's state unset
                for parameter in (p for part in groups for p in part["params"] if p.requires_grad):
                    self.optimizers[name].state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def _backbone_apart(self, whole: dict[str, Any]) -> list[dict[str, Any]]:
        """A group for the backbone, where it has a rate of its own or starts later."""
        ratio, backbone = self.options.backbone_lr_ratio, set(self.network.backbone.parameters())
        if ratio == 1 and not self.options.head_steps:
            return [whole]
        above = group((p for p in whole["params"] if p not in backbone), whole["lr"])
        below = group((p for p in whole["params"] if p in backbone), whole["lr"] * ratio)
        return [whole | part for part in (above, below) if part["params"]]

    def anneal(self, progress: float) -> float:
        """Sets the rates and the warm-up for this fraction of the run, and returns the main rate."""
        self.loss_scale = WARMUP_LOSS_SCALE if progress < self.options.warmup else 1.0
        decay = 10 ** sum(progress >= point for point in self.decay_at)
        for optimizer in self.optimizers.values():
            for parameters in optimizer.param_groups:
                parameters["lr"] = parameters["initial_lr"] / decay
        return float(self.optimizers["main"].param_groups[0]["lr"])

    def class_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Eq. 1 of both papers."""
        loss = self.log("loss_cls", cross_entropy(logits, y, label_smoothing=self.options.label_smoothing))
        self.log("batch_acc", accuracy(logits, y))
        return loss

    def descend(self, loss: Tensor, optimizer: str = "main") -> None:
        self.scaler.scale(loss * self.loss_scale).backward()
        self.scaler.step(self.optimizers[optimizer])
        self.scaler.update()
        self.optimizers[optimizer].zero_grad()


def group(parameters: Iterable[nn.Parameter], lr: float, **settings: float) -> dict[str, Any]:
    return {"params": list(parameters), "lr": lr, "initial_lr": lr, **settings}


def scale_gradient(z: Tensor, factor: float) -> Tensor:
    """`z` itself, with the gradient that flows back through it multiplied; a negative factor reverses it."""
    view = z.view_as(z)
    if view.requires_grad:
        view.register_hook(lambda gradient: gradient * factor)
    return view


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).mean(dtype=torch.float32) * 100
