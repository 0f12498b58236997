"""A training step as a CUDA graph. A small model otherwise leaves a GPU waiting for Python to launch each kernel."""

from collections.abc import Callable
from itertools import chain

import torch

from batches import Batch, Sources
from config import BUILT_IN
from method import Method, Metrics
from presets import DINOV2_SMALL


class GraphedUpdate:
    """`Method.update`, recorded once for each stage of the schedule and then replayed on new batches."""

    def __init__(self, method: Method) -> None:
        self.method, self.stream = method, torch.cuda.Stream()
        self.stage: tuple[float, ...] = ()

    def __call__(self, sources: Sources) -> Metrics:
        batches = self.method.draw(sources)
        if self.method.stage != self.stage:  # the rates are constants of a graph
            return self.step_and_record(batches)
        for recorded, new in zip(chain(*self.batches), chain(*batches), strict=True):
            recorded.copy_(new)
        self.graph.replay()
        return self.metrics

    def step_and_record(self, batches: list[Batch]) -> Metrics:
        """The real step lets cuDNN choose its kernels and the optimizers make their state. Recording runs nothing."""
        self.stage, self.batches, self.graph = self.method.stage, batches, torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            metrics = self.method.learn(batches)
        self.allow_capture(True)
        with torch.cuda.graph(self.graph, stream=self.stream):  # it waits for the step above
            self.metrics = self.method.learn(batches)
        self.allow_capture(False)
        return metrics

    def allow_capture(self, allowed: bool) -> None:
        for optimizer in self.method.optimizers.values():
            for parameters in optimizer.param_groups:
                parameters["capturable"] = allowed


def fastest_update(method: Method, sources: Sources) -> Callable[[Sources], Metrics]:
    """Some timm models and some deterministic kernels consult the host, which a graph cannot record."""
    known_kernels = method.options.backbone in (*BUILT_IN, DINOV2_SMALL) or not sources.are_images
    if sources.pool.device.type == "cuda" and known_kernels and not method.options.deterministic:
        return GraphedUpdate(method)
    return method.update
