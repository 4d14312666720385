import signal
from functools import partial

from afpe_monai.experiments.processes import Job, run_jobs
from afpe_monai.files import read_json


def test_each_way_to_end_is_told_apart(tmp_path):
    functions = {
        "killed": partial(signal.raise_signal, signal.SIGKILL),
        "refused": partial(read_json, tmp_path / "missing.json"),
        "crashed": partial(divmod, 1, 0),
        "sound": partial(print, "hello"),
    }
    jobs = [Job(name, function, tmp_path / name) for name, function in functions.items()]
    failures = {job.name: failure for job, failure in run_jobs(jobs, 2)}
    assert failures["killed"].startswith("Killed by signal 9")
    assert failures["refused"].startswith("Cannot read")
    assert failures["crashed"].startswith("ZeroDivisionError")
    assert failures["sound"] is None
    assert (tmp_path / "sound").read_text().endswith("hello\n")
