"""The command line of sweep.py and run_all.sh. It needs no installed package."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from domaingen.cli import add_options, command_parser
from domaingen.options import ABOUT, OWN_SETTINGS, SEED, Flags
from domaingen.sweeps.suites import FIGURE_1, SUITES


def passed_on() -> list[str]:
    return [name for name in (*ABOUT, *OWN_SETTINGS) if name not in ("target", "seed", "jobs")]


def sweep_parser(description: str | None) -> argparse.ArgumentParser:
    suites = [f"  {name:22}{suite.about}" for name, suite in SUITES.items()]
    parser = command_parser(description, epilog="\n".join(["suites:", *suites, f"  {FIGURE_1:22}ER, Figure 1"]))
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE")
    add("--seeds", "--seed", nargs="+", type=SEED, help="Run these seeds, as SEEDS does. The default is the paper's.")
    add("--targets", "--target", nargs="+", help="Test on these domains, as TARGETS does. The default is each in turn.")
    add("--methods", nargs="+", help="Run these methods, with the suite's settings.")
    add_options(parser, ["jobs"])
    add("--dry-run", action="store_true", help="Print the commands and stop.")
    add("--slurm", action="store_true", help="Submit the runs as Slurm job arrays, with the SBATCH_* variables.")
    add("--slurm-task", type=Path, help=argparse.SUPPRESS)
    group = parser.add_argument_group("passed to each run that uses them")
    add_options(group, passed_on(), required=False, default=argparse.SUPPRESS)
    return parser


def parse_arguments(description: str | None, argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, Flags]:
    """The sweep's own arguments, and the flags for every run."""
    parser = sweep_parser(description)
    arguments = parser.parse_intermixed_args(sys.argv[1:] if argv is None else argv)
    for name in ("seeds", "targets"):
        text = os.environ.get(name.upper(), "").strip()
        if text and getattr(arguments, name) is None:
            try:
                words = shlex.split(text)
            except ValueError as error:
                parser.error(f"{name.upper()}: {error}. Quote names as in a shell, or use --{name}.")
            setattr(arguments, name, getattr(parser.parse_args([f"--{name}", *words]), name))
    return arguments, {name: value for name, value in vars(arguments).items() if name in passed_on()}
