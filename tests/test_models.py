from copy import deepcopy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from domaingen.errors import UserError
from domaingen.fast import winograd
from domaingen.fast.frozen_bn import use_folding
from domaingen.networks.saving import read_checkpoint
from models import IMAGENET_MEAN, IMAGENET_STD, Classifier, Head, Spec


def classifier(backbone, size=32, weights="none", **extra):
    spec = Spec(("a", "b"), (3, size, size), size, IMAGENET_MEAN, IMAGENET_STD, backbone, **extra)
    return Classifier(spec, str(weights))


def outputs_and_gradients(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    return [y, *torch.autograd.grad((y * weights).sum(), [x, *module.parameters()])]


def assert_close_to_float64(fast, stock, x, tolerance):
    pairs = zip(outputs_and_gradients(fast, x), outputs_and_gradients(stock.double(), x.double()), strict=True)
    for ours, exact in pairs:
        assert (ours - exact).norm() <= tolerance * exact.norm()


@given(st.integers(1, 5), st.integers(3, 13), st.integers(3, 13), st.booleans(), st.booleans())
def test_winograd_is_a_convolution(n, height, width, bias, channels_last):
    torch.manual_seed(0)
    stock = nn.Conv2d(64, 5, 3, padding=1, bias=bias)
    fast, x = deepcopy(stock), torch.randn(n, 64, height, width)
    winograd.use_winograd(fast)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "MIN_TILES", 1)
        patch.setattr(winograd, "TILES_PER_CHUNK", 8)
        x = x.to(memory_format=torch.channels_last) if channels_last else x
        assert not torch.equal(fast(x), stock(x))  # the short cut was taken
        assert_close_to_float64(fast, stock, x, 1e-5)


def test_the_tuned_resnet_computes_what_torchvisions_does():
    torch.manual_seed(0)
    fast, stock = classifier("resnet18", 64).backbone, torchvision.models.resnet18()
    stock.fc = nn.Identity()
    stock.load_state_dict(fast.state_dict())
    x = torch.randn(16, 3, 64, 64).to(memory_format=torch.channels_last)
    assert_close_to_float64(fast, stock, x, 2e-2)  # a rounding error flips a few ReLUs, in any fp32 network
    torch.testing.assert_close(fast.eval()(x), stock.float().eval()(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_folding_batch_norms_keeps_the_output(backbone):
    torch.manual_seed(0)
    network, pixels = classifier(backbone, 64), torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)
    with torch.no_grad():
        network(pixels)  # moves the statistics off their start
        expected = network.eval().features(pixels)
        assert (network.fold_batch_norms().features(pixels) - expected).norm() < 1e-4 * expected.norm()
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())


@pytest.fixture(scope="module")
def resnet():
    return torchvision.models.resnet18().eval()


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors", "wrapped.pt"])
def test_weights_from_a_file_give_torchvisions_features(resnet, tmp_path, name):
    state, path = resnet.state_dict(), tmp_path / name
    if name == "wrapped.pt":
        state = {"state_dict": {f"module.{key}": value for key, value in state.items()}}
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    network, pixels = classifier("resnet18", weights=path).eval(), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    normalized = torchvision.transforms.functional.normalize(pixels / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(resnet.fc(network.features(pixels)), resnet(normalized), rtol=1e-4, atol=1e-4)


def test_alexnets_fc6_and_fc7_are_loaded_into_the_classifier(tmp_path):
    stock = torchvision.models.alexnet().eval()
    torch.save(stock.state_dict(), tmp_path / "alexnet.pth")
    network = classifier("alexnet", 224, tmp_path / "alexnet.pth", head=Head((4096, 4096), (0, 1))).eval()
    x = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(stock.classifier[-1](network.head[:-1](network.backbone(x))), stock(x))


def test_weights_are_fetched_by_their_commit(resnet, tmp_path, monkeypatch):
    save_file(resnet.state_dict(), tmp_path / "model.safetensors")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, revision: asked.append(revision) or tmp_path / "model.safetensors"
    )
    classifier("resnet18", weights="imagenet")
    assert [len(revision) for revision in asked] == [40]


def test_weights_that_cannot_be_had_are_an_error(train, clean, tmp_path, resnet, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    (tmp_path / "page.pth").write_text("<html>")
    torch.save({"conv1.weight": resnet.conv1.weight}, tmp_path / "part.pth")
    cases = {"imagenet": "--weights FILE", "gone.pth": "no file", "page.pth": "not a state dict", "part.pth": "no bn1"}
    for weights, message in cases.items():
        with pytest.raises(UserError, match=message):
            train(clean, backbone="resnet18", weights=weights if weights == "imagenet" else str(tmp_path / weights))
    assert not list(tmp_path.glob("runs/*/result.json"))


@pytest.mark.parametrize("frozen", [True, False])
def test_freeze_bn_holds_through_training_and_validation(train, clean, frozen):
    run = train(
        clean, "deepall", backbone="resnet18", weights="none", image_size=32, epochs=2, batch_size=24, freeze_bn=frozen
    )
    weights = read_checkpoint(run.folder / "last.pt")["weights"]
    assert all(not value.any() for name, value in weights.items() if name.endswith("running_mean")) == frozen


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_folding_frozen_batch_norms_gives_torchvisions_outputs_and_gradients(name):
    torch.manual_seed(0)
    stock = torchvision.models.get_model(name).double().eval()
    for layer in stock.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1)
    stock.layer2[0].bn1 = nn.GroupNorm(2, 128).double()  # as a method might
    folded = deepcopy(stock)
    use_folding(folded)
    x = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    gradients = [torch.autograd.grad(it(x).square().sum(), list(it.parameters())) for it in (folded, stock)]
    torch.testing.assert_close(*gradients)
