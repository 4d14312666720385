"""Killing a command while one of its runs is known to be half done."""

import multiprocessing
import os
import time

from filelock import FileLock
from ignite.engine import Events

from afpe_monai.cli import main
from afpe_monai.experiments.runner import PRELOADED
from afpe_monai.files import write_json


def stalling_overlay(path):
    """An overlay that changes nothing, except in the run that `kill_midway` names."""
    imports = ["$import afpe_monai", "$from tests.experiments.killing import stall"]
    write_json(path, {"imports": imports, "train#setup": ["$stall(@train#trainer, @output_dir)"]})
    return path


def stall(trainer, output_dir):
    if os.environ.get("STALL_IN") == str(output_dir):
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: time.sleep(600))


def run_command(arguments, stall_in, with_server):
    os.environ["STALL_IN"] = stall_in
    if not with_server:  # which would import torch again
        fork = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda _=None: fork
    main(arguments)


def kill_midway(arguments, run, with_server=False):
    """SIGKILL the command, and it alone, once the bundle `run` has one epoch. Its child must follow."""
    context = multiprocessing.get_context("forkserver")  # which spares the command its imports
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=run_command, args=(arguments, str(run.root), with_server))
    process.start()
    try:
        deadline = time.monotonic() + 500
        while not run.checkpoint.is_file():
            assert process.is_alive()
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        process.kill()
        process.join()
    with FileLock(run.root / ".lock", timeout=60):
        assert len(run.history()) == 1
