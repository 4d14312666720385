"""Running functions in child processes, several at once, so that a crash costs one run and no more."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from afpe_monai.workflow.context import print_error

# Imported once, by the server that the children are forked from. Every optimiser imports the last.
PRELOADED = ["afpe_monai.experiments.study", "afpe_monai.experiments.tune", "torch._dynamo"]
ATTEMPT = "--- start ---\n"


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
                process = context.Process(target=_work, args=(job, threads))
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


def _work(job: Job, threads: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with job.log.open("a") as log:
        log.write(ATTEMPT)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    torch.set_num_threads(threads)
    try:
        job.function()
    except (Exception, KeyboardInterrupt) as error:
        sys.stdout.flush()
        print_error(type(error), error, error.__traceback__)
        sys.exit(1)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _failure(job: Job, exit_code: int | None) -> str | None:
    if not exit_code:
        return None
    if exit_code < 0:
        return f"Killed by signal {-exit_code}. If memory ran out, lower --jobs."
    # A message for the user starts with "Error:". A traceback ends with its gist.
    text = job.log.read_text(errors="replace").rpartition(ATTEMPT)[2] if job.log.is_file() else ""
    lines = text.strip().splitlines() or [f"Exit status {exit_code}."]
    return next((line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")), lines[-1])
