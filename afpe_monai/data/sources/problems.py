"""Collecting all that is wrong with a data set: problems for one error, and caveats for the report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from afpe_monai.errors import InputError, list_problems

logger = logging.getLogger(__name__)

_caveats: ContextVar[list[str]] = ContextVar("caveats")


def start_caveats() -> list[str]:
    """A new list, which gets each `caveat` that this thread gives from now on."""
    caveats: list[str] = []
    _caveats.set(caveats)
    return caveats


def caveat(text: str, detail: str = "") -> None:
    """Warn, and keep `text` for the report. Paths, patients and advice belong in `detail`."""
    logger.warning("%s %s", text, detail)
    _caveats.get([]).append(text)


def refuse_unused(reason: str, **settings: object) -> None:
    """Refuse those of `settings` that are stated."""
    if stated := [f"--{name}" for name, value in settings.items() if value]:
        raise InputError(f"{', '.join(stated)} has no effect: {reason}. Leave it out.")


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
