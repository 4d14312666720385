import multiprocessing
import signal
import sys
from functools import partial

import pytest
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset
from monai.transforms import Compose

from afpe_monai.errors import InputError, list_problems
from afpe_monai.experiments.runner import Job, run_jobs
from afpe_monai.files import read_json


def outcome(function, folder):
    ((job, failure),) = run_jobs([Job("job", function, folder / "log.txt")], 1)
    return failure, job.log.read_text()


def throw(error):
    raise error


def throw_in_a_transform(error, workers):
    """As in a bundle: MONAI wraps the error in `Compose`, and again in the config's expression."""
    loader = DataLoader(Dataset([error], Compose([throw])), num_workers=workers)
    ConfigParser({"run": "$list(loader)"}, globals={"loader": loader}).get_parsed_content("run")


def print_start_method():
    print(multiprocessing.get_start_method())


def test_each_way_to_end_is_told_apart(tmp_path):
    functions = {
        "killed": partial(signal.raise_signal, signal.SIGKILL),
        "refused": partial(read_json, tmp_path / "missing.json"),
        "crashed": partial(divmod, 1, 0),
        "interrupted": partial(throw, KeyboardInterrupt()),
        "exited": partial(sys.exit, 3),
        "sound": partial(print, "hello"),
    }
    jobs = [Job(name, function, tmp_path / name) for name, function in functions.items()]
    failures = {job.name: failure for job, failure in run_jobs(jobs, 2)}
    assert failures["killed"].startswith("Killed by signal 9")
    assert failures["refused"].startswith("Cannot read")
    assert failures["crashed"].startswith("ZeroDivisionError")
    assert failures["interrupted"] == "Interrupted."
    assert failures["exited"] == "Exit status 3."
    assert failures["sound"] is None
    assert (tmp_path / "sound").read_text().endswith("hello\n")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ValueError("too many fds"), "ValueError: too many fds"),
        (RuntimeError("out of memory\nSee the manual."), "RuntimeError: out of memory"),
        (InputError("a.png is empty."), "a.png is empty."),
    ],
)
def test_a_failure_is_named_by_its_cause_and_not_by_a_wrapper(error, cause, workers, tmp_path):
    failure, log = outcome(partial(throw_in_a_transform, error, workers), tmp_path)
    assert failure == cause
    assert str(error) in log


def test_a_list_of_problems_is_named_with_its_first(tmp_path):
    error = InputError(list_problems("Found 2 problems:", ["a.png is empty.", "b.png is empty."]))
    assert outcome(partial(throw, error), tmp_path)[0] == "Found 2 problems: a.png is empty."


def test_an_earlier_attempts_cause_is_not_repeated(tmp_path):
    outcome(partial(divmod, 1, 0), tmp_path)
    assert outcome(partial(sys.exit, 3), tmp_path)[0] == "Exit status 3."


def test_a_job_starts_its_workers_as_the_caller_would(tmp_path):
    assert outcome(print_start_method, tmp_path)[1].splitlines()[-1] == multiprocessing.get_start_method()
