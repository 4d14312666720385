"""Collecting all that is wrong with a data set: problems for one error, and caveats for the report."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import ParamSpec

from afpe_monai.data.cases import Cohort
from afpe_monai.errors import InputError, list_problems

logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")
_caveats: ContextVar[list[str]] = ContextVar("caveats")


def caveat(text: str, detail: str = "") -> None:
    """Warn, and keep `text` for the report. Paths, patients and advice belong in `detail`."""
    logger.warning("%s %s", text, detail)
    _caveats.get([]).append(text)


def refuse_unused(reason: str, **settings: object) -> None:
    """Refuse those of `settings` that are stated."""
    if stated := [f"--{name}" for name, value in settings.items() if value]:
        raise InputError(f"{', '.join(stated)} has no effect: {reason}. Leave it out.")


def with_caveats(load: Callable[_Arguments, Cohort]) -> Callable[_Arguments, Cohort]:
    """Make a loader's cohort carry each `caveat` that was given while it ran."""

    @wraps(load)
    def loader(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Cohort:
        token = _caveats.set([])
        try:
            return replace(load(*arguments, **options), caveats=tuple(dict.fromkeys(_caveats.get())))
        finally:
            _caveats.reset(token)

    return loader


class Problems(list[str]):
    """The problems found so far, one line each."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Note an `InputError` from the block and carry on after it."""
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def raise_if_any(self, source: Path) -> None:
        if self:
            count = "a problem" if len(self) == 1 else f"{len(self)} problems"
            raise InputError(list_problems(f"{source} has {count}:", self))
