"""Loading in worker processes, however they are started."""

import multiprocessing
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from PIL import Image

from afpe_monai.cli import main
from afpe_monai.data import CachedCases
from afpe_monai.data.cases import Case
from afpe_monai.data.transforms import LoadScand
from afpe_monai.experiments.runner import PRELOADED
from afpe_monai.files import read_json
from tests.runs import assert_same_weights, flags, tiny, train

# The 140 training cases are 280 tensors, and a fork server passes on at most 256 file descriptors.
MANY_CASES = {"phantoms": 200, "num_workers": 1, "epochs": 1}


def trained_with(method, folder):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    multiprocessing.set_forkserver_preload(PRELOADED)  # The server outlives this test, and serves studies.
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        return train("chestx_afpe", folder, **MANY_CASES)
    finally:
        multiprocessing.set_start_method(before, force=True)


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    return trained_with("fork", tmp_path_factory.mktemp("fork") / "run")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.slow
def test_each_way_to_start_workers_gives_the_same_weights(method, forked, tmp_path):
    assert_same_weights(trained_with(method, tmp_path / "run"), forked)


@pytest.mark.slow
def test_a_study_loads_in_workers(tmp_path):
    options = ["--encodings", "afpe", "--seeds", "1", "--resamples", "20", "--output", str(tmp_path)]
    main(["study", "chestx_afpe", *options, *flags(tiny("chestx_afpe", **MANY_CASES))])
    (run,) = read_json(tmp_path / "study.json")["runs"].values()
    assert 0 <= run["metrics"]["auroc"]["value"] <= 1


def test_a_worker_gets_the_images_from_the_cache_and_not_from_shared_memory(tmp_path):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    cases = CachedCases([Case(tmp_path / "image.png", (1.0,), id="a")], [LoadScand("radiograph")], [])
    assert cases.find_problems() == []
    (tmp_path / "image.png").unlink()

    received = ForkingPickler.loads(ForkingPickler.dumps(cases))

    assert not cases[0]["image"].is_shared()
    assert received[0]["image"][0].tolist() == pixels.tolist()
