"""From what a user asked for to the job that the sources choose."""

from collections.abc import Callable
from dataclasses import replace

from domaingen.algorithm import find_method
from domaingen.auto import JUDGE, Auto
from domaingen.data.domains import Dataset
from domaingen.data.tasks import load_task
from domaingen.errors import UserError
from domaingen.method import Method
from domaingen.options import Flags, Options, flag
from domaingen.presets import FindBackbone, recipe_of
from domaingen.runs import as_asked, config_of, resolve_for
from domaingen.selection import Planning, Search, Trial, as_rows


def choose_job(
    flags: Flags, dataset: Dataset, find_backbone: FindBackbone, say: Callable[[str], None]
) -> Planning[Flags]:
    """First the recipe, which all methods share; then the method's own settings."""
    method = find_method(flags["method"])
    if not issubclass(method, Method):
        return flags
    is_auto, is_searched = recipe_of(method, flags, dataset.benchmark) == "auto", flags.get("search", False)
    if "trials" in flags and not is_searched:
        raise UserError("--trials is the size of a search: add --search")
    if not (is_auto or is_searched):
        return flags
    options, sources = resolve_for(flags, dataset, find_backbone)
    flags = {name: value for name, value in flags.items() if name in ("method", "role", *method.option_names())}
    # Bad input is refused now, and not after the trials.
    load_task(dataset, replace(options, image_size=Options.image_size, interpolation="bilinear"), sources)
    asked = as_asked(flags, config_of(options, dataset.name))
    chosen, trials, winners, why = Flags(), list[Trial](), list[Trial](), list[str]()
    if is_auto:
        shared = {name: value for name, value in flags.items() if name in find_method(JUDGE).option_names()}
        shared |= {"method": JUDGE, "recipe": "auto", "target": options.target}
        auto = Auto(Search(shared, sources, options.balance), dataset, find_backbone, say)
        trials, best, found, reason = yield from auto.choose()
        chosen = {name: value for name, value in found.items() if name in method.option_names()}
        if method.pooled and "batch_size" in chosen:
            chosen["batch_size"] *= len(sources)
        winners.append(best)
        why.append(reason)
    if is_searched:
        preset = resolve_for(flags | chosen, dataset, find_backbone)[0]
        tried, best = yield from method.search(Search(flags | chosen, sources, options.balance), preset)
        chosen, trials, asked["search"] = chosen | best.point, trials + tried, len(tried)
        settings = " ".join(f"{flag(name)} {value}" for name, value in best.point.items())
        winners.append(best)
        why.append(f"--search chose {settings}: the best of {len(tried)}, with {best.score:.2f}% on {best.scored_on}")
    for reason in why:
        say(f"for target {options.target}, {reason}")
    caution = next((it.caution for it in reversed(winners) if it.caution != 1), 1.0)
    choice = {"asked": asked, "chosen": chosen, "why": why, "trials": as_rows(trials, *winners), "caution": caution}
    return flags | chosen | {"choice": choice}
