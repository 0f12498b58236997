"""Fits the training step to a GPU, without changing what it computes.

A small model would leave the GPU waiting for Python to launch each kernel, so its step is replayed as a CUDA graph.
A large model's activations may not fit, and then they are computed again in the backward pass.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from domaingen.data.batches import Batch, Restyled, Sampler, Sources
from domaingen.errors import note
from domaingen.hardware import free_memory
from domaingen.method import Method, Metrics
from domaingen.networks.network import Network

COPIES_OF_THE_WEIGHTS = 5  # the gradients, Adam's two moments, the average and the best so far
USABLE_SHARE = 0.7  # of the free memory; the rest is for the images and the kernels' workspace

# A graph replays the same operations for ever. So it is for methods whose step has no branch on time or on values.
SAME_EVERY_STEP = {
    *("deepall", "basic_adv", "er", "coral", "cdann", "groupdro", "mixup"),
    *("mlp", "dann", "disent_final", "disent_latent", "disent_finetune"),
}


class Tape:
    """`Sources` that remember the batches of one step. A graph reads those tensors, so new batches are copied in."""

    def __init__(self, sampler: Sources) -> None:
        self.sampler = sampler
        self.position = 0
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
        self.method = method
        self.sampler = sampler
        self.stream = torch.cuda.Stream()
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
        self.tape = Tape(self.sampler)
        self.graph = torch.cuda.CUDAGraph()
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
    network = method.network
    has_known_kernels = not sampler.are_images or (network.kind.fits_a_graph and not network.recomputes_activations)
    may_consult_the_host = method.options.deterministic or method.scaler.is_enabled() or not has_known_kernels
    if sampler.pool.device.type == "cuda" and method.name in SAME_EVERY_STEP and not may_consult_the_host:
        return GraphedUpdate(method, sampler)
    return partial(method.update, Restyled(sampler, method.options))


def fit_to_memory(method: Method, device: torch.device) -> None:
    """Where a step's activations would not fit, a timm model computes them again in the backward pass."""
    network = method.network
    if device.type != "cuda" or not hasattr(network.backbone, "set_grad_checkpointing"):
        return
    images = method.options.batch_size * (1 if method.pooled else method.k)
    weights = sum(parameter.nbytes for parameter in network.parameters())
    needed = COPIES_OF_THE_WEIGHTS * weights + images * activation_bytes(network)
    if needed > USABLE_SHARE * free_memory(device):
        note(f"note: a step would take {needed / 1e9:.1f} GB of the GPU, so it recomputes activations instead")
        network.backbone.set_grad_checkpointing(True)  # type: ignore[operator]
        network.recomputes_activations = True


def activation_bytes(network: Network) -> int:
    """What the backward pass keeps of each further image."""

    def kept_for(images: int) -> int:
        sizes = {}

        def count(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()  # else this pass's graph would live on, and break a CUDA graph's recording

        pixels = torch.zeros(images, *network.spec.input_shape, device=network.scale.device)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            network.eval().features(pixels)  # in evaluation mode it draws no random number and changes no statistic
        return sum(sizes.values())

    return kept_for(2) - kept_for(1)
