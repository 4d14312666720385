"""Warnings that stay short, however many files they hold for."""

import logging
from collections.abc import Hashable, Sequence

logger = logging.getLogger(__name__)

_NAMED_FILES = 3
_given: set[tuple[str, Hashable]] = set()


def warn_once(message: str, *values: object, scope: Hashable = None) -> None:
    """Log `message`, unless this process has done so for `scope` already, with whatever values."""
    if (message, scope) not in _given:
        _given.add((message, scope))
        logger.warning(message, *values)


def name_a_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED_FILES]) + ", and more" * (len(names) > _NAMED_FILES)
