import av
import numpy as np
import pydicom
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from pydicom import uid

from afpe_monai.data.readers import read_radiograph
from tests.data.readers.builders import cut, item, movie, picture, write_cine, write_dicom
from tests.data.readers.checks import assert_leads_back, assert_refused

GREY = picture()
WIDE = GREY.astype(np.uint16)
RGB = np.stack([GREY] * 3, axis=-1)


def read(path):
    return read_radiograph(path).numpy()[0]


def save(path, pixels=GREY, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def test_result_is_rows_by_columns_and_dpi_is_no_spacing(tmp_path):
    path = save(tmp_path / "a.png", dpi=(300, 300))
    image = read_radiograph(path)
    assert (image.shape, image.dtype, image.affine.dtype) == ((1, 40, 60), torch.float32, torch.float64)
    assert_array_equal(image.affine, np.eye(4))
    assert image.meta["has_spacing"] is False
    assert image.meta["filename_or_obj"] == str(path)


@pytest.mark.parametrize(
    ("name", "mode", "options", "loss"),
    [
        *[("a.png", mode, {}, 0) for mode in ("L", "LA", "RGB", "RGBA")],
        *[("a.tif", mode, {"compression": "tiff_lzw"}, 0) for mode in ("L", "RGB", "CMYK", "I", "F")],
        *[("a.jpg", mode, {"quality": 95}, 3) for mode in ("L", "RGB", "CMYK")],
        ("a.bmp", "L", {}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.webp", "RGB", {"quality": 95}, 5),
        ("png_by_content.jpg", "L", {"format": "PNG"}, 0),
        ("Röntgen [1].PNG", "L", {}, 0),
    ],
)
def test_every_picture_form_reads_the_same(tmp_path, name, mode, options, loss):
    assert_allclose(read(save(tmp_path / name, mode=mode, **options)), GREY, atol=loss)


@pytest.mark.parametrize(
    ("pixels", "options", "loss"),
    [
        (GREY, {}, 0),
        (GREY, {"WindowCenter": 128, "WindowWidth": 256}, 0),
        (GREY, {"WindowCenter": "", "WindowWidth": "", "RescaleSlope": "", "RescaleIntercept": ""}, 0),
        (GREY, {"syntax": uid.ImplicitVRLittleEndian}, 0),
        (GREY, {"syntax": uid.DeflatedExplicitVRLittleEndian}, 0),
        (GREY, {"syntax": uid.RLELossless}, 0),
        (GREY, {"syntax": uid.JPEGBaseline8Bit}, 3),
        (GREY, {"modality": "OT"}, 0),
        (WIDE * 16, {"syntax": uid.JPEG2000Lossless}, 0),
        (WIDE * 16, {"BitsStored": 12, "HighBit": 11, "WindowCenter": 0, "WindowWidth": 0}, 0),
        (GREY.astype(np.int16) * 4 - 500, {}, 0),
        (RGB, {"photometric": "RGB"}, 0),
        (RGB, {"photometric": "YBR_FULL_422", "syntax": uid.JPEGBaseline8Bit}, 3),
        (255 - GREY, {"photometric": "MONOCHROME1"}, 0),
        (255 - GREY, {"PresentationLUTShape": "INVERSE"}, 0),
        (4080 - WIDE * 16, {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, 1e-4),
        (1000 - WIDE, {"RescaleSlope": -2, "RescaleIntercept": 5}, 0),
    ],
)
def test_every_dicom_form_reads_the_same(tmp_path, pixels, options, loss):
    assert_allclose(read(write_dicom(tmp_path / "IM1", pixels, **options)), GREY, atol=loss)


def test_dicom_without_preamble(tmp_path):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a", GREY, syntax=uid.ImplicitVRLittleEndian))
    dataset.preamble, dataset.file_meta = None, pydicom.FileMetaDataset()
    dataset.save_as(tmp_path / "bare")
    assert b"DICM" not in (tmp_path / "bare").read_bytes()
    assert_array_equal(read(tmp_path / "bare"), GREY)


def test_eight_bits_are_not_stretched(tmp_path):
    dull = GREY // 2 + 30
    assert_array_equal(read(save(tmp_path / "a.png", dull)), dull)
    assert_array_equal(read(write_dicom(tmp_path / "a.dcm", dull)), dull)
    assert_array_equal(read(save(tmp_path / "widened.png", dull.astype(np.uint16) * 257)), dull)


def test_colour_becomes_luma(tmp_path):
    primaries = 255 * np.eye(3, dtype=np.uint8)[None].repeat(2, axis=0)
    assert read(save(tmp_path / "a.png", primaries))[0].tolist() == [76, 150, 29]
    assert read(write_dicom(tmp_path / "a.dcm", primaries, photometric="RGB"))[0].tolist() == [76, 150, 29]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bits_are_scaled_by_the_range_in_use(tmp_path, name):
    assert_allclose(read(save(tmp_path / name, WIDE * 12 + 700)), GREY, atol=1e-4)


@pytest.mark.parametrize(("codec", "layout"), [("png", "rgb48be"), ("png", "ya16be"), ("tiff", "rgb48le")])
def test_sixteen_bit_channels_keep_their_low_bytes(tmp_path, codec, layout):
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *GREY.shape, layout
    frame = av.VideoFrame.from_ndarray(RGB.astype(np.uint16) * 16, format="rgb48le")
    (tmp_path / "a").write_bytes(bytes((encoder.encode(frame) + encoder.encode())[0]))
    assert_allclose(read(tmp_path / "a"), GREY, atol=0.3)


def test_tiff_in_which_white_is_zero(tmp_path):
    path = save(tmp_path / "a.tif", 4080 - WIDE * 16, tiffinfo={ExifTags.Base.PhotometricInterpretation: 0})
    assert_allclose(read(path), GREY, atol=1e-4)


def test_nan_pixels_are_refused(tmp_path):
    path = save(tmp_path / "a.tif", np.where(GREY == 255, np.nan, GREY).astype(np.float32))
    assert_refused(read_radiograph, path, "NaN")


def test_png_palette_is_applied(tmp_path):
    image = Image.fromarray(255 - GREY)
    image.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    image.save(tmp_path / "a.png")
    assert_array_equal(read(tmp_path / "a.png"), GREY)


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_dicom_palette_is_applied(tmp_path, factor):
    table = (np.arange(255, -1, -1) * factor).astype("<u2").tobytes()
    tags = {}
    for colour in ("Red", "Green", "Blue"):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{colour}PaletteColorLookupTableData"] = table
    assert_array_equal(
        read(write_dicom(tmp_path / "a", 255 - GREY, photometric="PALETTE COLOR", **tags)), GREY
    )


@pytest.mark.parametrize(("name", "pixels"), [("a.jpg", GREY), ("a.tif", GREY), ("a.png", WIDE * 16)])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(tmp_path, name, pixels, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_allclose(read(save(tmp_path / name, np.rot90(pixels, turns), exif=exif)), GREY, atol=5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("LINEAR", [0, 0, 255 * 100 / 199, 255, 255]),
        ("LINEAR_EXACT", [0, 0, 127.5, 255, 255]),
        ("SIGMOID", 255 / (1 + np.exp(-4 * np.array([-200, -100, 0, 100, 400]) / 200))),
    ],
)
def test_first_window_is_applied_after_one_rescale(tmp_path, function, expected):
    stored = np.array([[50, 100, 150, 200, 350]] * 2, np.uint16)
    tags = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": [200, 5], "WindowWidth": [200, 5]}
    path = write_dicom(tmp_path / "a", stored, VOILUTFunction=function, **tags)
    assert_allclose(read(path)[0], expected, atol=1e-4)


def test_voi_table_is_applied(tmp_path):
    table = item(LUTDescriptor=[3, 10, 12])
    table.add_new("LUTData", "US", [0, 819, 4095])
    path = write_dicom(tmp_path / "a", np.array([[3, 11, 12, 900]], np.uint16), VOILUTSequence=[table])
    assert_allclose(read(path)[0], [0, 51, 255, 255])


def test_window_that_hides_everything_is_ignored(tmp_path, caplog):
    assert_allclose(read(write_dicom(tmp_path / "a", WIDE * 4, WindowCenter=9000, WindowWidth=100)), GREY)
    assert "window hides the whole image" in caplog.text


@pytest.mark.parametrize(
    ("tags", "spacing"),
    [
        ({"PixelSpacing": [0.2, 0.1], "ImagerPixelSpacing": [0.3, 0.4]}, (0.2, 0.1)),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.3, 0.4]}, (0.3, 0.4)),
        ({"PixelSpacing": [0, 0]}, None),
        ({"PixelSpacing": ""}, None),
    ],
)
def test_dicom_spacing(tmp_path, tags, spacing):
    image = read_radiograph(write_dicom(tmp_path / "a", GREY, **tags))
    assert image.meta["has_spacing"] is (spacing is not None)
    assert_allclose(image.affine, np.diag([*(spacing or (1, 1)), 1, 1]))


def test_missing_decoder_is_named(tmp_path):
    if "pylibjpeg" in pydicom.pixels.get_decoder(uid.JPEGExtended12Bit).available_plugins:
        pytest.skip("the optional decoder is installed")
    path = write_dicom(tmp_path / "a", WIDE, syntax=uid.JPEGExtended12Bit)
    assert_refused(read_radiograph, path, "pylibjpeg-libjpeg.*GPL")


def test_wrong_things_are_refused(tmp_path):
    stack = save(tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(GREY)])
    assert_refused(read_radiograph, stack, "several images")
    assert_refused(read_radiograph, write_dicom(tmp_path / "ct", GREY, "CT"), "CT.*not a radiograph")
    assert_refused(read_radiograph, write_cine(tmp_path / "us", movie()), "12 frames.*not a radiograph")
    assert_refused(read_radiograph, save(tmp_path / "a.gif"), "Use PNG, JPEG, TIFF")
    assert_refused(read_radiograph, tmp_path, "folder")


def test_preview_page_is_ignored(tmp_path):
    path = save(tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(GREY[::4, ::4])])
    assert_array_equal(read(path), GREY)


def test_png_with_a_wrong_checksum_is_refused(tmp_path):
    content = bytearray(save(tmp_path / "a.png").read_bytes())
    content[-13] ^= 1
    (tmp_path / "a.png").write_bytes(content)
    assert_refused(read_radiograph, tmp_path / "a.png", "damaged")


def test_failing_decoder_logs_no_traceback(tmp_path, caplog):
    path = write_dicom(tmp_path / "a", GREY, syntax=uid.JPEGBaseline8Bit)
    path.write_bytes(path.read_bytes().replace(b"\xff\xd8\xff", b"abc"))
    assert_refused(read_radiograph, path, "damaged")
    assert "Traceback" not in caplog.text


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_dicom_cut_anywhere_is_called_damaged(tmp_path):
    for fraction in np.linspace(0.05, 0.99, 60):
        assert_refused(read_radiograph, cut(write_dicom(tmp_path / "a", GREY[:4]), fraction), "damaged")


RAMP = np.arange(4096, dtype=np.uint16).reshape(32, 128)


@pytest.mark.parametrize(
    ("bits", "representation", "content", "loss"),
    [
        (8, "US", (RAMP.ravel() // 16).tolist(), 1),
        (8, "OW", (RAMP // 16).astype("<u2").tobytes(), 1),
        (8, "OW", (RAMP // 16).astype(np.uint8).tobytes(), 1),
        (16, "OW", RAMP.astype("<u2").tobytes(), 1e-4),
        (10, "OW", RAMP.astype("<u2").tobytes(), 1e-4),
    ],
    ids=["8 bits", "8 bits in words", "8 bits packed", "12 bits declared 16", "12 bits declared 10"],
)
@pytest.mark.parametrize("keyword", ["VOILUTSequence", "ModalityLUTSequence"])
def test_tables_of_any_depth(tmp_path, keyword, bits, representation, content, loss):
    table = item(LUTDescriptor=[4096, 0, bits])
    table.add_new("LUTData", representation, content)
    assert_allclose(
        read(write_dicom(tmp_path / "a", RAMP, **{keyword: [table]})), RAMP / 4095 * 255, atol=loss
    )


@pytest.mark.parametrize("width", [1, 30])
@pytest.mark.parametrize("name", ["a.png", "a.dcm"])
def test_a_marker_far_above_the_image_does_not_darken_it(tmp_path, name, width):
    marked = np.pad(RAMP, ((0, 0), (0, width)), constant_values=65535)
    path = (save if name == "a.png" else write_dicom)(tmp_path / name, marked)
    assert_allclose(read(path), np.minimum(marked, 4095) / 4095 * 255, atol=1e-4)


def test_a_long_tail_is_no_marker(tmp_path):
    skewed = (1000 * np.exp(np.linspace(0, 2, 4096) ** 6 / 16)).astype(np.uint16).reshape(32, 128)
    assert_allclose(read(save(tmp_path / "a.png", skewed)), (skewed - 1000) / np.ptp(skewed) * 255, atol=1e-4)


@pytest.mark.parametrize(
    ("padding", "stated", "photometric"),
    [
        (-32768, {"PixelPaddingValue": ("SS", -32768)}, "MONOCHROME2"),
        (-2000, {"PixelPaddingValue": ("US", 2**16 - 2000)}, "MONOCHROME2"),
        (-2000, {"PixelPaddingValue": ("SS", -2000)}, "MONOCHROME1"),
        (5000, {"PixelPaddingValue": ("SS", 6000), "PixelPaddingRangeLimit": ("SS", 4500)}, "MONOCHROME2"),
    ],
)
def test_padding_is_black_and_left_out_of_the_range(tmp_path, padding, stated, photometric):
    stored = (4095 - RAMP if photometric == "MONOCHROME1" else RAMP).astype(np.int16)
    path = write_dicom(tmp_path / "a", np.pad(stored, 3, constant_values=padding), photometric=photometric)
    dataset = pydicom.dcmread(path)
    for keyword, element in stated.items():
        dataset.add_new(keyword, *element)
    dataset.save_as(path)
    assert_allclose(read(path), np.pad(RAMP / 4095 * 255, 3), atol=1e-4)


@pytest.mark.parametrize(
    ("orientation", "stored", "mirrored"),
    [
        (["L", "F"], GREY, False),
        (["R", "H"], GREY[::-1, ::-1], False),
        (["RP", "HA"], GREY[::-1, ::-1], False),
        (["F", "R"], GREY.T[::-1], False),
        (["H", "L"], GREY.T[:, ::-1], False),
        (["R", "F"], GREY[:, ::-1], True),
        (["L", "H"], GREY[::-1], True),
        (["F", "L"], GREY.T, True),
        (["P", "F"], GREY, False),
        (["A", "H"], GREY[::-1, ::-1], False),
        (["A", "R"], GREY, False),
        ("", GREY, False),
    ],
)
def test_patient_orientation_is_applied(tmp_path, caplog, orientation, stored, mirrored):
    spacing = [0.2, 0.1] if stored.shape == GREY.shape else [0.1, 0.2]
    image = read_radiograph(
        write_dicom(tmp_path / "a", stored, PatientOrientation=orientation, PixelSpacing=spacing)
    )
    assert_array_equal(image[0], GREY)
    assert_allclose(image.affine, np.diag([0.2, 0.1, 1, 1]))
    assert_leads_back(image, stored)
    assert ("mirrored" in caplog.text) is mirrored


def test_a_mammogram_is_left_as_it_hangs(tmp_path):
    assert_array_equal(read(write_dicom(tmp_path / "a", GREY, "MG", PatientOrientation=["P", "H"])), GREY)


@pytest.mark.parametrize("intent", ["FOR PROCESSING", "FOR PRESENTATION"])
def test_raw_detector_data_is_warned_of(tmp_path, caplog, intent):
    read(write_dicom(tmp_path / "a", GREY, "DX", PresentationIntentType=intent))
    assert ("raw detector data" in caplog.text) is (intent == "FOR PROCESSING")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_source_geometry_undoes_exif(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_leads_back(read_radiograph(save(tmp_path / name, exif=exif)), GREY)
