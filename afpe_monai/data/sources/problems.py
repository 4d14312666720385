"""Collecting all that is wrong with a data set, so that one run shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from afpe_monai.errors import InputError, list_problems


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
