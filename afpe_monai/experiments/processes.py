"""Running functions in child processes, several at once, so that a crash costs one run and no more."""

import logging
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from afpe_monai.errors import InputError, find_input_error
from afpe_monai.terminal import print_error, quiet_libraries

# Imported once, by the server that the children are forked from. Every optimiser imports the last.
PRELOADED = ["afpe_monai.experiments.runner", "afpe_monai.experiments.tune", "torch._dynamo"]
ATTEMPT = "--- start ---\n"
CAUSE = "--- failed: "
# In the text of a traceback, the line that names the error.
RAISED = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)*(.+)")


@dataclass(frozen=True)
class Job:
    """A function that can be pickled, and the file that takes all that it prints."""

    name: str
    function: Callable[[], None]
    log: Path


def run_jobs(jobs: Iterable[Job], at_once: int) -> Generator[tuple[Job, str | None], None, None]:
    """Yield each job as it ends, with why it failed or `None`. A job is drawn only when it can start."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(PRELOADED)
    threads = max(1, torch.get_num_threads() // at_once)
    waiting = iter(jobs)
    running: dict[Any, tuple[Job, multiprocessing.Process]] = {}
    try:
        while True:
            for job in islice(waiting, at_once - len(running)):
                job.log.parent.mkdir(parents=True, exist_ok=True)
                process = context.Process(
                    target=_work, args=(job, threads, multiprocessing.get_start_method())
                )
                process.start()
                running[process.sentinel] = job, process
            if not running:
                return
            job, process = running.pop(wait(list(running))[0])
            process.join()
            yield job, _failure(job, process.exitcode)
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def _work(job: Job, threads: int, start_method: str) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with job.log.open("a") as log:
        log.write(ATTEMPT)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("afpe_monai").setLevel(logging.INFO)
    quiet_libraries()
    # A data loader would inherit the fork server, whose workers import torch anew in every epoch.
    multiprocessing.set_start_method(start_method, force=True)
    multiprocessing.set_forkserver_preload(["afpe_monai.workflow"])
    try:
        job.function()
    except (Exception, KeyboardInterrupt) as error:
        sys.stdout.flush()
        print_error(type(error), error, error.__traceback__)
        print(f"{CAUSE}{_cause(error)}", file=sys.stderr)
        sys.exit(1)


def _cause(error: BaseException) -> str:
    """One line on what went wrong, from behind the `RuntimeError`s that MONAI wraps it in."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    error = find_input_error(error) or error
    while type(error) is RuntimeError and error.__cause__:
        error = error.__cause__
    # An error from a loader's worker has its chain of causes as text, the innermost first.
    if chain := RAISED.findall(str(error)):
        line = next((line for line in reversed(chain) if not line.startswith("RuntimeError")), chain[0])
        return line.removeprefix(f"{InputError.__module__}.{InputError.__name__}: ")
    message = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # a heading says too little
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _failure(job: Job, exit_code: int | None) -> str | None:
    if not exit_code:
        return None
    if exit_code < 0:
        return f"Killed by signal {-exit_code}. If memory ran out, lower --jobs."
    text = job.log.read_text(errors="replace").rpartition(ATTEMPT)[2] if job.log.is_file() else ""
    if CAUSE in text:
        return text.rpartition(CAUSE)[2].partition("\n")[0]
    return text.strip().rpartition("\n")[2] or f"Exit status {exit_code}."
