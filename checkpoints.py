"""Rebuilds a network from its checkpoint. As a command, it copies a sweep's checkpoint into one self-contained file.

python checkpoints.py runs/RUN/best.pt model.pt
"""

from pathlib import Path

from domaingen.cli import command_parser

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="Copy this best.pt, or the one in this run's folder.")
    parser.add_argument("copy", type=Path, help="Write this file.")
    arguments = parser.parse_args()

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from domaingen.errors import UserError, clear_errors
from domaingen.networks.familiarity import SourceSummary
from domaingen.networks.network import Network, Problem
from domaingen.networks.saving import read_checkpoint, write_checkpoint
from domaingen.options import MAX_IMAGE_SIZE, with_flags
from models import Classifier, Head, Spec

DISCARDED_VALUES = 70_000_000  # a backbone is built with layers that it then drops: AlexNet's are the largest
TRAINING_COPIES = 20  # a method builds further heads and networks, which its checkpoint does not hold


def checkpoint_path(path: str | Path) -> Path:
    return Path(path, "best.pt") if Path(path).is_dir() else Path(path)


def load_network(path: str | Path) -> Network:
    """The network in evaluation mode, on the CPU. Fields that older formats lack take the defaults of `Spec`."""
    path = checkpoint_path(path)
    content = read_checkpoint(path)
    try:
        spec = Spec(**content["spec"] | {"head": Head(**content["spec"]["head"])})
        if max(spec.image_size, *spec.input_shape[1:], 0) > MAX_IMAGE_SIZE:
            raise ValueError("its images are too large")
        storages = [value.untyped_storage() for value in content["weights"].values()]
        values = sum({storage.data_ptr(): len(storage) for storage in storages}.values()) // 2
        if "method" in content:
            with at_most(TRAINING_COPIES * values + DISCARDED_VALUES):
                network = built_by_its_method(content["method"], path)
            network.spec = spec
        else:
            with at_most(values + DISCARDED_VALUES):
                network = Classifier(spec)
        network.load_state_dict(content["weights"])
        network.precision = content["precision"]
        if "summary" in content:
            network.summary = SourceSummary(**content["summary"])
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: its weights do not fit its description ({error!s:.200})") from error
    return network.eval()


def built_by_its_method(about: dict[str, Any], path: Path) -> Network:
    """For a network to which its method has added layers."""
    import train_baselines as train_baselines  # slow to import; it brings in all the methods
    from domaingen.method import METHODS, Method

    method = METHODS.get(about["name"])
    if not (method and issubclass(method, Method)):
        raise UserError(f"{path} has layers of the method '{about['name']}'. Open it where that method is defined.")
    options = replace(with_flags(method.defaults(), about["settings"]), weights="none")
    problem = Problem(about["classes"], about["input_shape"], about["domain_sizes"], about["viewer"])
    return method(options, problem).network.whole_copy()


@contextmanager
def at_most(values: int) -> Iterator[None]:
    """Stops a description that asks for more than its file holds, before the layers' memory is touched."""

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal values
        values -= parameter.numel()
        if values < 0:
            raise ValueError("it asks for layers that it does not hold")

    with register_module_parameter_registration_hook(count):
        yield


if __name__ == "__main__":
    with clear_errors():
        source = checkpoint_path(arguments.checkpoint)
        if arguments.copy.exists() and not arguments.copy.samefile(source):
            raise UserError(f"{arguments.copy} exists. Remove it, or give another name.")
        write_checkpoint(arguments.copy, read_checkpoint(source))
