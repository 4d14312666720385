"""Fitting a model's preprocessing, once, to its training cases."""

from collections.abc import Mapping
from typing import Any

from afpe_monai.data.cases import Cohort
from afpe_monai.data.intensity import choose_intensity
from afpe_monai.data.resolution import choose_pixel_size

HU_WINDOW = [-160, 240]


def fit_preprocessing(kind: str, cohort: Cohort, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Decide each preprocessing setting that says "auto".

    Args:
        kind: What the bundle reads, as for `LoadScand`.
        cohort: Only its training split is looked at.
        settings: The config's top-level settings.

    Returns:
        Plain JSON values, to be stored in place of those settings.
    """
    fitted = {"window": HU_WINDOW, "colour": False, "slice_axis": None}
    chosen: dict[str, Any] = {name: value for name, value in fitted.items() if settings.get(name) == "auto"}
    if "auto" in str(settings.get("intensity")):
        chosen["intensity"] = choose_intensity(settings["intensity"], cohort) if kind == "volume" else "as_is"
    if settings.get("pixel_size") == "auto":
        chosen["pixel_size"] = choose_pixel_size("auto", cohort, settings.get("spacing"))
    return chosen
