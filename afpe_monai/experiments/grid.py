"""Which runs a study consists of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.settings import check_as, check_values
from afpe_monai.bundle.syntax import is_computed, reachable
from afpe_monai.encodings import ENCODINGS
from afpe_monai.errors import InputError
from afpe_monai.experiments.recipe import Recipe, refuse_reserved
from afpe_monai.files import read_json
from afpe_monai.networks import unet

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

    def run_name(self, seed: int, fold: int | None = None) -> str:
        """The name of a run's folder, which is the same on any file system."""
        parts = [self.variant, self.dataset, self.anisotropy and f"a{self.anisotropy}", f"seed{seed}"]
        parts += [] if fold is None else [f"fold{fold}"]
        return "_".join(re.sub(r"[^\w.]+", "-", part).strip("-.").lower() for part in parts if part)


def list_variants(
    recipe: Recipe,
    encodings: Sequence[str] = (),
    temperatures: Sequence[float] = (),
    ifpe_scales: Sequence[float] = (),
    files: Sequence[Path] = (),
) -> Variants:
    """The rows of a study, each with its overrides. If nothing is asked for, they are the encodings."""
    swept = {"spe": ("temperature", temperatures), "ifpe": ("scales", ifpe_scales)}
    asked = [*encodings, *(encoding for encoding, (_, values) in swept.items() if values)]
    config = recipe.resolve({}).items
    name = str(config["encoding"])
    if "encoding" not in reachable(config, ["network_def"]):
        name = str(config["network_def"].get("_target_", "network")).rpartition(".")[2]
        if asked:
            raise InputError(f"{name} has no encoding. For a row of it beside the encodings, use --variants.")
        if not files:
            return {name: {}}
    # An overlay is there to be compared with something: the recipe as it stands.
    only_overlays = not asked and files and all(map(_is_overlay, map(read_json, files)))
    variants: Variants = {name: {}} if only_overlays else {}
    if asked or not files:
        refuse_reserved(recipe.settings, ["encoding"])
    every = unet.ENCODINGS if recipe.bundle.task.is_dense else ENCODINGS
    for encoding in asked if asked or files else every:
        check_values({"encoding": encoding})
        overrides = {"encoding": encoding} | (
            {} if recipe.bundle.task.is_dense else _own_scales(recipe, encoding)
        )
        setting, values = swept.get(encoding, ("", ()))
        for value in values:
            check_as("positive", **{f"The {setting} of {encoding}": value})
            variants[f"{encoding} {value:g}"] = overrides | {setting: value}
        if not values:
            variants[encoding] = overrides
    for file in files:
        for name, overrides in _read_variants(file).items():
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
    default = resolve(recipe.bundle).items["scales"]
    if encoding == "afpe" or is_computed(recipe.changes.get("scales", default)):
        return {}
    return {"scales": default if is_computed(default) else None}


def _is_overlay(content: Any) -> bool:
    """Whether a file holds settings and parts of a config, and not named sets of them."""
    return isinstance(content, dict) and any(
        not isinstance(value, dict) or "_target_" in value for value in content.values()
    )


def _read_variants(file: Path) -> Variants:
    variants = {file.stem: content} if _is_overlay(content := read_json(file)) else content
    if not (isinstance(variants, dict) and variants and all(isinstance(v, dict) for v in variants.values())):
        raise InputError(f'{file} must map names to settings, as in {{"learned": {{"learn_scales": true}}}}.')
    for overrides in variants.values():
        refuse_reserved(overrides)
    return variants
