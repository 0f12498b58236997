import os

os.environ["HF_HUB_OFFLINE"] = "1"  # these are read on import
os.environ["HF_HUB_CACHE"] = os.path.join(os.path.dirname(__file__), "no-such-cache")
from dataclasses import replace

import pytest
import torch
from helpers import NEURAL_METHODS, write_folder
from hypothesis import settings

import experiment
from domaingen.errors import already_noted
from domaingen.networks.backbones import BACKBONES
from domaingen.networks.network import shared_backbone

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's cache or the network, in this process or in the commands that it starts."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home), TORCH_HOME=str(home), HF_HOME=str(home))
    os.environ.update(MPLCONFIGDIR=str(home / "matplotlib"))
    for name in ("SEEDS", "TARGETS"):
        os.environ.pop(name, None)
    torch.set_num_threads(min(2, torch.get_num_threads()))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    return home


@pytest.fixture(autouse=True)
def nothing_noted():
    already_noted.clear()


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """A folder that tests only read."""
    return write_folder(tmp_path_factory.mktemp("data") / "digits")


@pytest.fixture
def folder(tmp_path):
    """The same, for a test to change."""
    return write_folder(tmp_path / "digits")


@pytest.fixture
def train(tmp_path, isolated):
    """Trains in this process. Short by default, on the target `post`."""

    def run(dataset, method="er", **flags):
        usual = {"method": method, "dataset": str(dataset), "target": "post", "device": "cpu", "out": tmp_path / "runs"}
        usual |= {"cache_dir": isolated / "domaingen", "data_dir": tmp_path / "data"}
        if method in NEURAL_METHODS:
            usual |= {"recipe": "paper", "batch_size": 8, "precision": "fp32"} | (
                {} if "epochs" in flags else {"steps": 6}
            )
        return experiment.run_command(usual | flags)

    return run


@pytest.fixture
def image_text(monkeypatch):
    """In place of SigLIP 2: its features are the mean colour, and it knows the names of three colours."""

    def embed(names, *_):
        return torch.tensor([[float(name == colour) for colour in ("red", "green", "blue")] for name in names])

    def build(shape):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), 3

    def load(backbone, shape, weights):
        layers, width = build(shape)
        layers[0].load_state_dict({"weight": torch.eye(3).view(3, 3, 1, 1), "bias": torch.zeros(3)})
        return layers, width

    small = {"image_size": 8, "size_for_small_images": 8}
    stand_in = replace(BACKBONES["siglip2"], build=build, load=load, text_embeddings=embed, **small)
    monkeypatch.setitem(BACKBONES, "siglip2", stand_in)
    monkeypatch.setitem(BACKBONES, "siglip2+dinov2", replace(stand_in, name="siglip2+dinov2"))
    yield
    shared_backbone.cache_clear()
