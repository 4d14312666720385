"""The syntax of MONAI's configs: what refers to what, and how users' text is kept from being run."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def is_computed(value: Any) -> bool:
    """Whether `value` is an expression or a reference, which MONAI's parser has yet to resolve."""
    return isinstance(value, str) and value.startswith(("$", "@"))


def referred_to(value: Any) -> list[str]:
    """The top-level items that `value` refers to, in order."""
    return list(dict.fromkeys(re.findall(r"@(\w+)", json.dumps(value, default=str))))


def reachable(config: Mapping[str, Any], roots: Iterable[str]) -> list[str]:
    """Those of `roots` that `config` has, and all the items that they need."""
    found = [name for name in roots if name in config]
    for name in found:
        found += [other for other in referred_to(config[name]) if other in config and other not in found]
    return found


def as_plain_text(text: str) -> str:
    """Shield a user's text from MONAI's parser, to which a leading $, @ or % is an instruction."""
    return f" {text}" if text.startswith(("$", "@", "%")) else text


def as_json(value: Any) -> Any:
    """A config that may have been parsed, as it would be written: `@a#b` for `@a::b`, and absolute paths."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if is_computed(value):
        return re.sub(r"@[\w:]+", lambda match: match[0].replace("::", "#"), value)
    if isinstance(value, str | int | float | None):
        return value
    return str(value.absolute() if isinstance(value, Path) else value)
