"""Command lines. Nothing slow is imported here, so that a script can answer --help before it imports PyTorch."""

import argparse
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from domaingen.options import ABOUT, ANY, BASELINES, DISENT, ER, NEURAL, Flags, flag

INSTALLED = Path(__file__).with_name(f"{ER}.py").exists()  # the wheel carries the scripts inside the package


def command_parser(description: str | None, **settings: Any) -> argparse.ArgumentParser:
    """Every command starts here."""
    # Huge pages spare a CPU most of its page faults. PyTorch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False, **settings)


def add_options(parser: Any, names: Iterable[str], **overrides: Any) -> None:
    for name in names:
        parser.add_argument(flag(name), **{**ABOUT[name]["argument"], **overrides})


def parse_flags(script: str, description: str | None, argv: Sequence[str] | None = None) -> Flags:
    """A trainer's flags."""
    epilog = "Defaults follow the method, the dataset and the backbone: see docs/options.md."
    parser = command_parser(description, epilog=epilog, argument_default=argparse.SUPPRESS)
    if script == BASELINES:
        parser.add_argument("--method", required=True, help="one of those above")
    if script == DISENT:
        parser.add_argument("--variant", choices=("final", "latent", "finetune"), help="(default: latent)")
    add_options(parser, [name for name, about in ABOUT.items() if {*ANY, *NEURAL, script} & set(about["scope"])])
    flags = vars(parser.parse_args(argv))
    if script == DISENT:
        flags["method"] = f"disent_{flags.pop('variant', 'latent')}"
    return {"method": "er", **flags}


def program(script: str) -> list[str]:
    """The words that start a script, as its user would type them."""
    if INSTALLED:
        return ["domaingen", script]
    interpreter, file = ("bash", "run_all.sh") if script == "sweep" else ("python", f"{script}.py")
    checkout = Path(__file__).resolve().parents[1]
    return [interpreter, file if Path.cwd() == checkout else str(checkout / file)]


def command_line(flags: Flags) -> str:
    """The shell command that `parse_flags` would turn into these flags."""
    method = flags["method"]
    if method == "er":
        words = program(ER)
    elif method.startswith("disent_"):
        words = [*program(DISENT), "--variant", method.removeprefix("disent_")]
    else:
        words = [*program(BASELINES), "--method", method]
    return shlex.join(words + as_arguments(flags))


def as_arguments(flags: Flags) -> list[str]:
    words = []
    for name in filter(flags.__contains__, ABOUT):
        value = flags[name]
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *map(str, value)]
        else:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return words
