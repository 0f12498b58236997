"""Rebuilds a network from its checkpoint. As a command, it copies a sweep's checkpoint into one self-contained file.

python checkpoints.py runs/RUN/best.pt model.pt
"""

from pathlib import Path

from domaingen.cli import command_parser

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="a run's best.pt, or its folder")
    parser.add_argument("copy", type=Path, help="the file to write")
    arguments = parser.parse_args()

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from domaingen.errors import UserError, clear_errors
from domaingen.networks.saving import read_checkpoint, write_checkpoint
from domaingen.options import MAX_IMAGE_SIZE
from models import Classifier, Head, Spec

DISCARDED_VALUES = 70_000_000  # a backbone is built with layers that it then drops: AlexNet's are the largest


def checkpoint_of(path: str | Path) -> Path:
    return Path(path, "best.pt") if Path(path).is_dir() else Path(path)


def load_network(path: str | Path) -> Classifier:
    """The network in evaluation mode, on the CPU. Fields that format 1 lacks take the defaults of `Spec`."""
    content = read_checkpoint(path := checkpoint_of(path))
    try:
        spec = Spec(**content["spec"] | {"head": Head(**content["spec"]["head"])})
        if max(spec.image_size, *spec.input_shape[1:], 0) > MAX_IMAGE_SIZE:
            raise ValueError("its images are too large")
        storages = {
            value.untyped_storage().data_ptr(): value.untyped_storage() for value in content["weights"].values()
        }
        with at_most(sum(map(len, storages.values())) // 2 + DISCARDED_VALUES):
            network = Classifier(spec)
        network.load_state_dict(content["weights"])
        network.precision = content["precision"]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: its weights do not fit its description ({error!s:.200})") from error
    return network.eval()


@contextmanager
def at_most(values: int) -> Iterator[None]:
    """Stops a description that asks for more than its file holds, before the layers' memory is touched."""

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal values
        if (values := values - parameter.numel()) < 0:
            raise ValueError("it asks for layers that it does not hold")

    with register_module_parameter_registration_hook(count):
        yield


if __name__ == "__main__":
    with clear_errors():
        source = checkpoint_of(arguments.checkpoint)
        if arguments.copy.exists() and not arguments.copy.samefile(source):
            raise UserError(f"{arguments.copy} exists. Remove it, or give another name.")
        write_checkpoint(arguments.copy, read_checkpoint(source))
