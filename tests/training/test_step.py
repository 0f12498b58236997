"""A step on the meta device: it has no values, so any read-back fails, and a stray host tensor shows."""

import numpy as np
import pytest
import torch
from helpers import ON_ANY_BACKBONE, build_method, options_for, splits
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from domaingen.data.batches import Pool, Restyled, Sampler, Shuffle
from domaingen.engine import Progress
from domaingen.fast.gpu import Tape
from domaingen.networks.network import Problem

META, CPU = torch.device("meta"), torch.device("cpu")


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) < 2, f"{func} mixes devices"
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        *((method, {}) for method in ON_ANY_BACKBONE),
        ("er", {"schedule": "alg1"}),
        ("er", {"backbone": "resnet18"}),
        ("er", {"recipe": "strong", "vary_camera": True}),
        ("disent_latent", {"constraint": "er", "backbone": "cnn"}),
    ],
)
def test_a_step_stays_on_the_device(monkeypatch, method, flags):
    for optimizer in (torch.optim.Adam, torch.optim.SGD):  # fused, so they have no meta kernels
        monkeypatch.setattr(optimizer, "step", lambda _: None)
    options = options_for(method, augment=True, batch_size=4, image_size=32, precision="fp32", **flags)
    built = build_method(options, Problem(("a", "b"), (3, 32, 32), (5, 9, 7)))
    built.prepare(META)
    sources, progress = Sampler(splits(), options, META), Progress()
    sources.pool.move_to_device()
    with NoHostTensors():
        progress.add(built.update(Restyled(sources, options)))
    assert progress.sums["loss_cls"].is_meta


def test_the_joint_step_runs_the_backbone_once():
    options, passes = options_for("er", batch_size=4), []
    method = build_method(options, Problem(("a", "b"), (3, 32, 32), (5, 9, 7)))
    method.prepare(CPU)
    method.network.backbone.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    method.update(Sampler(splits(), options, CPU))
    assert passes == [12]


def test_resident_and_streamed_data_give_the_same_batches():
    parts, index = splits(), np.array([20, 0, 5, 4, 14])
    streamed, resident = Pool(parts, CPU), Pool(parts, CPU)
    resident.move_to_device()
    torch.testing.assert_close(streamed.take(index), resident.take(index))
    assert streamed.take(index).d.tolist() == [2, 0, 1, 0, 2]
    assert np.array_equal(streamed.take(index).x[0], parts[2].pixels[12])


@given(st.integers(1, 30), st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_each_pass_has_every_image_once_however_it_is_cut(size, counts):
    shuffle = Shuffle(100, size, (0,))
    drawn = np.concatenate([shuffle.take(count) for count in counts])
    assert np.array_equal(drawn, Shuffle(100, size, (0,)).take(sum(counts)))
    for start in range(0, len(drawn) - size + 1, size):
        assert sorted(drawn[start : start + size]) == list(range(100, 100 + size))


def test_an_epoch_is_one_pass_over_the_largest_source_or_over_the_pool():
    sources = Sampler(splits(), options_for("er", batch_size=4), CPU)
    assert (sources.steps_per_epoch(pooled=False), sources.steps_per_epoch(pooled=True)) == (3, 6)
    assert sources.from_each([0, 2]).d.tolist() == [0] * 4 + [2] * 4


def test_a_tape_hands_a_graph_the_batches_that_python_would_draw():
    options = options_for("er", batch_size=4)
    tape, plain = Tape(Sampler(splits(), options, CPU)), Sampler(splits(), options, CPU)
    held = [tape.from_each([0, 2]), tape.pooled()]
    tape.position = 0
    assert tape.from_each([0, 2]) is held[0]
    for _ in range(3):
        torch.testing.assert_close(held, [plain.from_each([0, 2]), plain.pooled()])
        tape.refill()
