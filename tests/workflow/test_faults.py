"""Killed, interrupted and starved runs lose nothing good."""

import errno
import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from afpe_monai import InputError, load_bundle
from afpe_monai.workflow import Bundle
from tests.runs import assert_same_weights, configs, flags, tiny, train

NAME = "feret_mlp"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(NAME, tmp_path_factory.mktemp("run"))


@pytest.fixture
def copy(undisturbed, tmp_path):
    return Bundle(shutil.copytree(undisturbed.root, tmp_path / "copy"))


def train_until_killed(name, folder, is_fatal, **settings):
    """Train in a child that gets SIGKILL as it is about to put a file in place. Return whether it did."""

    def child():
        replace = Path.replace

        def die_or_replace(scratch, target):
            if folder in target.parents and is_fatal(target):
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(scratch, target)

        Path.replace = die_or_replace
        train(name, folder, **settings)

    gc.collect()  # Garbage of other tests may own threads, which the child would wait for in vain.
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert first.history() == second.history()
    assert first.metadata == second.metadata
    last = [torch.load(bundle.checkpoint)["network"] for bundle in (first, second)]
    torch.testing.assert_close(*last, rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_killed_at_any_write_ends_like_an_undisturbed_one(undisturbed, tmp_path):
    for fatal in itertools.count():
        folder, writes = tmp_path / str(fatal), itertools.count()
        if not train_until_killed(NAME, folder, lambda _: next(writes) == fatal):  # noqa: B023
            break
        assert_same_run(train(NAME, folder, resume=True), undisturbed)
        assert not list(folder.rglob("*.partial*"))
    assert fatal > 12


@pytest.mark.parametrize("name", ["organ3d_afpe", "chestx_afpe", "echonet_afpe"])
def test_resuming_repeats_augmentation_dropout_and_schedule(name, tmp_path):
    settings = {"epochs": 3, "val_interval": 2, "average_epochs": 1, "learn_scales": True}

    def second_checkpoint(target):
        return target.name == "checkpoint.pt" and target.exists()

    assert train_until_killed(name, tmp_path / "killed", second_checkpoint, **settings)
    resumed = train(name, tmp_path / "killed", resume=True, **settings)
    assert_same_run(resumed, train(name, tmp_path / "whole", **settings))


def test_raised_epochs_win(copy, undisturbed):
    history = train(NAME, copy.root, resume=True, epochs=4).history()
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert history[:2] == undisturbed.history()


def test_resuming_a_finished_run_changes_nothing(copy, undisturbed):
    assert_same_run(train(NAME, copy.root, resume=True), undisturbed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"learning_rate": 0.5}, "learning_rate was .*, and is now 0.5"), ({"epochs": 1}, "fewer epochs")],
)
def test_other_changes_are_refused_on_resume(copy, settings, message):
    with pytest.raises(InputError, match=message):
        train(NAME, copy.root, resume=True, **settings)


def test_a_corrupt_checkpoint_leaves_the_best_weights(copy, undisturbed):
    copy.checkpoint.write_bytes(copy.checkpoint.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged"):
        train(NAME, copy.root, resume=True, epochs=3)
    assert_same_weights(copy, undisturbed)


@pytest.mark.parametrize("writer", ["torch.save", "torch.utils.tensorboard.SummaryWriter.flush"])
def test_a_full_disk_leaves_the_last_epoch(copy, undisturbed, monkeypatch, writer):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, fail)
    with pytest.raises(InputError, match=r"Cannot write .*No space left on device"):
        train(NAME, copy.root, resume=True, epochs=3)
    assert copy.checkpoint.read_bytes() == undisturbed.checkpoint.read_bytes()
    assert_same_weights(copy, undisturbed)


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="loss is no longer finite"):
        train(NAME, tmp_path, learning_rate=1e30, batch_size=4)
    assert not Bundle(tmp_path).weights.exists()


def test_a_second_run_on_one_folder_is_refused(copy, undisturbed):
    with FileLock(copy.root / ".lock"), pytest.raises(InputError, match="Another run is writing"):
        train(NAME, copy.root, overwrite=True)
    assert_same_weights(copy, undisturbed)


@pytest.mark.slow
def test_ctrl_c_says_how_to_resume(tmp_path):
    command = [sys.executable, "-m", "monai.bundle", "run", "training", "--output_dir", "run"]
    command += ["--config_file", *configs(NAME, "train"), *flags(tiny(NAME, epochs=100_000))]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith("Epoch 2/"))
            process.send_signal(signal.SIGINT)
            rest = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode != 0
    assert "--resume True" in rest
    assert "Traceback" not in rest
    assert not load_bundle(tmp_path / "run").training
