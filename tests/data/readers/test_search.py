import os
from pathlib import Path

import pytest

from afpe_monai.data.readers import find_inputs, read_volume
from tests.data.readers.builders import (
    cut,
    movie,
    numbered_volume,
    picture,
    write_cine,
    write_dicom,
    write_series,
)

VOLUME = numbered_volume()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text")


def find(kind, *paths):
    return [str(path) for path in find_inputs([Path(path) for path in paths], kind)]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("radiograph", ["d/IM1", "d/b.PNG", "d/still.dcm", "d/é [1]/a.jpeg"]),
        ("volume", ["d/a.NII.GZ", "d/a.npy", "d/a.npz", "d/ct"]),
        ("video", ["d/1.2.840.5", "d/a.MP4", "d/é [1]/a.avi"]),
    ],
)
def test_folder_gives_the_inputs_of_one_kind(kind, expected):
    touch("d/b.PNG", "d/é [1]/a.jpeg", "d/a.NII.GZ", "d/a.npy", "d/a.npz", "d/a.MP4", "d/é [1]/a.avi")
    touch("d/notes.txt", "d/README", "d/._b.PNG", "d/.cache/a.png", "d/__MACOSX/a.png", "d/a.tar.gz")
    write_dicom(Path("d/IM1"), picture())
    write_dicom(Path("d/DICOMDIR"), picture())
    write_cine(Path("d/1.2.840.5"), movie())
    write_cine(Path("d/still.dcm"), picture())
    write_series(Path("d/ct"), VOLUME)
    os.mkfifo("d/pipe")
    Path("d/loop").symlink_to(".")
    assert find(kind, "d") == expected


def test_named_files_are_kept_in_order_and_once():
    touch("notes.txt", ".hidden.png", "d/a.png")
    named = ["notes.txt", "missing.dcm", ".hidden.png", "x" * 300, "d/a.png"]
    assert find("radiograph", *named, "d", "notes.txt") == named
    assert find("volume", *named) == named


def test_linked_folder_is_followed():
    touch("store/a.png", "d/b.png")
    Path("d/link").symlink_to("../store")
    assert find("radiograph", "d") == ["d/b.png", "d/link/a.png"]


@pytest.mark.parametrize("kind", ["radiograph", "volume", "video"])
def test_damaged_dicom_is_kept_to_be_reported(kind):
    touch("d/a.dcm")
    cut(write_dicom(Path("d/b"), picture()), 0.1)
    assert find(kind, "d") == ["d/a.dcm", "d/b"]


def test_each_series_is_one_input_that_reads():
    write_series(Path("d"), VOLUME)
    write_series(Path("d/two"), VOLUME + 1, SeriesInstanceUID="1.1")
    write_series(Path("d/two"), VOLUME + 2, SeriesInstanceUID="1.2", names=list("abcd"))
    found = find("volume", "d")
    assert found == ["d", "d/two/000.dcm", "d/two/a"]
    assert [read_volume(path).min().item() for path in found] == [-50, -49, -48]


def test_slices_named_by_a_glob_are_one_input():
    write_series(Path("a"), VOLUME, SeriesInstanceUID="")
    write_series(Path("b"), VOLUME, SeriesInstanceUID="")
    assert find("volume", *sorted(Path().glob("*/*")), "a") == ["a/000.dcm", "b/000.dcm"]


def test_series_split_over_folders_is_reported(caplog):
    write_series(Path("d/a"), VOLUME, SeriesInstanceUID="1.1")
    write_series(Path("d/b"), VOLUME, SeriesInstanceUID="1.1", origin=(0, 0, 10))
    assert find("volume", "d") == ["d/a", "d/b"]
    assert "d/b: its series is also in d/a" in caplog.text


def test_one_warning_names_all_that_looks_like_a_scan_and_is_left_out(caplog):
    touch("d/a.nii", "d/notes.txt", "d/list.csv", "d/a.mnc", "d/b.WMV", "d/alone.img", "d/a.mp4")
    touch(*(f"d/{index}/a.png" for index in range(50)))
    write_dicom(Path("d/dose.dcm"), picture(), "RTDOSE")
    assert find("volume", "d") == ["d/a.nii"]
    assert caplog.messages == [
        "Skipping files: 3 in a format that is not read, so convert or unpack them (d/a.mnc, d/alone.img, "
        "d/b.WMV); 1 of videos (d/a.mp4); 1 of other DICOM, modality RTDOSE (d/dose.dcm); "
        "50 of 2D images (d/0/a.png, d/1/a.png, d/10/a.png, and more)."
    ]


def test_a_tidy_folder_gives_no_warning(caplog):
    touch("d/a.nii", "d/notes.txt", "d/list.csv", "d/a.json")
    write_series(Path("d/ct"), VOLUME)
    assert find("volume", "d") == ["d/a.nii", "d/ct"]
    assert not caplog.text
