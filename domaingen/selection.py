"""Choosing a run's settings from the sources alone: --recipe auto, and then --search."""

import random
from dataclasses import replace

from domaingen.auto import choose_candidate
from domaingen.data.domains import Dataset
from domaingen.data.tasks import load_task
from domaingen.errors import UserError, held_notes, note_once
from domaingen.method import Method, find_method
from domaingen.options import DOMAINBED, Flags, Options, Range, Space, flag, value_of
from domaingen.presets import recipe_of, resolve
from domaingen.runs import Choice, config_of
from domaingen.trials import HELD_OUT, RunMany, Trial, Trials, as_rows, best_of

DEFAULT_TRIALS = 12
DOMAINBED_TRIALS = 20
DOMAINBED_RANGES: Space = {
    "lr": Range(1e-5, 10**-3.5),
    "weight_decay": Range(1e-6, 1e-2),
    "batch_size": Range(8, 45),
    "feature_dropout": [0.0, 0.1, 0.5],
}
DOMAIN_NET_RANGES = DOMAINBED_RANGES | {"batch_size": Range(8, 32)}


def needs_trials(flags: Flags, dataset: Dataset) -> bool:
    is_neural = issubclass(find_method(flags["method"]), Method)
    return is_neural and (flags.get("search", False) or recipe_of(flags, dataset.benchmark) == "auto")


def refuse_before_trials(flags: Flags, dataset: Dataset) -> None:
    """Whatever is wrong with the settings or the images is said now, and not after hours of trials."""
    if not needs_trials(flags, dataset):
        return
    with held_notes():  # the run itself will give them
        options = resolve(flags, dataset)
        config_of(options, dataset.name)
        load_task(dataset, replace(options, image_size=Options.image_size, interpolation="bilinear", pad=False))


def choose(flags: Flags, dataset: Dataset, run_many: RunMany, on_gpu: bool) -> Choice:
    """First the recipe, which all methods share; then the method's own settings."""
    choice = Choice()
    if not needs_trials(flags, dataset):
        return choice
    if recipe_of(flags, dataset.benchmark) == "auto":
        choice = choose_candidate(flags, dataset, run_many, on_gpu)
    if flags.get("search"):
        trials, best = search(Trials(flags | choice.flags, dataset, run_many))
        settings = " ".join(f"{flag(name)} {value}" for name, value in best.point.items())
        reason = f"--search chose {settings}: the best of {len(trials)}, with {best.score:.2f}% on {best.scored_on}"
        choice = Choice(
            choice.flags | best.point,
            [*choice.reasons, reason],
            choice.trials + as_rows(trials, best),
            search_size=len(trials),
            candidate=choice.candidate,
            held_out_acc=best.score if best.scored_on == HELD_OUT else choice.held_out_acc,
        )
    for reason in choice.reasons:
        note_once(f"for target {flags['target']}, {reason}")
    return choice


def search(trials: Trials) -> tuple[list[Trial], Trial]:
    """All the trials, and the best."""
    method = find_method(trials.flags["method"])
    assert issubclass(method, Method)
    preset = trials.options
    if method.stages and not preset.trials:
        return search_by_stages(method, trials)

    is_domainbed = preset.recipe == DOMAINBED
    shared = Method.ranges
    own = method.ranges | {name: setting.search for name, setting in method.own_settings().items() if setting.search}
    if is_domainbed:
        shared = DOMAIN_NET_RANGES if trials.dataset.name == "domain_net" else DOMAINBED_RANGES
        own |= shared | method.domainbed_ranges
    free = {}
    for name, span in own.items():
        is_switched_off = not value_of(preset, name) and name not in shared
        if name not in trials.flags and not is_switched_off:
            free[name] = span
    count = preset.trials or (DOMAINBED_TRIALS if is_domainbed else DEFAULT_TRIALS)
    # Holding a source out must leave the two that a domain loss needs. Baselines follow the same rule.
    folds = trials.held_out_sources() if len(trials.sources) > 2 and not is_domainbed else []
    tried = trials.run(random_points(free, preset, count, trials.seed), folds or trials.validation())
    return tried, best_of(tried)


def search_by_stages(method: type[Method], trials: Trials) -> tuple[list[Trial], Trial]:
    searched = {name for stage in method.stages for name in stage[0]}
    if searched & trials.flags.keys():
        names = " and ".join(map(flag, sorted(searched)))
        raise UserError(f"--search chooses {names} itself: leave them out, or add --trials")
    tried = []
    best_point: Flags = {}
    for number, points in enumerate(method.stages, 1):
        stage = trials.run([best_point | point for point in points], trials.validation())
        stage = [trial._replace(stage=number) for trial in stage]
        tried += stage
        best = best_of(stage)
        best_point = best.point
    return tried, best


def random_points(space: Space, preset: Options, count: int, seed: int = 0) -> list[Flags]:
    """The preset, then random draws. A method and its baseline draw the same values for the options that they share."""
    first = {name: value_of(preset, name) for name in space}
    points = [first]
    for number in range(seed * count + 1, (seed + 1) * count):
        points.append({name: draw(space[name], first[name], random.Random(f"{name} {number}")) for name in space})
    return points


def draw(span: Range | list[float], usual: float, rng: random.Random) -> float:
    if not isinstance(span, Range):
        return rng.choice(span)
    value = span.low * (span.high / span.low) ** rng.random()
    if span.relative:
        value *= usual
    return round(value) if isinstance(usual, int) else float(f"{value:.2g}")
