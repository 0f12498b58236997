"""What every method, neural or not, says about itself."""

from collections.abc import Sequence
from typing import ClassVar

from domaingen.data.domains import Benchmark, Dataset
from domaingen.errors import UserError
from domaingen.options import ABOUT, ANY, Flags, Options

Presets = Sequence[tuple[set[str], Options]]  # the first row whose traits a run has gives its settings

METHODS: dict[str, type["Algorithm"]] = {}  # every subclass that has a name of its own


class Algorithm:
    """The named classes that a method inherits from are its baselines: it has their network, budget and presets."""

    name: ClassVar[str]
    in_print: ClassVar[str]  # its name in a paper, where that is not its class's
    scopes: ClassVar[tuple[str, ...]] = ANY
    uses: ClassVar[tuple[str, ...]] = ()  # its options, beside those of its scopes
    presets: ClassVar[Presets] = ((set(), Options()),)
    recipe_for_own_images: ClassVar[str] = "paper"

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    @classmethod
    def title(cls) -> str:
        return vars(cls).get("in_print", cls.__name__)

    @classmethod
    def baselines(cls) -> list[str]:
        return [vars(parent)["name"] for parent in reversed(cls.__mro__[1:]) if "name" in vars(parent)]

    @classmethod
    def option_names(cls) -> list[str]:
        return [name for name, about in ABOUT.items() if name in cls.uses or about["scope"][0] in cls.scopes]

    @classmethod
    def papers_backbone(cls, benchmark: Benchmark, images_are_small: bool) -> str:
        return Options.backbone

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        """What this method changes in the preset of any recipe."""
        return preset

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options, sources: list[str]) -> None:
        """Raises for a job that cannot be done, before any image is decoded."""


def find_method(name: str) -> type[Algorithm]:
    if name not in METHODS:
        raise UserError(f"there is no method '{name}'. Choose from: {', '.join(METHODS)}")
    return METHODS[name]
