import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from afpe_monai import InputError
from afpe_monai.data import load_cohort
from afpe_monai.data.sources import published
from tests.data.readers.builders import cut


def write_medmnist(path, classes=2, shape=(4, 4, 4)):
    path.parent.mkdir(exist_ok=True)
    arrays = {"images": np.ones((6, *shape), np.uint8), "labels": np.arange(6)[:, None] % classes}
    np.savez(path, **{f"{split}_{key}": arrays[key] for split in ("train", "val", "test") for key in arrays})
    return path


@pytest.fixture
def mirror(tmp_path):
    write_medmnist(tmp_path / "served" / "organmnist3d.npz")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/{{name}}.npz"
        server.shutdown()


def download(folder, url):
    return load_cohort("volume", folder, dataset="organmnist3d", download=True, download_url=url)


def test_a_download_with_the_right_checksum_is_kept(tmp_path, mirror, monkeypatch):
    served = (tmp_path / "served" / "organmnist3d.npz").read_bytes()
    monkeypatch.setitem(published.OFFICIAL_MD5, "organmnist3d", hashlib.md5(served).hexdigest())
    assert download(tmp_path / "data", mirror).task.outputs[0] == "liver"
    assert (tmp_path / "data" / "organmnist3d.npz").read_bytes() == served


@pytest.mark.parametrize(("suffix", "cause"), [("", "checksum is wrong"), (".missing", "404")])
def test_a_failed_download_leaves_no_file(tmp_path, mirror, suffix, cause):
    with pytest.raises(InputError, match=cause):
        download(tmp_path / "data", mirror + suffix)
    assert not list(tmp_path.glob("data/*"))


def test_a_local_file_with_another_checksum_gets_a_note(tmp_path, caplog):
    write_medmnist(tmp_path / "vesselmnist3d.npz")
    assert load_cohort("volume", tmp_path, dataset="vesselmnist3d").task.outputs == ("vessel", "aneurysm")
    assert "not the official file" in caplog.text


def test_any_3d_file_gives_its_own_classes(tmp_path):
    write_medmnist(tmp_path / "mine.npz", classes=3)
    cohort = load_cohort("volume", tmp_path, dataset="mine")
    assert cohort.task.outputs == ("0", "1", "2")
    assert cohort.splits["val"][4].target == (0, 1, 0)


def test_a_truncated_or_flat_file_is_named(tmp_path):
    cut(write_medmnist(tmp_path / "organmnist3d.npz"), 0.6)
    write_medmnist(tmp_path / "flat.npz", shape=(4, 4))
    for name, cause in [("organmnist3d", "damaged or cut short"), ("flat", "not volumes")]:
        with pytest.raises(InputError, match=f"{name}.npz.*{cause}"):
            load_cohort("volume", tmp_path, dataset=name)


def test_the_real_organ_file_has_the_published_counts(real_data):
    cohort = load_cohort("volume", real_data / "medmnist", dataset="organmnist3d")
    assert [len(cases) for cases in cohort.splits.values()] == [971, 161, 610]
