"""Which scales a search may try."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from afpe_monai.encodings.scales import states_lengths
from afpe_monai.errors import InputError
from afpe_monai.experiments.recipe import Checker, Setup
from afpe_monai.networks.positions import name_axes

PAPER_RANGE = (0.1, 2.0)


@dataclass(frozen=True)
class Space:
    """The name of the scale that each axis takes, tied axes sharing one, and the range of each name."""

    names: Sequence[str]
    ranges: Mapping[str, Sequence[float]]
    log: bool

    def per_axis(self, scales: Mapping[str, float]) -> list[float]:
        return [scales[name] for name in self.names]


def find_space(checker: Checker, low: Any, high: Any, log: bool) -> tuple[Space, Setup]:
    """The space between two values of `scales`, and the recipe's setup at the first."""
    ends = [default if end is None else end for end, default in zip((low, high), PAPER_RANGE, strict=True)]
    first, second = (checker.check({"scales": end}) for end in ends)
    config = first.config
    if first.scales is None or second.scales is None or config["learn_scales"]:
        raise InputError("tune searches the fixed scales of 'afpe' or 'ifpe'. Leave out what changes that.")
    if config["coordinates"] == "physical" and (low is None or high is None):
        raise InputError("With physical coordinates, give a range such as --low '5 mm' --high '100 mm'.")
    if states_lengths(ends[0]) != states_lengths(ends[1]):
        raise InputError("Give --low and --high alike: both as numbers, or both as lengths.")

    axes = name_axes(len(first.scales), config["network_def"].get("axes"))
    tied = range(len(axes)) if config["encoding"] == "ifpe" else config["tied_axes"]
    if not all(axis in range(len(axes)) for axis in tied):
        raise InputError(f"tied_axes {list(tied)} must lie between 0 and {len(axes) - 1}.")
    joint = "=".join(name for axis, name in enumerate(axes) if axis in tied)
    names = [joint if axis in tied else name for axis, name in enumerate(axes)]
    ranges: dict[str, list[float]] = {}
    for name, *bounds in zip(names, first.scales, second.scales, strict=True):
        bounds = sorted(map(tidy, bounds))  # the longer of two lengths is the smaller scale
        if ranges.setdefault(name, bounds) != bounds:
            raise InputError(f"The tied axes {name} need the same range. To untie them, add --tied_axes [].")
    if all(least == most for least, most in ranges.values()):
        raise InputError("--low and --high are equal, so there is nothing to search.")
    return Space(names, ranges, log), first


def tidy(scale: float) -> float:
    """Four digits, which is finer than any score can tell apart."""
    return float(f"{scale:.4g}")
