"""The functions that configs call to give their network its size and scales."""

import math
from collections.abc import Sequence

from afpe_monai.encodings.factory import SCALED_ENCODINGS
from afpe_monai.encodings.scales import Scales, thick_slice_scales
from afpe_monai.errors import InputError
from afpe_monai.networks.patches import per_axis


def default_scales(encoding: str, coordinates: str, normalized: Scales, physical: Scales) -> Scales | None:
    """A bundle's scales for AFPE. Other encodings get their own default, which only exists for 0–1 units."""
    if coordinates == "physical":
        return physical if encoding in SCALED_ENCODINGS else None
    return normalized if encoding == "afpe" else None


def apply_scale_rule(scales: Scales | None, anisotropy: float, coordinates: str) -> Scales | None:
    """Replace the name of a rule for thick slices by its scales, and pass any other scales through."""
    if not isinstance(scales, str) or any(character.isdigit() for character in scales):
        return scales
    numbers = thick_slice_scales(scales, anisotropy)
    if coordinates == "physical":
        raise InputError(f"The rule {scales!r} is for normalized coordinates. Give lengths, such as '20 mm'.")
    return numbers


def thinned_size(image_size: int | Sequence[int], anisotropy: int) -> list[int]:
    """A volume's size once only every `anisotropy`-th slice is left."""
    *plane, slices = per_axis("image_size", image_size, 3)
    return [*plane, math.ceil(slices / anisotropy)]
