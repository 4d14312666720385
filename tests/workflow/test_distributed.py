"""Two real processes, under torchrun."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.files import read_json
from afpe_monai.tables import read_table
from afpe_monai.workflow import Bundle
from tests.runs import TINY, configs, evaluate, tiny

pytestmark = pytest.mark.slow

# One pair of processes makes all the runs, as starting a pair takes longer than a run.
WORKER = """
import json, os, sys
from monai.bundle import run

def note_writes(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    path = str(arguments[0]) if writes else ""
    if path.startswith(os.getcwd()) and "segmentations" not in path:
        print("WRITTEN BY", os.environ["RANK"], flush=True)

sys.addaudithook(note_writes)
*runs, last = json.loads(sys.argv[1])
for settings in runs:
    run(**settings, finalize=["$afpe_monai.workflow.distributed.wait_for_all()"])
run(**last)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def output(folder):
    runs = []
    for name in TINY:
        files = configs(name, "train", "multi_gpu_train")
        runs.append(
            {"run_id": "training", "config_file": files, "output_dir": str(folder / name), **tiny(name)}
        )
        files = [str(Bundle(folder / name).config(part)) for part in ("train", "evaluate", "multi_gpu_train")]
        scoring = {"output_dir": str(folder / name / "two"), "resamples": 20, "report": False}
        runs.append({"run_id": "evaluation", "config_file": files, **scoring})
    (folder / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc_per_node=2"]
    command += ["--master_addr=127.0.0.1", f"--master_port={port}", "worker.py", json.dumps(runs)]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def values(metrics):
    return {name: scores["value"] for name, scores in metrics.items()}


def test_only_the_first_process_writes_anything_but_label_maps(output):
    assert "WRITTEN BY 0" in output
    assert "WRITTEN BY 1" not in output


@pytest.mark.usefixtures("output")
@pytest.mark.parametrize("name", TINY)
def test_two_processes_score_each_case_once_and_as_one_does(folder, name):
    trained = Bundle(folder / name)
    alone = evaluate(trained, trained.root / "one")["metrics"]
    one, two = (read_predictions(trained.root / part / "predictions.csv") for part in ("one", "two"))
    assert two.ids == one.ids
    np.testing.assert_allclose(two.predicted, one.predicted, rtol=1e-5, atol=1e-6)
    together = read_json(trained.root / "two" / "metrics.json")["metrics"]
    assert values(together) == pytest.approx(values(alone), abs=1e-4)
    assert len(trained.history()) == 2
    tables = [read_table(trained.root / part / "predictions.csv") for part in ("one", "two")]
    last = "segmentation" if trained.task.is_dense else "unfamiliar"
    assert [row[last] for row in tables[0].rows] == [row[last] for row in tables[1].rows]
