"""The ways to state scales: as numbers, as correlation lengths, or by a rule for thick slices."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

from afpe_monai.errors import InputError, unknown_name

Scales = float | Sequence[float] | str | Sequence[str]

# The paper states the first rule; its authors' released script applies the second.
THICK_SLICE_RULES = {"times_anisotropy": 1, "over_anisotropy": -1}
THICK_SLICE_BASE = 0.5

_UNITS = {
    "um": ("mm", 1e-3),
    "mm": ("mm", 1.0),
    "cm": ("mm", 10.0),
    "m": ("mm", 1e3),
    "ms": ("s", 1e-3),
    "s": ("s", 1.0),
}
_LENGTH = re.compile(rf"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*({'|'.join(_UNITS)})\s*", re.IGNORECASE)


def check_scales(scales: object, axes: int) -> tuple[float, ...]:
    """One positive, finite number per axis; a single number serves every axis."""
    scales = scales.tolist() if hasattr(scales, "tolist") else scales
    values: Sequence[Any] = scales if isinstance(scales, list | tuple) else [scales] * axes
    if len(values) != axes:
        raise InputError(
            f"Got {len(values)} scales for {axes} axes. Give one per axis, or one number for all."
        )
    for value in values:
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise InputError(f"Scales must be positive, finite numbers; got {scales!r}.")
    return tuple(float(value) for value in values)


def thick_slice_scales(rule: str, anisotropy: float) -> tuple[float, float, float]:
    """Scales for a volume whose last axis is `anisotropy` times coarser than the other two."""
    if rule not in THICK_SLICE_RULES:
        raise unknown_name("scale rule", rule, THICK_SLICE_RULES)
    return THICK_SLICE_BASE, THICK_SLICE_BASE, THICK_SLICE_BASE * anisotropy ** THICK_SLICE_RULES[rule]


def correlation_length(scale: float) -> float:
    """The distance at which expected similarity falls to exp(−1/2). The function is its own inverse."""
    return 1 / (2 * math.pi * scale)


def states_lengths(scales: object) -> bool:
    """Whether `scales` is text such as "20 mm, 0.2 s" rather than numbers."""
    items = scales if isinstance(scales, list | tuple) else [scales]
    return any(isinstance(item, str) for item in items)


def scales_from_lengths(lengths: Scales, units: Sequence[str] | None = None) -> tuple[float, ...]:
    """Turn correlation lengths such as "20 mm, 20 mm, 0.2 s" into scales per mm and per second.

    With `units`, one per axis, each length goes to the next axis of its own kind, so the time may stand
    anywhere in the list, and a single length serves all axes of its kind.
    """
    text = ", ".join(map(str, lengths)) if isinstance(lengths, list | tuple) else str(lengths)
    parsed = [_parse_length(part, text) for part in text.split(",")]
    if units is None:
        return tuple(scale for _, scale in parsed)
    by_unit = {}
    for unit in ("mm", "s"):
        given, wanted = [scale for kind, scale in parsed if kind == unit], units.count(unit)
        by_unit[unit] = given * wanted if len(given) == 1 and wanted else given
        if len(by_unit[unit]) != wanted:
            raise InputError(f"The scales {text!r} do not fit axes in {', '.join(units)}. Give one per axis.")
    return tuple(by_unit[unit].pop(0) for unit in units)


def _parse_length(part: str, text: str) -> tuple[str, float]:
    match = _LENGTH.fullmatch(part)
    if not match or not 0 < float(match[1]) < math.inf:
        raise InputError(
            f"Cannot read the scales {text!r}. Give numbers, as in [0.5,0.5,2], or positive lengths, "
            "as in '20 mm, 20 mm, 0.2 s'."
        )
    unit, factor = _UNITS[match[2].lower()]
    return unit, correlation_length(float(match[1]) * factor)
