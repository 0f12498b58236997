"""Where a run's time goes, and when it is time for a checkpoint."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from domaingen.hardware import synchronize

FIRST_SAVE_SECONDS, LONGEST_SAVE_SECONDS = 1.0, 60.0


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device, self.saves, self.started_at = device, 0, time.time()
        self.seconds: dict[str, float] = defaultdict(float)
        self.started = self.last = self.save_at = time.perf_counter()

    def lap(self, phase: str) -> float:
        """Counts the time since the lap before toward `phase`."""
        synchronize(self.device)
        previous, self.last = self.last, time.perf_counter()
        self.seconds[phase] += self.last - previous
        return self.last - previous

    def start_steps(self) -> None:
        self.lap("set_up")
        self.save_at = self.last + FIRST_SAVE_SECONDS

    def after_step(self) -> None:
        if "first_step" not in self.seconds:
            self.lap("first_step")

    @contextmanager
    def pause(self, phase: str) -> Iterator[None]:
        self.lap("other_steps")
        yield
        self.lap(phase)

    def save_is_due(self) -> bool:
        return time.perf_counter() >= self.save_at

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Often at first, for the sake of short runs, and then at a cost of a few percent at most."""
        self.lap("other_steps")
        yield
        wait = max(FIRST_SAVE_SECONDS, 15 * self.lap("checkpoints"), (self.last - self.started) / 3)
        self.save_at, self.saves = self.last + min(wait, LONGEST_SAVE_SECONDS), self.saves + 1
