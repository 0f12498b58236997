"""The installed command: `domaingen train_er ...` is `python train_er.py ...`."""

import argparse
import os
import sys

from domaingen.options import BASELINES, DISENT, ER

COMMANDS = (ER, DISENT, BASELINES, "predict", "adapt", "checkpoints", "datasets", "report", "simulation", "sweep")


def main() -> None:
    parser = argparse.ArgumentParser(prog="domaingen", description="Domain generalization. Each command has --help.")
    parser.add_argument("command", choices=COMMANDS, type=lambda name: name.replace("-", "_"))
    script = parser.parse_args(sys.argv[1:2]).command
    os.execv(sys.executable, [sys.executable, "-P", "-m", f"domaingen.{script}", *sys.argv[2:]])


if __name__ == "__main__":
    main()
