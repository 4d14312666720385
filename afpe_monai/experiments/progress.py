"""One line for each run that ends, which reads as well in a log file as in a terminal."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    total: int
    done: int
    at_once: int
    _ended: int = 0
    _started: float = field(default_factory=time.monotonic)

    def announce(self, text: str) -> None:
        self._ended += 1
        self.done += 1
        rounds_left = max(0, self.total - self.done) / self.at_once
        seconds = (time.monotonic() - self._started) / math.ceil(self._ended / self.at_once) * rounds_left
        left = f"  (about {timedelta(seconds=round(seconds))} left)" if rounds_left else ""
        logger.info("[%d/%d] %s%s", self.done, self.total, text, left)


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("To go on, repeat the command.")
        raise
