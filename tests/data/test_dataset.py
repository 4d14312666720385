import shutil

import numpy as np
import pytest
import torch
from monai.transforms import Compose
from PIL import Image

from afpe_monai import InputError
from afpe_monai.data import CachedCases
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor, check_cases
from afpe_monai.data.scan import Scan
from afpe_monai.data.transforms import LoadScand, Resized, SelectShaped, WindowVolumed
from tests.data.counting import count_reads
from tests.data.readers.builders import numbered_volume, write_nifti, write_series


@pytest.fixture
def reads(monkeypatch):
    return count_reads(monkeypatch, "radiograph")


@pytest.fixture
def file(tmp_path):
    Image.new("L", (20, 20), 7).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def cached(file, size=8, **options):
    return CachedCases(
        [Case(file, (1.0,), id="a")], [LoadScand("radiograph"), Resized([size, size])], [], **options
    )


@pytest.mark.parametrize("budget", [0, 2**20])
def test_a_file_is_decoded_once_across_runs(file, reads, budget):
    for cases in (cached(file, memory_budget=budget) for _ in range(2)):
        assert (cases[0]["image"] == 7).all()
        assert cases[0]["image"].affine[0, 0] == 20 / 8
    assert reads == [file]


def test_cases_stay_in_memory_up_to_the_budget(file, reads):
    copies = [Case(shutil.copy(file, file.with_stem(name)), (1.0,), id=name) for name in "abcde"]
    cases = CachedCases(copies, [LoadScand("radiograph"), Resized([9, 9])], [], memory_budget=2 * 81)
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
        return CachedCases([Case(tmp_path / named, (1.0,), id="a")], [LoadScand("volume")], [])[0][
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
    cases = [Case(np.full((4, 4, 4), value, np.uint8), (1.0,), id="same") for value in (1, 2)]
    assert [int(sample["image"].max()) for sample in CachedCases(cases, [LoadScand("volume")], [])] == [1, 2]


def test_entries_of_another_format_are_not_used(file, reads, monkeypatch):
    assert cached(file).find_problems() == []
    monkeypatch.setattr("afpe_monai.data.dataset.CACHE_FORMAT", 0)
    assert cached(file).find_problems() == []
    assert reads == [file, file]


def test_a_cached_case_repeats_its_warnings_once_in_each_run(tmp_path, monkeypatch, caplog):
    reads = count_reads(monkeypatch, "mask")
    case = Case(write_nifti(tmp_path / "two.nii", np.uint8([[[1, 0, 1]]])), (1.0,), id="two")
    for _ in range(2):
        caplog.clear()
        cases = CachedCases([case], [LoadScand("mask"), SelectShaped()], [])
        assert cases.find_problems() == []
        assert cases[0]["image"].sum() == 2
        assert caplog.text.count("two has 2 separate parts") == 1
    assert len(reads) == 1


def test_an_unwritable_cache_is_one_line_however_many_cases(file, monkeypatch):
    monkeypatch.setenv("AFPE_MONAI_CACHE", str(file / "below_a_file"))
    cases = [Case(shutil.copy(file, file.with_stem(name)), (1.0,), id=name) for name in "ab"]
    with pytest.raises(InputError, match=r"^Cannot write the cache in .*Set AFPE_MONAI_CACHE.*$"):
        CachedCases(cases, [LoadScand("radiograph")], []).find_problems()


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_an_input_that_exhausts_the_memory_does_not_stop_the_others(file, allocate):
    def enlarge(sample):
        return {**sample, "room": allocate(2**58 if sample["id"] == "huge" else 1)}

    preprocess = Preprocessor(Compose([enlarge]))
    with pytest.raises(InputError, match="huge: there is not enough memory"):
        preprocess(Case(file, id="huge"))
    assert preprocess(Case(file, id="small"))["id"] == "small"


def test_a_bug_is_not_blamed_on_the_input(file):
    with pytest.raises(RuntimeError, match="must match"):
        Preprocessor(lambda sample: torch.ones(2) + torch.ones(3))(Case(file, id="a"))


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_the_cache(file, tmp_path, monkeypatch, exists):
    monkeypatch.setenv("AFPE_MONAI_CACHE", str(root := tmp_path / "private"))
    if exists:
        root.mkdir(0o755)
    assert cached(file).find_problems() == []
    assert list(root.rglob("*.pt"))
    assert not [path for path in [root, *root.rglob("*")] if path.stat().st_mode & 0o077]


def test_unfit_cases_fail_a_check_unless_they_are_allowed():
    scans = {"ct": np.linspace(-1000, 200, 27), "z-scores": np.linspace(-2, 2, 27)}
    cases = [
        Case(Scan.from_array(values.reshape(3, 3, 3)), (1.0,), id=name) for name, values in scans.items()
    ]
    dataset = CachedCases(cases, [LoadScand("volume"), WindowVolumed((-160, 240), "hu")], [])
    assert list(check_cases(dataset, allow_unfit=True)) == ["z-scores"]
    with pytest.raises(InputError, match="z-scores: The scan has values from -2 to 2"):
        check_cases(dataset)
