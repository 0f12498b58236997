"""Runs suites over their targets and seeds, then reports. Started again, it does only what is missing.

bash run_all.sh demo                             a suite
bash run_all.sh --dataset FOLDER_OR_CSV          DeepAll, Basic-Adv and ER on your own images
bash run_all.sh digits_dg --dataset FOLDER       a suite's methods on your own images
SEEDS="0 1" bash run_all.sh pacs_resnet18 --epochs 30
bash run_all.sh                                  every suite that this machine has the data and the hardware for
bash run_all.sh test                             the tests
"""

from domaingen.sweeps.suites import parse_arguments, sweep_parser

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    sweep_parser(__doc__).parse_known_intermixed_args()

import argparse
import shlex
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from datasets import BENCHMARKS, is_missing
from domaingen.cli import INSTALLED, command_line, program
from domaingen.errors import UserError, clear_errors, note
from domaingen.estimate import announce_time
from domaingen.hardware import pick_device
from domaingen.method import find_method
from domaingen.options import NO_TARGET, Flags, Options
from domaingen.runs import Job, Outcome
from domaingen.selection import choose, needs_trials, refuse_before_trials
from domaingen.sweeps.local import Workers, job_key
from domaingen.sweeps.slurm import nodes_have_gpus, run_on_slurm, run_slurm_task
from domaingen.sweeps.suites import FIGURE_1, SUITES, Suite, folder_suite
from domaingen.trials import RunMany
from experiment import dataset_of, run_job
from report import report
from simulation import simulate

THIS_SCRIPT = [sys.executable, "-P", "-m", "domaingen.sweep"] if INSTALLED else [sys.executable, __file__]


def sweep(arguments: argparse.Namespace, flags: Flags) -> None:
    out = flags.get("out", Options.out)
    names = arguments.suites
    if not names and "dataset" in flags:
        suites = [folder_suite(flags["dataset"])]
    else:
        names = names or default_suites(flags, has_gpus(arguments, flags))
        suites = [look_up(name) for name in names if name != FIGURE_1]
    suites = [part for suite in suites for part in by_dataset(suite, arguments, flags)]
    by_command = {command_line(run): run for suite in suites for run in list_runs(suite, arguments, flags)}
    if suites and not by_command:
        raise UserError("these suites have no runs with those --sources")

    if arguments.dry_run:
        figure = [shlex.join([*program("simulation"), "--out", str(out)])] if FIGURE_1 in names else []
        print("\n".join([*by_command, *figure]))
        return
    if FIGURE_1 in names:
        print(simulate(out))
    if not by_command:
        return

    on_gpu = has_gpus(arguments, flags)
    commands = [(run, dataset_of(run)) for run in by_command.values()]
    if any(needs_trials(*command) for command in commands):
        announce_time(commands, on_gpu)
    with Workers(run_job, dataset_of, arguments.jobs, in_this_process=False) as workers:
        run_many: RunMany = workers.run_many
        if arguments.slurm:
            run_many = partial(run_on_slurm, out=out, at_a_time=arguments.jobs, worker=[*THIS_SCRIPT, "--slurm-task"])
        jobs, errors = choose_all(by_command, run_many, on_gpu)
        outcomes = dict(zip(jobs, run_many(list(jobs.values())), strict=True)) if jobs else {}

    finished = {Path(outcome.folder).name for outcome in outcomes.values() if outcome.folder}
    if finished:
        print(report([out], out / "report", show=finished))
    errors |= {command: outcome.error for command, outcome in outcomes.items() if outcome.error}
    if errors:
        failures = "".join(f"\n{command}\n  {error}" for command, error in errors.items())
        raise UserError(f"{len(errors)} of {len(by_command)} run(s) failed:{failures}")


class NotYetRun(Exception):
    """A choice has come to trials whose outcomes are not known yet."""


def choose_all(runs: dict[str, Flags], run_many: RunMany, on_gpu: bool) -> tuple[dict[str, Job], dict[str, str]]:
    """The job of each command, or its error.

    The trials of all commands run together. So each choice goes as far as the known outcomes take it; then the trials
    that any of them lacks run as one batch, and the choices start again.
    """
    jobs: dict[str, Job] = {}
    errors: dict[str, str] = {}
    known: dict[str, Outcome] = {}
    wanted: dict[str, Job] = {}

    def look_up_trials(trials: list[Job]) -> list[Outcome]:
        unknown = {job_key(trial): trial for trial in trials if job_key(trial) not in known}
        if unknown:
            wanted.update(unknown)
            raise NotYetRun
        return [known[job_key(trial)] for trial in trials]

    while len(jobs) + len(errors) < len(runs):
        for command, flags in runs.items():
            if command in jobs or command in errors:
                continue
            try:
                if not known:
                    refuse_before_trials(flags, dataset_of(flags))
                choice = choose(flags, dataset_of(flags), look_up_trials, on_gpu)
                jobs[command] = Job(flags, choice, shares_backbone=True)
            except NotYetRun:
                pass
            except UserError as error:
                errors[command] = str(error)
        if wanted:
            known.update(zip(wanted, run_many(list(wanted.values())), strict=True))
            wanted.clear()
    return {command: jobs[command] for command in runs if command in jobs}, errors


def has_gpus(arguments: argparse.Namespace, flags: Flags) -> bool:
    device = flags.get("device", Options.device)
    return nodes_have_gpus(device) if arguments.slurm else pick_device(device).type == "cuda"


def default_suites(flags: Flags, on_gpu: bool) -> list[str]:
    """What this machine can run. It prints a plan, with the command for each suite that it leaves out."""
    chosen = [FIGURE_1]
    note("plan:")
    for name, suite in SUITES.items():
        line = f"  {name:22}{suite.about}"
        if not present_datasets(suite, flags):
            note(f"{line}. Left out (no data): bash run_all.sh {name}")
        elif suite.needs_gpu and not on_gpu:
            note(f"{line}. Left out (no GPU): bash run_all.sh {name}")
        else:
            note(line)
            chosen.append(name)
    note(f"  {FIGURE_1:22}ER, Figure 1")
    return chosen


def look_up(name: str) -> Suite:
    if name in SUITES:
        return SUITES[name]
    if name in BENCHMARKS or Path(name).exists():
        return folder_suite(name)
    raise UserError(f"'{name}' is neither a folder nor a suite. Choose from: {', '.join([*SUITES, FIGURE_1])}")


def present_datasets(suite: Suite, flags: Flags) -> list[str]:
    data_dir = flags.get("data_dir", Options.data_dir)
    return [name for name in (suite.dataset, *suite.more_datasets) if not is_missing(name, data_dir)]


def by_dataset(suite: Suite, arguments: argparse.Namespace, flags: Flags) -> list[Suite]:
    """A suite for each of its datasets that is present. If none is, the first is downloaded, as for any suite."""
    if not suite.more_datasets or "dataset" in flags:
        return [suite]
    names = present_datasets(suite, flags) or [suite.dataset]
    absent = [name for name in (suite.dataset, *suite.more_datasets) if name not in names]
    if absent:
        note(f"note: leaving out {', '.join(absent)}, which --data-dir lacks. See: python datasets.py download NAME")
    if len(names) > 1 and (arguments.targets or "sources" in flags):
        raise UserError(f"--targets and --sources name one dataset's domains: add --dataset, from {', '.join(names)}")
    return [replace(suite, dataset=name) for name in names]


def list_runs(suite: Suite, arguments: argparse.Namespace, flags: Flags) -> list[Flags]:
    """They come seed by seed, so that a sweep that is cut short still has whole tables."""
    dataset = flags.get("dataset", suite.dataset)
    if arguments.dry_run and is_missing(dataset, flags.get("data_dir", Options.data_dir)):
        domains = list(BENCHMARKS[dataset].domains)  # a dry run downloads nothing
    else:
        domains = list(dataset_of(flags | {"dataset": dataset}).domains)

    if arguments.targets:
        targets = arguments.targets
    elif len(domains) == 1:
        targets = [NO_TARGET]
    else:
        targets = list(suite.targets) or [name for name in domains if name not in flags.get("sources", ())]

    rows = list(suite.rows)
    source_count = len(flags.get("sources", ())) or len(domains) - (targets != [NO_TARGET])
    if arguments.methods:
        rows = [row for method in arguments.methods for row in rows_for(method, suite)]
    elif suite.is_for_any_data and source_count < 2:
        note("note: running deepall alone, because the other methods need two sources beside the target")
        rows = rows[:1]

    runs = []
    for seed in arguments.seeds or range(suite.seeds):
        for row in rows:
            used = ["method", *find_method(row["method"]).option_names()]
            settings = {name: value for name, value in (row | flags).items() if name in used}
            runs += [{"dataset": dataset, "target": target, "seed": seed} | settings for target in targets]
    return runs


def rows_for(method: str, suite: Suite) -> list[Flags]:
    """A method that the suite lacks takes the settings of its nearest baseline there, or else of the first row."""
    lineage = [method, *reversed(find_method(method).baselines())]
    for name in lineage:
        rows = [row | {"method": method} for row in suite.rows if row["method"] == name]
        if rows:
            return rows
    return [suite.rows[0] | {"method": method}]


if __name__ == "__main__":
    with clear_errors():
        given_arguments, given_flags = parse_arguments(__doc__)
        if given_arguments.slurm_task:
            run_slurm_task(given_arguments.slurm_task, run_job)
        sweep(given_arguments, given_flags)
