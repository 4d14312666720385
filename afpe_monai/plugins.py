"""Classes from outside the package, named as MONAI's `_target_` names them."""

from collections.abc import Iterable
from pydoc import locate
from typing import Any

from afpe_monai.errors import InputError, unknown_name


def find_class(what: str, path: object, base: type, built_in: Iterable[str]) -> Any:
    """The subclass of `base` at `module.Class`. A `path` without a dot is a mistyped `built_in` name."""
    if not isinstance(path, str) or "." not in path:
        raise unknown_name(what, path, built_in)
    found = locate(path)
    if found is None:
        raise InputError(
            f"Cannot import the {what} {path}. Install its module, or add its folder to PYTHONPATH."
        )
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"The {what} {path} must be a subclass of {base.__name__}.")
    return found
