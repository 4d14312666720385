"""Carrying the terminal's warnings into reports and answers."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from afpe_monai.data.cases import Case

SYNTHETIC_WARNING = "SYNTHETIC: these weights were trained on phantoms, and say nothing about real images."
MOST_CAVEATS = 10


class _Recorder(logging.Handler):
    def __init__(self, thread: int | None) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self.thread = thread

    def emit(self, record: logging.LogRecord) -> None:
        if self.thread in (None, record.thread):
            self.messages.append(record.getMessage())


@contextmanager
def recorded_warnings(own_thread: bool = False) -> Iterator[list[str]]:
    """Yield a list that gets the package's warnings. With `own_thread`, only those of this server request."""
    logger, recorder = (
        logging.getLogger("afpe_monai"),
        _Recorder(threading.get_ident() if own_thread else None),
    )
    if not logger.isEnabledFor(logging.WARNING):  # A quiet log must not make for a quiet report.
        logger.setLevel(logging.WARNING)
    # Python prints a warning by itself only while no handler is there for it.
    handlers = [recorder] if logger.hasHandlers() else [recorder, logging.lastResort or recorder]
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield recorder.messages
    finally:
        for handler in handlers:
            logger.removeHandler(handler)


def anonymous(messages: Iterable[str], cases: Iterable[Case]) -> list[str]:
    """Warnings about cases, without their ids and paths, and each once with its count."""
    names = {
        str(name)
        for case in cases
        for name in (case.id, case.mask, case.segmentation, *case.channels, getattr(case.scan, "path", None))
        + ((case.scan,) if hasattr(case.scan, "parts") else ())
        if name
    }
    # A path starts at a word's start, and may hold spaces, so each start is tried at each length.
    lengths = sorted({len(name) for name in names}, reverse=True)

    def scrub(text: str) -> str:
        for start in reversed([word.start() for word in re.finditer(r"(?<![\w/\\.-])\S", text)]):
            if length := next(
                (n for n in lengths if text[start : start + n] in names and (n > 4 or not start)), 0
            ):
                text = f"{text[:start]}a scan{text[start + length :]}"
        text = re.sub(r"(?<!\S)\S*[/\\]\S*[^\s.,:;)]", "a file", text)
        return text[:1].upper() + text[1:]

    counts = Counter(map(scrub, dict.fromkeys(messages)))
    shown = [text + f" ({count:,} times)" * (count > 1) for text, count in counts.most_common(MOST_CAVEATS)]
    more = len(counts) - len(shown)
    return shown + [f"The scans drew {more:,} other warnings, which the log has."] * bool(more)
