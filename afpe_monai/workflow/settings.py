"""What each setting may hold. MONAI passes any value through, so `--amp false` would count as true."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from afpe_monai.data.cases import SPLITS
from afpe_monai.encodings import ENCODINGS
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.networks.positions import COORDINATES

PATHS = ("bundle_root", "dataset_dir", "output_dir", "manifest", "mask")
# Saved with the weights, so changing one of these for a trained network could only mislead.
FIXED_BY_WEIGHTS = ("encoding", "coordinates", "scales", "temperature", "patch_size")
# These change where and how fast a run goes, but not what it is.
INCIDENTAL = ("amp", "device", "download", "download_url", "num_workers")


class Rule(NamedTuple):
    expects: str
    accepts: Callable[[Any], bool]

    def check(self, **values: Any) -> None:
        for name, value in values.items():
            if not self.accepts(value):
                raise InputError(f"{name} must be {self.expects}; got {value!r}.")

    def or_none(self) -> "Rule":
        return Rule(f"{self.expects}, or None", lambda value: value is None or self.accepts(value))

    def or_several(self) -> "Rule":
        def accepts(value: Any) -> bool:
            return all(map(self.accepts, value if isinstance(value, list | tuple) else [value]))

        return Rule(f"{self.expects} or a list of them", accepts)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_range(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(map(_is_number, value)) and value[0] < value[1]


FLAG = Rule("True or False, with a capital", lambda value: isinstance(value, bool))
COUNT = Rule("a whole number above 0", lambda value: type(value) is int and value > 0)
INDEX = Rule("a whole number from 0", lambda value: type(value) is int and 0 <= value < 2**32)
POSITIVE = Rule("a number above 0", lambda value: _is_number(value) and value > 0)
NOT_NEGATIVE = Rule("a number from 0", lambda value: _is_number(value) and value >= 0)

RULES = {
    **dict.fromkeys(("amp", "download", "learn_scales", "overwrite", "report", "resume"), FLAG),
    **dict.fromkeys(("anisotropy", "batch_size", "epochs", "max_slice_step", "val_interval"), COUNT),
    **dict.fromkeys(
        ("clips", "frames", "image_size", "phantoms", "resamples", "samples_at_once", "stride"), COUNT
    ),
    **dict.fromkeys(("num_workers", "seed", "split_seed"), INDEX),
    **dict.fromkeys(("learning_rate", "scale_learning_rate", "temperature"), POSITIVE),
    **dict.fromkeys(("average_epochs", "weight_decay"), NOT_NEGATIVE),
    **dict.fromkeys(("frame_rate", "max_grad_norm", "widest_mm"), POSITIVE.or_none()),
    "labels": COUNT.or_several().or_none(),
    "patch_size": COUNT.or_several(),
    "spacing": POSITIVE.or_several().or_none(),
    "tied_axes": Rule("a list of axes, as in [0,1]", lambda value: isinstance(value, list | tuple)),
    "train_tokens": COUNT.or_none(),
    "window": Rule("two rising numbers, as in [-160,240]", _is_range),
}
CHOICES: dict[str, Sequence[str]] = {
    "encoding": ENCODINGS,
    "coordinates": COORDINATES,
    "split": (*SPLITS, "all"),
}


def check_values(config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        if is_computed(value):
            continue
        if name in RULES:
            RULES[name].check(**{name: value})
        if name in CHOICES and value not in CHOICES[name]:
            raise unknown_name(name, value, CHOICES[name])
        if name == "device":
            _check_device(value)


def is_computed(value: Any) -> bool:
    """Whether `value` is an expression or a reference, which MONAI's parser has yet to resolve."""
    return isinstance(value, str) and value.startswith(("$", "@"))


def _check_device(device: Any) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {device!r} is not available here. Use --device cpu.") from error
