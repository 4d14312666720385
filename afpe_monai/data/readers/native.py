"""Calls to native decoders, in a process of their own.

On a damaged file, GDCM and ITK may abort, or print a complaint and return wrong pixels. Here an abort
ends only their process, and what they print is read instead of shown. `multiprocessing` will not do,
since a data loader's workers may not start children with it.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, TypeVar

from afpe_monai.data.readers import native_worker
from afpe_monai.data.readers.guards import damaged

_Result = TypeVar("_Result")

_COMPLAINT = re.compile(r"Corrupt JPEG data.*|Premature end.*|Uncompress failed|data not read completely")


def call(function: Callable[..., _Result], *arguments: str) -> _Result:
    """Run a function of `native_worker`. Its process starts on the first call and is kept for later ones."""
    outcome, value, printed = _worker_of(os.getpid()).ask(function.__name__, arguments)
    if outcome == "error":
        raise value
    if complaint := _COMPLAINT.search(printed):
        raise damaged(complaint[0].strip())
    if outcome == "damage":
        # The last line has the cause; those above it have the decoder's source file.
        raise damaged(value.strip().rpartition("\n")[2].strip(" .")[-200:])
    return value


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._process: Any = None
        self._owner = os.getpid()
        atexit.register(self._stop)

    def ask(self, name: str, arguments: tuple[str, ...]) -> tuple[str, Any, str]:
        """The outcome, the result or the cause, and what was printed meanwhile."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                pickle.dump((name, arguments), self._process.stdin)
                self._process.stdin.flush()
                try:
                    outcome, value = pickle.load(self._process.stdout)
                except (EOFError, pickle.UnpicklingError):
                    raise damaged("its decoder crashed, or ran out of memory") from None
                return outcome, value, self._take_printed()
            except BaseException:
                self._stop()  # Else the next call would get this one's answer.
                raise

    def _start(self) -> None:
        self._stop()
        self._printed = self._resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._process = self._resources.enter_context(
            subprocess.Popen(
                [sys.executable, "-W", "ignore", native_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._printed,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        )
        if not self._process.stdout.readline():
            raise RuntimeError(f"The decoders' process did not start: {self._take_printed()}")

    def _take_printed(self) -> str:
        self._printed.seek(0)
        printed = self._printed.read()
        self._printed.seek(0)
        self._printed.truncate()
        return printed.decode(errors="replace")

    def _stop(self) -> None:
        if self._process is not None and self._owner == os.getpid():
            self._process.kill()
            self._process = None
            with suppress(BrokenPipeError):
                self._resources.close()


@cache
def _worker_of(process_id: int) -> _Worker:
    """One for each process, since a forked one must not share its parent's pipes."""
    return _Worker()
