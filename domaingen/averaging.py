"""Weight averaging (Izmailov et al., 2018), over every step of the run's last part as in SWAD (Cha et al., 2021)."""

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from domaingen.data.batches import Sources
from domaingen.method import Method

MAX_BATCH_NORM_BATCHES = 50


class WeightAverage:
    def __init__(self, method: Method, total_steps: int) -> None:
        self.method, self.steps = method, round(method.options.average * total_steps)
        self.first_step = total_steps - self.steps + 1
        self.parameters = [p.detach() for p in method.network.parameters() if p.requires_grad]
        self.means: list[Tensor] = []

    def add(self, step: int) -> None:
        if step == self.first_step:
            self.means = [parameter.clone() for parameter in self.parameters]
        elif step > self.first_step:
            torch._foreach_lerp_(self.means, self.parameters, 1 / (step - self.first_step + 1))

    def apply(self, sources: Sources) -> None:
        """BatchNorm's statistics are measured again, because no step has run with the averaged weights."""
        method = self.method
        torch._foreach_copy_(self.parameters, self.means)
        if not method.network.freeze_bn:
            batches = (method.draw(sources).x for _ in range(min(self.steps, MAX_BATCH_NORM_BATCHES)))
            update_bn(batches, method.network)
