"""--recipe auto: short DeepAll runs on the sources choose the network, and which invariances it keeps.

Validation shows what a candidate cannot see. A held-out source shows what travels.
"""

from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from io import StringIO
from math import ceil
from typing import NamedTuple

import numpy as np

from domaingen.algorithm import find_method
from domaingen.data.domains import Dataset
from domaingen.data.images import sample_sizes
from domaingen.errors import UserError
from domaingen.hardware import gflops, pick_device
from domaingen.options import NAMED_WEIGHTS, NO_TARGET, Flags, Options
from domaingen.presets import IMAGE_TEXT, SMALL_SIDE, FindBackbone, backbone_of
from domaingen.runs import resolve_for
from domaingen.selection import Planning, Search, Trial, best_of

JUDGE = "deepall"  # all methods share its choice
BLIND = 10.0  # a candidate this many points behind on validation has lost a cue
TIE = 1.0  # within this many points the earlier candidate wins
SOLVED = 98.0  # at this score no other is tried
SEES_ENOUGH = 95.0  # below this on validation, larger images are tried

FROZEN_TRIAL: Flags = {"max_images": 200}
TUNED_TRIAL: Flags = {"max_images": 1000, "steps": 200}
SCRATCH_TRIAL: Flags = {"max_images": 5000, "steps": 250}
SCRATCH_EPOCHS, SCRATCH_STEPS = 30, (600, 2500)
FAST_HEAD: Flags = {"lr": 1e-3}  # it strays further from the class names
KEEP_COLOUR: Flags = {"random_conv": 0.0, "amplitude_mix": 0.0, "augment": False}


class Candidate(NamedTuple):
    about: str
    flags: Flags
    trial: Flags  # what shortens it
    is_last_resort: bool = False


def top(trials: list[Trial]) -> float:
    return max((trial.score for trial in trials), default=0.0)


def from_scratch(shapes_vary: bool, side: int) -> list[list[Candidate]]:
    """From the most invariant to the least."""
    plain = KEEP_COLOUR | {"backbone": "plain_cnn"}
    small = {
        "a small CNN that sees shape alone": {"backbone": "modern_cnn"},
        "a small CNN that sees colour and polarity": KEEP_COLOUR | {"backbone": "colour_cnn"},
        "a small CNN that sees brightness too": plain,
        "a small CNN that sees position too": KEEP_COLOUR | {"backbone": "cnn", "shift_scale": 0.0},
    }
    if shapes_vary:
        small["a small CNN that sees the aspect ratio too"] = plain | {"pad": True}
    groups = [[Candidate(about, flags, SCRATCH_TRIAL) for about, flags in small.items()]]
    for size, batch_size in ((64, 8), (128, 4), (256, 2)):
        if side > 0.6 * size:  # zooming would blur the detail that these are for
            flags = plain | {"image_size": min(side, size), "batch_size": batch_size, "shift_scale": 0.0}
            groups.append([Candidate(f"a small CNN at {min(side, size)} pixels", flags, SCRATCH_TRIAL, True)])
    return groups


def pretrained(backbone: Flags, shapes_vary: bool, fine_tune: bool) -> list[list[Candidate]]:
    name, frozen, tuned = backbone["backbone"], backbone | {"frozen": True}, backbone | {"frozen": False}
    views = {f"frozen {name}": frozen}
    if shapes_vary:
        views[f"frozen {name}, keeping the aspect ratio"] = frozen | {"pad": True}
    heads = {"": Flags(), ", with a faster head": FAST_HEAD} if backbone["anchored"] else {"": Flags()}
    groups = [
        [Candidate(view + head, flags | heads[head], FROZEN_TRIAL) for head in heads] for view, flags in views.items()
    ]
    if fine_tune:
        plain = tuned | KEEP_COLOUR | {"pad": shapes_vary}
        groups.append(
            [
                Candidate(f"fine-tuned {name}, with flips and colour changes", tuned, TUNED_TRIAL),
                Candidate(f"fine-tuned {name}, on unchanged images", plain, TUNED_TRIAL),
            ]
        )
    return groups


@dataclass(frozen=True)
class Auto:
    search: Search  # its flags are the user's, with JUDGE as the method
    dataset: Dataset
    find_backbone: FindBackbone
    say: Callable[[str], None]

    def options(self, flags: Flags) -> Options:
        """The user's flags bind every candidate."""
        with redirect_stderr(StringIO()):
            return resolve_for(flags | self.search.flags, self.dataset, self.find_backbone)[0]

    def groups(self) -> list[list[Candidate]]:
        """The candidates that the user's flags allow, in the order in which they are tried."""
        given, sources = self.search.flags, self.search.sources
        side = self.dataset.side_of(sources)
        ratios = [width / height for width, height in sample_sizes(self.dataset.paths_of(sources))] or [1]
        shapes_vary = bool(np.quantile(ratios, 0.9) > 1.1 * np.quantile(ratios, 0.1))
        name = given.get("backbone", IMAGE_TEXT)
        if given.get("weights", "pretrained") not in ("pretrained", "none"):
            name = backbone_of(find_method(JUDGE), given | {"frozen": True}, self.dataset.benchmark, side)
        backbone = {"backbone": name, "anchored": bool(self.find_backbone(name).describe)}
        on_gpu = pick_device(given.get("device", Options.device)).type == "cuda"

        small = self.allowed(from_scratch(shapes_vary, side), is_pretrained=False)
        large = self.allowed(pretrained(backbone, shapes_vary, on_gpu), is_pretrained=True)
        if not (small or large):
            large = self.allowed(pretrained(backbone, shapes_vary, fine_tune=True), is_pretrained=True)
        # Pretraining is the better bet, unless a cheap network can show on a held-out source that it travels as well.
        return small[:1] + large + small[1:] if side <= SMALL_SIDE and len(sources) > 1 else large + small

    def allowed(self, groups: list[list[Candidate]], is_pretrained: bool) -> list[list[Candidate]]:
        given, seen = self.search.flags, set[Options]()

        def is_allowed(candidate: Candidate) -> bool:
            try:
                options = self.options(candidate.flags)
            except UserError:
                return False
            as_meant = options.frozen == candidate.flags.get("frozen", False)
            if options in seen or not as_meant or (options.weights != "none") != is_pretrained:
                return False
            seen.add(options)
            return True

        def bound(candidate: Candidate) -> Candidate:
            free = {name: value for name, value in candidate.flags.items() if name not in given}
            if all(given.get(name, value) == value for name, value in candidate.flags.items()):
                return candidate._replace(flags=free)
            about = ", ".join(f"{name} {value}" for name, value in free.items())
            return candidate._replace(flags=free, about=f"your flags{about and ' and '}{about}")

        kept = ([bound(candidate) for candidate in group if is_allowed(candidate)] for group in groups)
        return [group for group in kept if group]

    def trial_flags(self, candidate: Candidate) -> Flags:
        given = self.search.flags
        return candidate.flags | {name: min(most, given.get(name) or most) for name, most in candidate.trial.items()}

    def final_flags(self, candidate: Candidate) -> Flags:
        options = self.options(candidate.flags)
        length_is_set = {"steps", "epochs"} & set(self.search.flags) or "quick" in self.dataset.benchmark.traits
        if options.weights != "none" or length_is_set:
            return candidate.flags
        steps = SCRATCH_EPOCHS * ceil(max(self.sizes(options.max_images, self.search.sources)) / options.batch_size)
        return candidate.flags | {"steps": int(np.clip(steps, *SCRATCH_STEPS))}

    def sizes(self, at_most: int | None, domains: list[str]) -> list[int]:
        return [len(self.dataset.domains[name].sample(at_most).classes) for name in domains]

    def work(self, flags: Flags, domains: list[str]) -> str:
        """What one run costs, roughly."""
        options = self.options(flags)
        backbone, images = self.find_backbone(options.backbone), sum(self.sizes(options.max_images, domains))
        passes, work = images, f"features of {images:,} images, computed once"
        if not options.frozen:
            length = f"{options.steps:,} steps" if options.steps else f"{options.epochs} epochs"
            per_step = options.batch_size * len(self.search.sources)
            passes, work = 4 * (options.steps * per_step if options.steps else images * (options.epochs or 1)), length
        cost = passes * backbone.gflop * (options.image_size / backbone.image_size) ** 2
        minutes = ceil(cost / gflops(pick_device(options.device)) / 60)
        download = f"; downloads {backbone.download}" if backbone.download and options.weights in NAMED_WEIGHTS else ""
        return work + (f", about {minutes} min" if cost else "") + download

    def announce(self, groups: list[list[Candidate]]) -> None:
        sources, target = self.search.sources, self.search.flags["target"]
        domains = sources if target == NO_TARGET else [*sources, target]
        plan = (f"\n  {it.about}: {self.work(self.final_flags(it), domains)}" for group in groups for it in group)
        self.say(
            f"auto, for target {target}: short trials on {', '.join(sources)} try these in turn, until one is good "
            f"enough. The run that follows would take:{''.join(plan)}"
        )

    def choose(self) -> Planning[tuple[list[Trial], Trial, Flags, str]]:
        """All trials; the chosen one; the final run's flags; and why."""
        self.announce(groups := self.groups() or [[Candidate("your flags", {}, {})]])
        candidate_of = {repr(self.trial_flags(candidate)): candidate for group in groups for candidate in group}
        flags = {name: value for name, value in self.search.flags.items() if name != "epochs"}
        if not self.options({}).val_fraction:  # the final run may do without validation, but the trials cannot
            flags["val_fraction"] = Options.val_fraction
        search = replace(self.search, flags=flags, may_score_on_training=True)
        seeing, travelling = list[Trial](), list[Trial]()

        def finalists() -> Planning[list[Trial]]:
            """Those that have lost no cue, as held-out sources score them."""
            points = [trial.point for trial in seeing if not trial.error and trial.score >= top(seeing) - BLIND]
            new = [point for point in points if point not in [trial.point for trial in travelling]]
            if new and len(search.sources) > 1:
                travelling.extend((yield from search.on_held_out_sources(new)))
            travelled = [trial for trial in travelling if trial.point in points and not trial.error]
            return travelled or seeing

        for group in groups:
            if group[0].is_last_resort and top(seeing) >= SEES_ENOUGH:
                break
            tried = yield from search.on_validation(list(map(self.trial_flags, group)))
            seeing += tried
            if top(tried) >= SOLVED and top((yield from finalists())) >= SOLVED:
                break
        best = best_of((yield from finalists()), TIE)
        lines = (
            f"\n  {candidate_of[repr(trial.point)].about}: "
            + (f"failed: {trial.error}" if trial.error else f"{trial.score:.1f}% on {trial.scored_on}")
            for trial in seeing + travelling
        )
        chosen = candidate_of[repr(best.point)]
        why = f"auto chose {chosen.about}, the first within {TIE:g} point of the best on {best.scored_on}:"
        return seeing + travelling, best, self.final_flags(chosen), why + "".join(lines)
