"""The commands' entry points. Each parses its flags before anything slow is imported."""

import argparse
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from config import BENCHMARKS, COUNT, SCRIPTS, Flags, Options, add_options, parse_flags, script_of
from messages import clear_errors

if TYPE_CHECKING:
    from runs import Run

COMMANDS = (*SCRIPTS, "predict", "datasets", "report", "simulation", "sweep")


def sibling(module: str) -> str:
    """A module's name, in the checkout or in the installed package."""
    return f"{__package__}.{module}" if __package__ else module


def train(flags: Flags) -> "Run":
    run: Run = import_module(sibling(script_of(flags["method"]))).train(flags)
    return run


@contextmanager
def command() -> Iterator[None]:
    # Huge pages spare a CPU most of its page faults. PyTorch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]  # for any file name
    with clear_errors():
        yield


def command_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)


def trainer_main(script: str, description: str | None) -> NoReturn:
    flags = parse_flags(script, description)
    with command():
        print(train(flags).summary())
    sys.exit()


def predict_main(description: str | None) -> NoReturn:
    parser = command_parser(description)
    parser.add_argument("checkpoint", type=Path, help="a run's best.pt, or its folder")
    parser.add_argument("inputs", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--top-k", type=COUNT, default=1, help="add label_2, confidence_2 and so on (default: 1)")
    parser.add_argument("--features", type=Path, metavar="FILE.npy", help="save a row of features per row of CSV")
    parser.add_argument("--batch-size", type=COUNT, help="(default: by device and image size)")
    add_options(parser, ["device"], default="auto")
    arguments = parser.parse_args()
    with command():
        from predict import write_predictions

        write_predictions(**vars(arguments))
    sys.exit()


def datasets_main(description: str | None) -> NoReturn:
    parser = command_parser(description)
    parser.add_argument("action", choices=("check", "download"))
    parser.add_argument("dataset", metavar="NAME_OR_FOLDER", help=f"a folder, or one of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--url", help="download: a zip or tar archive to use instead of the usual links")
    for name in ("data_dir", "cache_dir", "out"):
        add_options(parser, [name], default=getattr(Options, name))
    arguments = parser.parse_args()
    with command():
        if arguments.action == "download":
            from downloads import download

            print(download(arguments.dataset, arguments.data_dir, arguments.url))
        else:
            from inspection import check

            check(arguments.dataset, arguments.data_dir, arguments.cache_dir, arguments.out)
    sys.exit()


def main() -> None:
    """The installed command: `domaingen train_er ...` is `python train_er.py ...`."""
    parser = argparse.ArgumentParser(prog="domaingen", description="Domain generalization. Each command has --help.")
    parser.add_argument("command", choices=COMMANDS, type=lambda name: name.replace("-", "_"))
    script = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"domaingen {script}"]
    runpy.run_module(sibling(script), run_name="__main__")
