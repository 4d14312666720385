"""Which runs a study consists of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afpe_monai.encodings import ENCODINGS
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.experiments.recipe import Recipe, refuse_reserved
from afpe_monai.files import read_json
from afpe_monai.workflow.settings import POSITIVE, check_values, is_computed

Variants = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Cell:
    """One entry of a study's table. `None` leaves the data set or the anisotropy to the recipe."""

    variant: str
    dataset: str | None
    anisotropy: int | None

    @property
    def condition(self) -> dict[str, Any]:
        settings = {"dataset": self.dataset, "anisotropy": self.anisotropy}
        return {name: value for name, value in settings.items() if value is not None}

    def run_name(self, seed: int) -> str:
        """The name of a run's folder, which is the same on any file system."""
        parts = [self.variant, self.dataset, self.anisotropy and f"a{self.anisotropy}", f"seed{seed}"]
        return "_".join(re.sub(r"[^\w.]+", "-", part).strip("-.").lower() for part in parts if part)


def list_variants(
    recipe: Recipe,
    encodings: Sequence[str] = (),
    temperatures: Sequence[float] = (),
    ifpe_scales: Sequence[float] = (),
    file: Path | None = None,
) -> Variants:
    """The rows of a study, each with its overrides. If nothing is asked for, they are the six encodings."""
    swept = {"spe": ("temperature", temperatures), "ifpe": ("scales", ifpe_scales)}
    asked = [*encodings, *(encoding for encoding, (_, values) in swept.items() if values)]
    if asked or not file:
        refuse_reserved(recipe.settings, ["encoding"])
    variants: Variants = {}
    for encoding in asked if asked or file else ENCODINGS:
        if encoding not in ENCODINGS:
            raise unknown_name("encoding", encoding, ENCODINGS)
        overrides = {"encoding": encoding} | _own_scales(recipe, encoding)
        setting, values = swept.get(encoding, ("", ()))
        for value in values:
            if not POSITIVE.accepts(value):
                raise InputError(f"The {setting} of {encoding} must be {POSITIVE.expects}; got {value!r}.")
            variants[f"{encoding} {value:g}"] = overrides | {setting: value}
        if not values:
            variants[encoding] = overrides
    for name, overrides in (_read_variants(file) if file else {}).items():
        if name in variants:
            raise InputError(f"{file} names a variant {name!r}, as the other options do. Rename it.")
        variants[name] = overrides
    return variants


def list_cells(
    variants: Variants, datasets: Sequence[str | None], anisotropies: Sequence[int | None]
) -> list[Cell]:
    for anisotropy in anisotropies:
        check_values({"anisotropy": anisotropy})
    return [
        Cell(variant, dataset, anisotropy)
        for dataset in dict.fromkeys(datasets or [None])
        for anisotropy in dict.fromkeys(anisotropies or [None])
        for variant in variants
    ]


def _own_scales(recipe: Recipe, encoding: str) -> dict[str, Any]:
    """Scales that a recipe states are AFPE's. The other encodings keep the bundle's default."""
    default = read_json(recipe.bundle.config("train"))["scales"]
    if encoding == "afpe" or is_computed(recipe.changes.get("scales", default)):
        return {}
    return {"scales": default if is_computed(default) else None}


def _read_variants(file: Path) -> Variants:
    variants = read_json(file)
    if not (isinstance(variants, dict) and variants and all(isinstance(v, dict) for v in variants.values())):
        raise InputError(f'{file} must map names to settings, as in {{"learned": {{"learn_scales": true}}}}.')
    for overrides in variants.values():
        refuse_reserved(overrides)
    return variants
