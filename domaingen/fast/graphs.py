"""A training step as a CUDA graph. A small model otherwise leaves a GPU waiting for Python to launch each kernel."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from domaingen.data.batches import Batch, Sampler, Sources
from domaingen.data.style import Restyled
from domaingen.method import Method, Metrics


class Tape:
    """`Sources` that remember the batches of one step. A graph reads those tensors, so new batches are copied in."""

    def __init__(self, sampler: Sources) -> None:
        self.sampler, self.position = sampler, 0
        self.draws: list[tuple[Callable[[], Batch], Batch]] = []

    def from_each(self, domains: Iterable[int]) -> Batch:
        return self._next(partial(self.sampler.from_each, list(domains)))

    def pooled(self) -> Batch:
        return self._next(self.sampler.pooled)

    def _next(self, draw: Callable[[], Batch]) -> Batch:
        if self.position == len(self.draws):
            self.draws.append((draw, draw()))
        self.position += 1
        return self.draws[self.position - 1][1]

    def refill(self) -> None:
        for draw, recorded in self.draws:
            for old, new in zip(recorded, draw(), strict=True):
                old.copy_(new)


class GraphedUpdate:
    """`Method.update`, recorded once for each stage of the schedule and then replayed on new batches."""

    def __init__(self, method: Method, sampler: Sampler) -> None:
        self.method, self.sampler, self.stream = method, sampler, torch.cuda.Stream()
        self.groups = [group for optimizer in method.optimizers.values() for group in optimizer.param_groups]
        self.stage: list[float] = []

    def __call__(self) -> Metrics:
        stage = [self.method.loss_scale, *(group["lr"] for group in self.groups)]  # constants of a graph
        if stage != self.stage:
            self.stage = stage
            return self.step_and_record()
        self.tape.refill()
        self.graph.replay()
        return self.metrics

    def step_and_record(self) -> Metrics:
        """The real step lets cuDNN choose its kernels and the optimizers make their state. Recording runs nothing."""
        self.tape, self.graph = Tape(self.sampler), torch.cuda.CUDAGraph()
        sources = Restyled(self.tape, self.method.options)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            metrics = self.method.update(sources)
        self.tape.position = 0
        self.allow_capture(True)
        with torch.cuda.graph(self.graph, stream=self.stream):  # it waits for the step above
            self.metrics = self.method.update(sources)
        self.allow_capture(False)
        return metrics

    def allow_capture(self, allowed: bool) -> None:
        for group in self.groups:
            group["capturable"] = allowed


def fastest_update(method: Method, sampler: Sampler) -> Callable[[], Metrics]:
    """Some deterministic kernels, and loss scaling, may consult the host, which a graph cannot record."""
    known_kernels = method.network.kind.fits_a_graph or not sampler.are_images
    if (
        sampler.pool.device.type == "cuda"
        and known_kernels
        and not (method.options.deterministic or method.scaler.is_enabled())
    ):
        return GraphedUpdate(method, sampler)
    return partial(method.update, Restyled(sampler, method.options))
