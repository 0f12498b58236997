"""Command lines. Nothing slow is imported here, so that a script can answer --help before it imports PyTorch."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from domaingen.errors import UserError
from domaingen.options import ABOUT, ANY, BASELINES, DISENT, ER, NEURAL, OWN_SETTINGS, Flags, flag

INSTALLED = Path(__file__).with_name(f"{ER}.py").exists()  # the wheel carries the scripts inside the package


def command_parser(description: str | None, **settings: Any) -> argparse.ArgumentParser:
    """Every command starts here."""
    # Huge pages spare a CPU most of its page faults. PyTorch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False, **settings)


def add_options(parser: Any, names: Iterable[str], **overrides: Any) -> None:
    for name in names:
        argument = ABOUT[name]["argument"] if name in ABOUT else OWN_SETTINGS[name].argument
        parser.add_argument(flag(name), **(argument | overrides))


def trainer_parser(script: str, description: str | None) -> argparse.ArgumentParser:
    epilog = "Defaults follow the method, the dataset and the backbone: see docs/options.md."
    parser = command_parser(description, epilog=epilog, argument_default=argparse.SUPPRESS)
    if script == BASELINES:
        parser.add_argument("--method", required=True, help="Train this one. With it, --help shows own settings too.")
    if script == DISENT:
        variants = ("final", "latent", "finetune")
        parser.add_argument("--variant", choices=variants, help="Train this variant. The default is latent.")
    scopes = {*ANY, *NEURAL, script}
    add_options(parser, [name for name, about in ABOUT.items() if scopes.intersection(about["scope"])])
    add_options(parser.add_argument_group("methods' own settings"), OWN_SETTINGS)
    return parser


def answer_early(script: str, description: str | None) -> None:
    """Answers --help and most mistakes at once. A method's own settings are known only after the slow imports."""
    parser = trainer_parser(script, description)
    asks_about_a_method = "--method" in sys.argv and "--help" in sys.argv
    if not asks_about_a_method:
        parser.parse_known_args()


def flags_of(script: str, arguments: argparse.Namespace) -> Flags:
    flags = vars(arguments)
    if script == ER:
        flags["method"] = "er"
    if script == DISENT:
        flags["method"] = f"disent_{flags.pop('variant', 'latent')}"
    return flags


def parse_flags(script: str, description: str | None, argv: Sequence[str] | None = None) -> Flags:
    return flags_of(script, trainer_parser(script, description).parse_args(argv))


def parse_keywords(script: str, keywords: dict[str, Any]) -> Flags:
    """Checks a Python call's keywords as the command line's flags are checked, but raises instead of exiting."""

    def refuse(message: str) -> NoReturn:
        raise UserError(message)

    for name in keywords:
        if name not in (*ABOUT, *OWN_SETTINGS, "method", "variant"):
            refuse(f"there is no setting '{name}'. The settings are the flags that {script}.py --help lists.")
    parser = trainer_parser(script, None)
    parser.error = refuse  # type: ignore[method-assign]
    given = {name: value for name, value in keywords.items() if value is not None}
    return flags_of(script, parser.parse_args(as_arguments(given)))


def program(script: str) -> list[str]:
    """The words that start a script, as its user would type them."""
    if INSTALLED:
        return ["domaingen", script]
    interpreter = "bash" if script == "sweep" else "python"
    file = "run_all.sh" if script == "sweep" else f"{script}.py"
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
    in_order = {name: flags[name] for name in (*ABOUT, *OWN_SETTINGS) if name in flags}
    return shlex.join(words + as_arguments(in_order))


def as_arguments(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *map(str, value)]
        elif str(value).startswith("-"):  # argparse would take it for a flag
            words.append(f"{flag(name)}={value}")
        else:
            words += [flag(name), str(value)]
    return words
