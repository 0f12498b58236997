"""One run of any method: it joins the datasets and the networks to the training code."""

from functools import partial
from pathlib import Path

from checkpoints import load_network
from datasets import open_dataset
from domaingen.errors import clear_errors
from domaingen.networks.network import Network
from domaingen.options import Flags, Options
from domaingen.training.algorithm import find_method
from domaingen.training.classical import Classical, fit_classical
from domaingen.training.fit import fit
from domaingen.training.method import Method
from domaingen.training.runs import Run, Scores, execute, prepare_run
from domaingen.training.search import two_stage_search
from models import find_backbone


def train(flags: Flags) -> Run:
    """Trains, resumes or finds the run that these flags describe."""
    if flags.get("search"):
        return two_stage_search(flags | {"search": False}, train)
    method = find_method(flags["method"])
    dataset = open_dataset(flags["dataset"], flags.get("data_dir", Options.data_dir), flags.get("seed", Options.seed))

    def fit_method(run: Run) -> Scores:
        if issubclass(method, Classical):
            return fit_classical(run, method)
        assert issubclass(method, Method)
        if not method.starts_from:
            return fit(run, method)
        own = set(method.uses) - set(find_method(method.starts_from).uses)
        earlier = train({name: flags[name] for name in flags if name not in own} | {"method": method.starts_from})
        return fit(run, method, partial(copy_encoder, earlier.folder / "best.pt"))

    return execute(prepare_run(flags, dataset, find_backbone), fit_method)


def copy_encoder(checkpoint: Path, network: Network) -> None:
    trained = load_network(checkpoint)
    network.backbone.load_state_dict(trained.backbone.state_dict())
    network.neck.load_state_dict(trained.neck.state_dict())


def run_trainer(flags: Flags) -> None:
    with clear_errors():
        print(train(flags).summary())
