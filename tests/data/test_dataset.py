import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from afpe_monai.data import CachedCases
from afpe_monai.data.cases import Case
from afpe_monai.data.transforms import FitSized, LoadScand, loading
from tests.data.readers.builders import numbered_volume, write_series


@pytest.fixture
def reads(monkeypatch):
    paths, read = [], loading.READERS["radiograph"]
    monkeypatch.setitem(loading.READERS, "radiograph", lambda path: paths.append(path) or read(path))
    return paths


@pytest.fixture
def file(tmp_path):
    Image.new("L", (20, 20), 7).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def cached(file, size=8, **options):
    return CachedCases(
        [Case("a", file, (1.0,))], [LoadScand("radiograph"), FitSized([size, size])], [], **options
    )


@pytest.mark.parametrize("budget", [0, 2**20])
def test_a_file_is_decoded_once_across_runs(file, reads, budget):
    for cases in (cached(file, memory_budget=budget) for _ in range(2)):
        assert (cases[0]["image"] == 7).all()
        assert cases[0]["image"].affine[0, 0] == 20 / 8
    assert reads == [file]


def test_cases_stay_in_memory_up_to_the_budget(file, reads):
    copies = [Case(name, shutil.copy(file, file.with_stem(name)), (1.0,)) for name in "abcde"]
    cases = CachedCases(copies, [LoadScand("radiograph"), FitSized([9, 9])], [], memory_budget=2 * 81)
    assert cases.find_problems() == []
    shutil.rmtree(cases.folder)
    reads.clear()
    assert len(list(cases)) == 5
    assert [path.stem for path in reads] == ["c", "d", "e"]


def test_changed_files_and_settings_are_noticed(file):
    assert cached(file)[0]["image"].shape == (1, 8, 8)
    assert cached(file, size=4)[0]["image"].shape == (1, 4, 4)
    Image.new("L", (20, 20), 9).save(file)
    assert (cached(file)[0]["image"] == 9).all()


@pytest.mark.parametrize("named", ["", "000.dcm"])
def test_a_change_to_any_slice_of_a_series_is_noticed(tmp_path, named):
    def slices():
        return CachedCases([Case("a", tmp_path / named, (1.0,))], [LoadScand("volume")], [])[0][
            "image"
        ].shape[-1]

    write_series(tmp_path, numbered_volume((6, 5, 4)))
    assert slices() == 4
    (tmp_path / "003.dcm").unlink()
    assert slices() == 3


def test_a_damaged_entry_is_read_again_and_runs_no_code(file, tmp_path, caplog):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    cases = cached(file, size=5)
    assert cases.find_problems() == []
    for entry in cases.folder.rglob("*.pt"):
        torch.save(Payload(), entry)
    assert (cached(file, size=5)[0]["image"] == 7).all()
    assert "is damaged" in caplog.text
    assert not (tmp_path / "ran").exists()


def test_an_entry_with_a_changed_pixel_is_read_again(file):
    cases = cached(file, size=6)
    assert cases.find_problems() == []
    for entry in cases.folder.rglob("*.pt"):
        entry.write_bytes(entry.read_bytes().replace(bytes([7] * 36), bytes([7] * 35 + [200])))
    cases = cached(file, size=6)
    assert cases.find_problems() == []
    assert (cases[0]["image"] == 7).all()


def test_volumes_in_memory_are_told_apart_by_their_content():
    cases = [Case("same", np.full((4, 4, 4), value, np.uint8), (1.0,)) for value in (1, 2)]
    assert [int(sample["image"].max()) for sample in CachedCases(cases, [LoadScand("volume")], [])] == [1, 2]
