"""Checking settings against settings.json. MONAI passes any value through, so `--amp false` would be true."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, validators

from afpe_monai.bundle.references import is_computed
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import read_json

SCHEMA = read_json(Path(__file__).with_suffix(".json"))
SETTINGS: dict[str, dict[str, Any]] = SCHEMA["properties"]


def settings_with(keyword: str, *values: Any) -> tuple[str, ...]:
    """The settings whose schema has `keyword`, with one of `values` if any are given."""
    return tuple(
        name
        for name, schema in SETTINGS.items()
        if keyword in schema and (not values or schema[keyword] in values)
    )


PATHS = settings_with("format", "path")
COLUMNS = settings_with("format", "columns")
# These change where and how fast a run goes, but not what it is.
INCIDENTAL = settings_with("x-resume", "free")


def check_values(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name in SETTINGS and not is_computed(value):
            check_value(name, value)


def check_value(name: str, value: Any) -> None:
    """Check a value that no parser will see, so that an expression is wrong too."""
    _check(name, value, SETTINGS[name])


def check_as(definition: str, **values: Any) -> None:
    """Check values that are no settings, such as a command's options, against one of the schema's `$defs`."""
    for name, value in values.items():
        _check(name, value, SCHEMA["$defs"][definition])


def why_idle(name: str, config: Mapping[str, Any]) -> str | None:
    """Why the other settings leave `name` without effect, if they do."""
    condition = SETTINGS.get(name, {}).get("x-applies", {})
    stated = {other: value for other, value in config.items() if not is_computed(value)}
    return None if _VALIDATOR.evolve(schema=condition).is_valid(stated) else condition["description"]


def expand(schema: Mapping[str, Any]) -> dict[str, Any]:
    """`schema` with the definition that it refers to."""
    return {**SCHEMA["$defs"].get(schema.get("$ref", "").removeprefix("#/$defs/"), {}), **schema}


def _check(name: str, value: Any, schema: Mapping[str, Any]) -> None:
    if not _VALIDATOR.evolve(schema=schema).is_valid(value):
        schema = expand(schema)
        if "enum" in schema:
            raise unknown_name(name, value, filter(None, schema["enum"]))
        raise InputError(f"{name} must be {schema['title']}; got {value!r}.")


# These three import late, so that a command which needs no torch can check its options without it.
def _is_encoding(name: Any) -> bool:
    from afpe_monai.encodings.factory import find_encoding

    return bool(find_encoding(name))


def _is_task(kind: Any) -> bool:
    from afpe_monai.tasks import find_task

    return kind is None or bool(find_task(kind))


def _is_available(device: Any) -> bool:
    import torch

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {device!r} is not available here. Use --device cpu.") from error
    return True


def _is_rising(pair: Any) -> bool:
    return pair[0] < pair[1]


_FORMATS = FormatChecker(())
_FORMATS.checks("device")(_is_available)
_FORMATS.checks("encoding")(_is_encoding)
_FORMATS.checks("task")(_is_task)
_FORMATS.checks("rising", raises=(TypeError, LookupError))(_is_rising)
# As the command line gives them: 2.0 is no count, inf no number, and `1,2` is a tuple.
_TYPES = Draft202012Validator.TYPE_CHECKER.redefine_many(
    {
        "integer": lambda _, value: type(value) is int,
        "number": lambda _, value: type(value) in (int, float) and math.isfinite(value),
        "array": lambda _, value: isinstance(value, list | tuple),
    }
)
_VALIDATOR = validators.extend(Draft202012Validator, type_checker=_TYPES)(SCHEMA, format_checker=_FORMATS)
