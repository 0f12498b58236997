"""What the training loop asks of a method, and the pieces that methods share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from batches import Sources
from config import Options
from messages import UserError
from models import IMAGENET_MEAN, IMAGENET_STD, Classifier, Spec
from presets import PRETRAINED

WARMUP_LOSS_SCALE = 0.01

Metrics = dict[str, Tensor]  # scalars that stay on the device; the loop averages them


@dataclass(frozen=True)
class Problem:
    """What a method knows of its sources when it is built."""

    classes: tuple[str, ...]
    input_shape: tuple[int, ...]
    domain_sizes: tuple[int, ...]

    def require_two_sources(self, who: str) -> None:
        if len(self.domain_sizes) < 2:
            raise UserError(
                f"{who} compares domains, so it needs two sources beside the target, and there is one. "
                "Add a domain, or use train_baselines.py --method deepall."
            )


class Method(nn.Module):
    """Owns a `Classifier`, any other heads, and its optimizers."""

    pooled = False  # whether `batch_size` counts all sources together or each one

    def __init__(self, options: Options, problem: Problem, **architecture: Any) -> None:
        super().__init__()
        mean, std = (IMAGENET_MEAN, IMAGENET_STD) if options.backbone in PRETRAINED else ((127.5,), (127.5,))
        if len(problem.input_shape) == 1:
            mean, std = (0.0,), (1.0,)
        spec = Spec(
            problem.classes, problem.input_shape, options.image_size, mean, std, options.backbone, **architecture
        )
        self.options, self.network = options, Classifier(spec)
        self.network.bf16, self.network.freeze_bn = options.precision == "bf16", options.freeze_bn
        self.optimizers: dict[str, Optimizer] = {}
        self.decay_at, self.loss_scale = options.decay_at, 1.0

    def parameter_groups(self) -> dict[str, list[dict[str, Any]]]:
        """The groups of each optimizer. `main` comes first, and its first group has the rate that is logged."""
        return {"main": [group(self.parameters(), self.options.lr)]}

    def update(self, sources: Sources) -> Metrics:
        """Draws its batches and takes one step, without reading anything back from the device."""
        raise NotImplementedError

    def prepare(self, device: torch.device) -> None:
        self.to(device)
        shared: dict[str, Any] = {"weight_decay": self.options.weight_decay, "fused": True}
        for name, groups in self.parameter_groups().items():
            sgd = self.options.optimizer == "sgd"
            self.optimizers[name] = (
                torch.optim.SGD(groups, momentum=0.9, **shared) if sgd else torch.optim.Adam(groups, **shared)
            )

    def anneal(self, progress: float) -> float:
        """Sets the rates and the warm-up for this fraction of the run, and returns the main rate."""
        self.loss_scale = WARMUP_LOSS_SCALE if progress < self.options.warmup else 1.0
        decay = 10 ** sum(progress >= point for point in self.decay_at)
        for optimizer in self.optimizers.values():
            for parameters in optimizer.param_groups:
                parameters["lr"] = parameters["initial_lr"] / decay
        return float(self.optimizers["main"].param_groups[0]["lr"])

    def descend(self, loss: Tensor, optimizer: str = "main") -> None:
        (loss * self.loss_scale).backward()
        self.optimizers[optimizer].step()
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


def class_loss(logits: Tensor, y: Tensor) -> Metrics:
    """Eq. 1 of both papers."""
    return {"loss_cls": cross_entropy(logits, y), "batch_acc": accuracy(logits, y)}
