"""What can be checked of GPUs without one."""

import re
import sys
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
from helpers import (
    RandomSources,
    assert_same_parameters,
    build_method,
    float64_method,
    options_for,
    same_weights,
    splits,
)

from domaingen import hardware
from domaingen.data.batches import Sampler
from domaingen.engine import Trainer
from domaingen.errors import UserError, explain
from domaingen.fast import gpu
from domaingen.fast.int8 import Int8Linear, has_int8
from domaingen.fast.packed import Linear as PackedLinear
from domaingen.logs import Clock
from domaingen.method import METHODS
from domaingen.networks.backbones import BACKBONES
from domaingen.networks.network import Problem


@pytest.mark.parametrize(("card", "fits"), [((7, 0), False), ((6, 1), False), ((8, 9), True), ((13, 0), True)])
def test_a_card_that_the_build_cannot_drive_gets_the_remedy(card, fits):
    with nullcontext() if fits else pytest.raises(UserError, match="cu126"):
        hardware.require_kernels(card, ["sm_75", "sm_86", "sm_120", "compute_120"])


@pytest.mark.parametrize(("card", "expected"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 6), "bf16")])
def test_precision_follows_the_card(monkeypatch, card, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    assert hardware.fastest_precision(torch.device("cuda"), is_large=True) == expected


def test_mps_gets_the_stock_layout():
    assert hardware.image_layout(torch.device("mps")) == torch.contiguous_format


def test_running_out_of_memory_has_a_remedy():
    assert "--batch-size" in explain(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"))


@pytest.mark.parametrize("schedule", ["joint", "alg1"])
def test_loss_scaling_leaves_reversed_gradients_and_every_optimizer_as_they_are(schedule):
    plain, scaled = (float64_method("er", schedule=schedule, lr=0.1) for _ in range(2))
    scaled.scaler = torch.GradScaler("cpu", growth_interval=1)
    for method in (plain, scaled):
        sources = RandomSources()
        for _ in range(2):
            method.update(sources)
    assert scaled.scaler.get_scale() > 2**16
    assert_same_parameters(scaled, plain)


def test_fp16_skips_a_step_that_overflows_and_resumes_with_its_scale(train, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=2.0**22))
    monkeypatch.setattr(Clock, "save_is_due", lambda clock: True)
    flags = {"precision": "fp16", "backbone": "mlp", "image_size": 4, "optimizer": "sgd", "steps": 8}
    whole, save = train(clean, **flags), Trainer.save

    def stop_early(trainer, writer):
        save(trainer, writer)
        if trainer.progress.step == 5:
            assert trainer.method.scaler.get_scale() < 2**22
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "save", stop_early)
        train(clean, out=tmp_path / "stopped", **flags)
    assert same_weights(whole, train(clean, out=tmp_path / "stopped", **flags), "last.pt")


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs an x86 CPU")
@torch.no_grad()
def test_int8_is_close_and_does_not_depend_on_the_batch():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 512), torch.randn(3, 5, 256) * torch.tensor([1, 100, 0.01]).view(3, 1, 1)
    rounded = Int8Linear(layer)
    assert ((rounded(x) - layer(x)).norm(dim=2) / layer(x).norm(dim=2)).max() < 0.02
    assert torch.equal(rounded(x)[:1], rounded(x[:1]))


@pytest.mark.skipif(not hardware.has_bf16(torch.device("cpu")), reason="needs a CPU with bf16")
@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "cnn"])
def test_packed_weights_give_the_same_features_and_still_copy_and_differentiate(backbone):
    torch.manual_seed(0)
    options = options_for("deepall", backbone=backbone, image_size=64, precision="bf16")
    stock = build_method(options, Problem(("a", "b"), (3, 64, 64), (5, 9))).network.eval()
    pixels = torch.rand(3, 3, 64, 64) * 255
    packed = deepcopy(stock).for_inference()
    assert any(isinstance(layer, PackedLinear) for layer in packed.modules())
    with torch.no_grad():
        expected = stock.features(pixels)
        assert (packed.features(pixels) - expected).norm() < 0.02 * expected.norm()
        assert torch.equal(deepcopy(packed).features(pixels), packed.features(pixels))
    packed(pixels.requires_grad_()).sum().backward()
    assert pixels.grad.any()


@pytest.mark.parametrize(("backbone", "card_gb"), [("resnet18", 8), ("resnet50", 16)])
def test_the_pacs_presets_activations_fill_little_over_half_of_a_small_card(backbone, card_gb):
    """Counted in half precision, for 192 images. The rest is for weights, gradients, images and workspace."""
    network, saved = BACKBONES[backbone].build((3, 224, 224))[0].half().to("meta"), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.setdefault(id(it), it), lambda it: it):
        network(torch.empty(192, 3, 224, 224, dtype=torch.half, device="meta"))
    gb = sum(tensor.nbytes for tensor in saved.values()) / 1e9
    assert 1 < gb < 0.6 * card_gb


def test_the_advice_for_an_old_card_names_this_interpreter():
    with pytest.raises(UserError, match=re.escape(sys.executable)):
        hardware.require_kernels((6, 1), ["sm_75"])


@pytest.mark.parametrize("half_precision", [False, True])
def test_fp32_leaves_no_tf32_on(monkeypatch, half_precision):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with torch.backends.cudnn.flags(allow_tf32=not half_precision):
        hardware.tune(torch.device("cuda"), half_precision)
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == half_precision
    torch.set_float32_matmul_precision("highest")


def test_inference_batches_shrink_with_the_free_memory(monkeypatch):
    sizes = []
    for free in (80e9, 2e9, 0.1e9):
        monkeypatch.setattr(hardware, "free_memory", lambda device, free=free: free)
        sizes.append(hardware.inference_batch_size(torch.device("cuda"), 224))
    assert sizes == [259, 64, 4]


@pytest.mark.parametrize(("free", "recomputes"), [(1e9, False), (2e7, True)])
def test_a_step_that_would_not_fit_recomputes_activations_and_gives_the_same_weights(monkeypatch, free, recomputes):
    options = options_for("deepall", backbone="test_vit", image_size=64, batch_size=16, precision="fp32", augment=False)
    monkeypatch.setattr(gpu, "free_memory", lambda device: free)
    methods = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        methods.append(build_method(options, Problem(("a", "b"), (3, 32, 32), (5, 9, 7))))
        methods[-1].prepare(torch.device("cpu"))
        gpu.fit_to_memory(methods[-1], torch.device(device))
        methods[-1].train().update(Sampler(splits(), options, torch.device("cpu")))
    assert methods[1].network.backbone.grad_checkpointing == recomputes
    assert_same_parameters(*methods)


def test_a_frozen_backbone_stays_on_the_host(image_text):
    options = options_for("deepall", frozen=True, backbone="siglip2")
    method = METHODS["deepall"](options, Problem(("a", "b"), (3, 8, 8), (5, 9)))
    method.to("meta").network.place(torch.device("meta"))
    assert method.network.head[0].weight.is_meta and next(method.network.pretrained_layers.parameters()).is_cpu
