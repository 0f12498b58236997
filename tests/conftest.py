import os

import pytest
import torch
from helpers import NEURAL_METHODS, write_folder
from hypothesis import settings

import experiment

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's cache or the network, in this process or in the commands that it starts."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home), TORCH_HOME=str(home), HF_HOME=str(home), HF_HUB_OFFLINE="1")
    os.environ.update(MPLCONFIGDIR=str(home / "matplotlib"))
    for name in ("SEEDS", "TARGETS"):
        os.environ.pop(name, None)
    torch.set_num_threads(min(2, torch.get_num_threads()))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    return home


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
        return experiment.train(usual | flags)

    return run
