"""Running `afpe-monai` in this process."""

import contextlib
import io

import pytest

from afpe_monai.cli import main


def run(*arguments):
    main([str(argument) for argument in arguments])


def refusal(*arguments):
    """The message with which the command fails."""
    with contextlib.redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert stop.value.code == 1
    return errors.getvalue()


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
