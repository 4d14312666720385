"""A mistake in a program is never reported as a damaged file."""

import io

import av
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image

from afpe_monai.data.readers import container, read_video
from afpe_monai.data.readers.guards import reading
from afpe_monai.errors import InputError
from tests.data.readers.builders import movie, write_video

MISTAKES = {
    "keyword of a compiled function": (TypeError, lambda: av.open(io.BytesIO(), gone=1)),
    "keyword of a Python function": (TypeError, lambda: Image.open(io.BytesIO(), gone=1)),
    "keyword that is passed on": (TypeError, lambda: nibabel.Nifti1Header.from_header(gone=1)),
    "missing argument": (TypeError, lambda: pydicom.dcmread()),
    "type of an argument": (TypeError, lambda: SimpleITK.ImageFileReader().SetFileName(1)),
    "function": (AttributeError, lambda: av.gone()),
    "method": (AttributeError, lambda: pydicom.Dataset().gone()),
    "module": (ImportError, lambda: __import__("av.gone")),
    "key": (KeyError, lambda: {}["gone"]),
    "shapes": (ValueError, lambda: np.stack([np.ones(2), np.ones(3)])),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_passes_as_itself_with_the_name_of_the_file(name):
    expected, mistake = MISTAKES[name]
    with pytest.raises(expected) as caught, reading("scan"):
        mistake()
    assert not isinstance(caught.value, InputError)
    assert "While reading scan" in caught.value.__notes__[0]


def test_a_mistake_inside_a_reader_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_ROUNDING_S", "text")
    with pytest.raises(TypeError, match="not supported between"):
        read_video(write_video(tmp_path / "a.avi", movie()))


def test_an_error_of_ffmpeg_is_damage_wherever_it_is_raised():
    with pytest.raises(InputError, match="damaged"), reading("scan"):
        raise av.InvalidDataError(1, "Invalid data")


@pytest.mark.parametrize(
    "decode",
    [
        lambda: pydicom.Dataset().Rows,
        lambda: av.open(io.BytesIO(b"text"), format="mp4"),
        lambda: nibabel.Nifti1Header(b"text"),
        lambda: np.lib.format.read_magic(io.BytesIO(b"text")),
    ],
)
def test_what_a_decoder_makes_of_bad_content_is_one_line(decode):
    with pytest.raises(InputError, match=r"^scan: the file is damaged .* again\.$"), reading("scan"):
        decode()
