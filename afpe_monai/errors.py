"""The error that users are meant to read, and helpers that word it."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

MAX_LISTED_PROBLEMS = 20


class InputError(ValueError):
    """A file or setting cannot be used. The message names the cause and the way out."""


def find_input_error(error: BaseException | None) -> InputError | None:
    """Return the `InputError` behind the wrappers that MONAI's parser and `Compose` put around it."""
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


@contextmanager
def unwrapped() -> Iterator[None]:
    """Raise an `InputError` as itself, however MONAI has wrapped it."""
    try:
        yield
    except RuntimeError as error:
        if (cause := find_input_error(error)) is None:
            raise
        raise InputError(str(cause)) from error


def is_out_of_memory(error: BaseException | None) -> bool:
    """Torch reports it on the CPU as a plain `RuntimeError`, and `Compose` wraps that in another."""
    if not isinstance(error, RuntimeError):
        return isinstance(error, MemoryError)
    signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    return any(sign in str(error) for sign in signs) or is_out_of_memory(error.__cause__)


def out_of_memory(name: object) -> InputError:
    return InputError(f"{name}: there is not enough memory to prepare it. Crop it, or free some memory.")


def unknown_name(what: str, name: object, options: Iterable[str]) -> InputError:
    """An error for a name that is not among `options`, with the nearest one or else all of them."""
    options = list(options)
    nearest = difflib.get_close_matches(str(name).lower(), options, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."
    return InputError(f"Unknown {what} {name!r}. {hint}")


def list_problems(heading: str, problems: Sequence[str]) -> str:
    """Put `problems` under `heading`, one to a line, and count those that do not fit."""
    lines = [heading, *(f"  {problem}" for problem in problems[:MAX_LISTED_PROBLEMS])]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"  and {len(problems) - MAX_LISTED_PROBLEMS} more")
    return "\n".join(lines)


def unusable_inputs(problems: Sequence[str], total: int) -> InputError:
    heading = f"{len(problems)} of {total} inputs could not be used:"
    return InputError(list_problems(heading, list(dict.fromkeys(problems))))


def missing_extra(package: str, extra: str) -> InputError:
    """An error for an optional package that is not installed."""
    return InputError(f'This needs {package}. In a clone of afpe-monai, run: pip install ".[{extra}]"')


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
