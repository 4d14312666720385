"""A damaged file gives a result or our error, and an oversized one is refused from its header."""

import faulthandler
import gc
import multiprocessing
import resource
import struct
import zlib

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import dcmread, uid

from afpe_monai import InputError
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.data import load_cohort
from afpe_monai.data.readers import read_mask, read_radiograph, read_video, read_volume
from afpe_monai.tensor_files import load_tensors, save_tensors
from tests.data.readers import builders as write

PICTURE, VOLUME, MOVIE = write.picture(16, 16), write.numbered_volume(), write.movie(4, 16, 16)
SEGMENTS = np.stack([VOLUME > 0, VOLUME % 2 == 0], axis=-1)
MANIFEST = "image,split,label\n" + "".join(
    f"{row}.npy,{split},{'ab'[row % 2]}\n" for row, split in enumerate(["train", "val"] * 3)
)


def save_picture(path):
    Image.fromarray(PICTURE).save(path)


def save_with_a_table(path):
    table = write.item(LUTDescriptor=[4, 100, 12])
    table.add_new("LUTData", "US", [0, 10, 900, 4095])
    write.write_dicom(path, PICTURE, VOILUTSequence=[table], PatientOrientation=["R", "H"])


def save_manifest(path):
    for row in range(6):
        np.save(path.parent / f"{row}.npy", VOLUME)
    entries = ", ".join(f'{{"image": "{row}.npy", "label": {row % 2}}}' for row in range(6))
    path.write_text(MANIFEST if path.suffix == ".csv" else f'{{"training": [{entries}]}}')


def save_medmnist(path):
    arrays = {"images": VOLUME[None].repeat(2, 0), "labels": np.array([[0], [1]])}
    np.savez_compressed(
        path, **{f"{part}_{key}": arrays[key] for part in ("train", "val", "test") for key in arrays}
    )


FORMATS = {
    "a.png": (save_picture, read_radiograph),
    "a.jpg": (save_picture, read_radiograph),
    "a.tif": (save_picture, read_radiograph),
    "raw.dcm": (
        lambda path: write.write_dicom(path, PICTURE, WindowCenter=99, WindowWidth=200),
        read_radiograph,
    ),
    "rle.dcm": (lambda path: write.write_dicom(path, PICTURE, syntax=uid.RLELossless), read_radiograph),
    "j2k.dcm": (lambda path: write.write_dicom(path, PICTURE, syntax=uid.JPEG2000Lossless), read_radiograph),
    "001.dcm": (lambda path: write.write_series(path.parent, VOLUME), lambda path: read_volume(path.parent)),
    "a.nii": (lambda path: write.write_nifti(path, VOLUME), read_volume),
    "a.nii.gz": (lambda path: write.write_nifti(path, VOLUME), read_mask),
    "a.npy": (lambda path: np.save(path, VOLUME), read_volume),
    "a.npz": (lambda path: np.savez_compressed(path, VOLUME), read_mask),
    "a.avi": (lambda path: write.write_video(path, MOVIE), read_video),
    "a.mp4": (lambda path: write.write_video(path, MOVIE), read_video),
    "cine.dcm": (lambda path: write.write_cine(path, MOVIE), read_video),
    "lossless.dcm": (
        lambda path: write.compress_losslessly(write.write_dicom(path, PICTURE)),
        read_radiograph,
    ),
    "jls.dcm": (lambda path: write.write_dicom(path, PICTURE, syntax=uid.JPEGLSLossless), read_radiograph),
    "table.dcm": (save_with_a_table, read_radiograph),
    **{
        f"a.{suffix}": (lambda path: write.write_itk(path, VOLUME, compress=True), read_volume)
        for suffix in ("nrrd", "nhdr", "mha", "mhd")
    },
    "a.seg.nrrd": (
        lambda path: write.write_slicer_segments(path, SEGMENTS, [("a", 0, 1), ("b", 1, 1)]),
        read_mask,
    ),
    "a.mgz": (lambda path: write.write_with_nibabel(path, VOLUME, nibabel.MGHImage), read_volume),
    "a.mgh": (lambda path: write.write_with_nibabel(path, VOLUME, nibabel.MGHImage), read_volume),
    "a.hdr": (lambda path: write.write_with_nibabel(path, VOLUME, nibabel.Nifti1Pair), read_volume),
    "analyze.hdr": (lambda path: write.write_with_nibabel(path, VOLUME, nibabel.AnalyzeImage), read_volume),
    "seg.dcm": (lambda path: write.write_seg(path, SEGMENTS, "ab"), read_mask),
    "a.gif": (lambda path: write.write_gif(path, MOVIE), read_video),
    "a.mpg": (lambda path: write.write_video(path, MOVIE, codec="mpeg2video"), read_video),
    "a.ts": (lambda path: write.write_video(path, MOVIE), read_video),
    "h264.dcm": (lambda path: write.write_mpeg_cine(path, MOVIE), read_video),
    "set.npz": (save_medmnist, lambda path: load_cohort("volume", path.parent, dataset="set")),
    "list.csv": (save_manifest, lambda path: load_cohort("volume", manifest=path)),
    "list.json": (save_manifest, lambda path: load_cohort("volume", manifest=path)),
    "predictions.csv": (
        lambda path: path.write_text("id,pred_ef,true_ef\na,50.5,55\nb,61,60\n"),
        read_predictions,
    ),
    "model.pt": (lambda path: save_tensors({"weight": [1.5]}, path), load_tensors),
}


@pytest.fixture(autouse=True)
def fail_on_a_hang(capfd):
    with capfd.disabled():
        faulthandler.dump_traceback_later(300, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def damage(content, seed):
    random, damaged = np.random.default_rng(seed), bytearray(content)
    for _ in range(random.integers(1, 4)):
        start, length = random.integers(len(damaged) + 1), random.integers(1, 9)
        replacement = [random.bytes(length), b"\xff" * length, bytes(length), b""][random.integers(4)]
        damaged[start : start + length] = replacement
    return damaged[: random.integers(len(damaged) + 1)] if random.random() < 0.2 else damaged


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
def test_damage_gives_a_result_or_our_error(name, tmp_path, capfd):
    (save, read), path = FORMATS[name], tmp_path / name
    save(path)
    read(path)
    content = path.read_bytes()

    @settings(max_examples=30)
    @given(st.integers(0, 2**32))
    def read_damaged(seed):
        path.write_bytes(damage(content, seed))
        try:
            result = read(path)
        except InputError:
            return
        if hasattr(result, "affine"):
            assert result.isfinite().all()
            assert result.affine.isfinite().all()

    read_damaged()
    path.write_bytes(content[:7])
    with pytest.raises(InputError):
        read(path)
    assert not capfd.readouterr().err


def huge_png(path):
    save_picture(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 90_000, 90_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def huge_npy(path):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<i2", "fortran_order": False, "shape": (2000,) * 3}
        )


def huge_deflated_dicom(path):
    """6 MB that unpack to 6 GB of zeros."""
    write.write_dicom(path, PICTURE, syntax=uid.DeflatedExplicitVRLittleEndian)
    file_meta = path.read_bytes()[: 144 + dcmread(path).file_meta.FileMetaInformationGroupLength]
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    block = deflater.compress(bytes(10**7)) + deflater.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(file_meta + 600 * block + deflater.flush())


def with_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def huge_itk(path):
    with_bytes(write.write_itk(path, VOLUME), b"6 5 4", b"2000 2000 2000")


def huge_with_nibabel(kind, dtype):
    sizes = (np.array(shape, dtype).tobytes() for shape in (VOLUME.shape, [2000] * 3))
    return lambda path: with_bytes(write.write_with_nibabel(path, VOLUME, kind), *sizes)


def huge_seg(path):
    """Four small frames, of which one lies a hundred kilometres away."""
    dataset = dcmread(write.write_seg(path, SEGMENTS[..., :1], "a"))
    dataset.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient = [0, 0, 10**8]
    dataset.save_as(path)


OVERSIZED = {
    "a.nrrd": (huge_itk, read_volume),
    "a.mhd": (huge_itk, read_volume),
    "a.mgh": (huge_with_nibabel(nibabel.MGHImage, ">i4"), read_volume),
    "a.hdr": (huge_with_nibabel(nibabel.AnalyzeImage, "i2"), read_volume),
    "seg.dcm": (huge_seg, read_mask),
    "a.gif": (
        lambda path: with_bytes(write.write_gif(path, MOVIE), b"a\x10\0\x10\0", b"a\0\xf0\0\xf0"),
        read_video,
    ),
    "h264.dcm": (lambda path: write.write_mpeg_cine(path, MOVIE, NumberOfFrames=10**8), read_video),
    "deflated.dcm": (huge_deflated_dicom, read_radiograph),
    "a.png": (huge_png, read_radiograph),
    "a.dcm": (lambda path: write.write_dicom(path, PICTURE, Rows=60_000, Columns=60_000), read_radiograph),
    "a.nii.gz": (lambda path: write.write_nifti(path, VOLUME, dim=[3, *[2000] * 3, 1, 1, 1, 1]), read_volume),
    "a.npy": (huge_npy, read_volume),
    "cine.dcm": (lambda path: write.write_cine(path, MOVIE, NumberOfFrames=10**8), read_video),
}


@pytest.mark.parametrize(
    "names",
    [sorted(OVERSIZED.keys() - {"deflated.dcm"}), pytest.param(["deflated.dcm"], marks=pytest.mark.slow)],
    ids=["by header", "deflated"],
)
def test_an_oversized_file_is_refused_within_4_gb(names, tmp_path):
    for name in names:
        OVERSIZED[name][0](tmp_path / name)

    def read_under_a_cap():
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
        for name in names:
            print(name, flush=True)  # A failure shows how far it got.
            with pytest.raises(InputError, match="over the limit"):
                OVERSIZED[name][1](tmp_path / name)

    gc.freeze()  # Garbage of other tests may own threads, which the child would wait for in vain.
    process = multiprocessing.get_context("fork").Process(target=read_under_a_cap, daemon=True)
    process.start()
    gc.unfreeze()
    process.join(120)
    assert process.exitcode == 0
