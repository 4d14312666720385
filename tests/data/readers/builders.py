"""Writers of small synthetic files in each supported format. Each returns the path that it wrote."""

import io
from collections import defaultdict
from fractions import Fraction

import av
import nibabel
import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from pydicom.encaps import encapsulate

SOP_CLASSES = {
    "CR": uid.ComputedRadiographyImageStorage,
    "CT": uid.CTImageStorage,
    "MR": uid.MRImageStorage,
    "NM": uid.NuclearMedicineImageStorage,
    "US": uid.UltrasoundMultiFrameImageStorage,
}


def picture(rows=40, columns=60):
    """A smooth uint8 image that spans 0..255 and changes under every flip and turn."""
    y, x = np.mgrid[0 : 1 : rows * 1j, 0 : 1 : columns * 1j]
    return np.rint(255 * (0.7 * x + 0.3 * y**2)).astype(np.uint8)


def movie(frames=12, rows=32, columns=48):
    """uint8 (frames, rows, columns): `picture`, fading to half its brightness."""
    return np.rint(np.linspace(1, 0.5, frames)[:, None, None] * picture(rows, columns)).astype(np.uint8)


def numbered_volume(shape=(6, 5, 4)):
    """int16 values in LPS order, all different and some negative."""
    return (np.arange(np.prod(shape)).reshape(shape) - 50).astype(np.int16)


def item(**tags):
    """A DICOM data set with these keywords, as in a sequence."""
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_dicom(path, pixels, modality="CR", photometric="MONOCHROME2", syntax=None, **tags):
    """Write ([frames,] rows, columns[, 3]) pixels. `tags` override the header; `None` removes one.

    RLE, JPEG-LS, baseline JPEG (from RGB) and JPEG 2000 are really encoded. Others are only labelled.
    """
    colour = photometric == "RGB" or photometric.startswith("YBR")
    frames = pixels.reshape(-1, *pixels.shape[-3 if colour else -2 :])
    bits = 8 * pixels.itemsize
    dataset = item(
        SOPClassUID=SOP_CLASSES.get(modality, uid.SecondaryCaptureImageStorage),
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        Modality=modality,
        Rows=frames.shape[1],
        Columns=frames.shape[2],
        SamplesPerPixel=3 if colour else 1,
        PhotometricInterpretation=photometric,
        BitsAllocated=bits,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelRepresentation=int(pixels.dtype.kind == "i"),
    )
    if colour:
        dataset.PlanarConfiguration = 0
    if len(frames) > 1:
        dataset.NumberOfFrames = len(frames)
    dataset.file_meta = FileMetaDataset()
    _store_pixels(dataset, frames, syntax or uid.ExplicitVRLittleEndian)
    for keyword, value in tags.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _store_pixels(dataset, frames, syntax):
    if syntax in (uid.RLELossless, uid.JPEGLSLossless) or not syntax.is_compressed:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
        dataset.PixelData = frames.tobytes()
        if syntax.is_compressed:
            dataset.compress(syntax, generate_instance_uid=False)
        return
    options = {"format": "JPEG", "quality": 95, "subsampling": "4:2:2"}
    if syntax != uid.JPEGBaseline8Bit:
        options = {"format": "JPEG2000", "no_jp2": True}
    streams = [io.BytesIO() for _ in frames]
    for frame, stream in zip(frames, streams, strict=True):
        Image.fromarray(frame).save(stream, **options)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate([stream.getvalue() for stream in streams])


def compress_losslessly(path):
    """Turn an uncompressed DICOM file into lossless JPEG, which only GDCM encodes."""
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.Writer()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    reader.GetFile().GetDataSet().Replace(change.GetOutput().GetDataElement())
    reader.GetFile().GetHeader().SetDataSetTransferSyntax(change.GetTransferSyntax())
    writer.SetFile(reader.GetFile())
    writer.SetFileName(str(path))
    assert writer.Write()
    return path


def replace_frames(path, streams, syntax):
    """Put encoded `streams` in the place of a DICOM file's pixels."""
    dataset = dcmread(path)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.add_new("PixelData", "OB", encapsulate(streams))
    dataset.save_as(path)
    return path


def write_series(folder, volume, spacing=(0.5, 0.8, 2.5), axes=None, origin=(0, 0, 0), names=None, **tags):
    """Write `volume[column, row, slice]` as CT slices, named `names` or 000.dcm onward.

    `axes` holds the LPS direction of each array axis as a row. A tag may be a function of the slice's index.
    """
    axes = np.eye(3) if axes is None else np.asarray(axes, float)
    for index in range(volume.shape[2]):
        header = {
            "SeriesInstanceUID": uid.generate_uid(entropy_srcs=[str(folder)]),
            "InstanceNumber": index + 1,
            "PixelSpacing": [spacing[1], spacing[0]],
            "ImageOrientationPatient": axes[:2].ravel().round(6).tolist(),
            "ImagePositionPatient": (origin + index * spacing[2] * axes[2]).round(4).tolist(),
            "modality": "CT",
        } | {keyword: value(index) if callable(value) else value for keyword, value in tags.items()}
        write_dicom(folder / (names[index] if names else f"{index:03}.dcm"), volume[..., index].T, **header)
    return folder


CINE_FORMS = ("one series", "series by slice", "series by time", "file by slice", "file by time", "one file")


def write_mr_cine(
    folder,
    cine,
    form="one series",
    in_folders=False,
    spacing=(1.5, 1.5, 10),
    axes=None,
    origin=(0, 0, 0),
    shifts=(),
    first_number=1,
    step_ms=100,
    **tags,
):
    """Write `cine[time, column, row, slice]` in one of `CINE_FORMS`. `shifts` move slices, by their index."""
    axes, parts = np.eye(3) if axes is None else np.asarray(axes, float), defaultdict(list)
    for index, time in np.ndindex(cine.shape[-1], len(cine)):
        position = origin + index * spacing[2] * axes[2] + dict(shifts).get(index, 0)
        place = {"ImagePositionPatient": position.round(4).tolist()}
        part = {"slice": index, "time": time}.get(form.split()[-1], 0)
        parts[first_number + part].append((cine[time, ..., index].T, place, step_ms * time))
    orientation = {"ImageOrientationPatient": axes[:2].ravel().round(6).tolist()}
    measures = {"PixelSpacing": [spacing[1], spacing[0]], "SliceThickness": spacing[2]}
    study = uid.generate_uid(entropy_srcs=[str(folder)])
    for number, images in parts.items():
        own = folder / f"series{number}" if in_folders else folder
        header = {"StudyInstanceUID": study, "SeriesInstanceUID": f"{study[:50]}.{number}"}
        header |= {"SeriesNumber": number, "SeriesDescription": f"cine {number} sax"} | tags
        if "file" not in form:
            for instance, (pixels, place, time) in enumerate(images, 1):
                stated = place | orientation | measures | {"TriggerTime": time, "InstanceNumber": instance}
                write_dicom(own / f"{number}-{instance}.dcm", pixels, "MR", **stated | header)
            continue
        header["SharedFunctionalGroupsSequence"] = [
            item(PlaneOrientationSequence=[item(**orientation)], PixelMeasuresSequence=[item(**measures)])
        ]
        header["PerFrameFunctionalGroupsSequence"] = [
            item(
                PlanePositionSequence=[item(**place)],
                CardiacSynchronizationSequence=[item(NominalCardiacTriggerDelayTime=time)],
            )
            for _, place, time in images
        ]
        frames = np.stack([pixels for pixels, *_ in images])
        write_dicom(own / f"{number}.dcm", frames, "MR", SOPClassUID=uid.EnhancedMRImageStorage, **header)
    return folder


def write_cine(path, frames, **tags):
    """Write an ultrasound loop, at 50 frames a second unless `tags` say otherwise."""
    return write_dicom(path, frames, **{"modality": "US", "FrameTime": 20} | tags)


def write_mpeg_cine(path, frames, suffix=".mp4", codec="libx264", syntax=uid.MPEG4HP41, **tags):
    """Write an ultrasound loop whose pixels are a video file of this suffix."""
    video = write_video(path.with_name(f".stream{suffix}"), frames, codec=codec)
    return replace_frames(write_cine(path, frames, **tags), [video.read_bytes()], syntax)


def write_gif(path, frames, milliseconds=20):
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, duration=milliseconds)
    return path


def write_nifti(path, volume, spacing=(0.5, 0.8, 2.5), affine=None, **fields):
    """Write `volume`, in LPS order unless a RAS `affine` is given. `fields` overwrite those of the header."""
    if affine is None:
        affine = np.diag([-spacing[0], -spacing[1], spacing[2], 1])
    header = nibabel.Nifti1Image(volume, affine, dtype=volume.dtype).header
    for name, value in {"vox_offset": 352, **fields}.items():
        header[name] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    with nibabel.openers.Opener(str(path), "wb") as stream:
        stream.write(header.binaryblock + bytes(4) + volume.tobytes(order="F"))
    return path


def write_itk(path, volume, spacing=(0.5, 0.8, 2.5), axes=None, origin=(0, 0, 0), compress=False, **metadata):
    """Write `volume[i, j, k[, component]]` as NRRD or MetaImage. `axes` is as in `write_series`."""
    import SimpleITK

    image = SimpleITK.GetImageFromArray(volume.swapaxes(0, 2), isVector=volume.ndim == 4)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(np.transpose(np.eye(3) if axes is None else axes).ravel().astype(float).tolist())
    for key, value in metadata.items():
        image.SetMetaData(key, str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, str(path), compress)
    return path


def write_slicer_segments(path, layers, segments):
    """Write a .seg.nrrd from `layers[i, j, k[, layer]]` and a (name, layer, value) for each segment."""
    metadata = {
        f"Segment{index}_{key}": value
        for index, segment in enumerate(segments)
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=False)
    }
    return write_itk(path, layers.astype(np.uint8), compress=True, **metadata)


def write_with_nibabel(path, volume, kind, affine=None):
    """Write `volume` as one of nibabel's image classes, in LPS order unless a RAS `affine` is given."""
    kind(volume, np.diag([-0.5, -0.8, 2.5, 1]) if affine is None else affine).to_filename(path)
    return path


def write_seg(path, segments, names, kind="BINARY", **series):
    """Write `segments[column, row, slice, segment]` as DICOM SEG. `series` describes its CT."""
    import highdicom
    from pydicom.sr.codedict import codes

    study = dict.fromkeys(
        ["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"], ""
    )
    study |= {"StudyID": "", "StudyDate": "", "StudyTime": "", "ReferringPhysicianName": ""}
    study |= {"StudyInstanceUID": "1.2", "FrameOfReferenceUID": "1.3", "SliceThickness": 2.5}
    scan = write_series(path.parent / ".scan", np.zeros(segments.shape[:3], np.int16), **study | series)
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    sources = [dcmread(file) for file in sorted(scan.iterdir())]
    pixels = segments.swapaxes(0, 2).astype(np.float32 if kind == "FRACTIONAL" else np.uint8)
    maker = dict.fromkeys(["manufacturer", "manufacturer_model_name", "software_versions"], "test")
    highdicom.seg.Segmentation(
        sources, pixels, kind, descriptions, "1.4", 1, "1.5", 1, device_serial_number="1", **maker
    ).save_as(path)
    return path


def write_video(
    path,
    frames,
    fps=50,
    codec=None,
    pixel_format=None,
    milliseconds=None,
    rotation=0,
    mirror=False,
    audio_seconds=0,
    options=None,
):
    """Write grey or RGB uint8 frames: Motion JPEG into .avi, else H.264, unless `codec` is given.

    `milliseconds` gives each frame's time. A player turns the frames by `rotation` degrees anticlockwise,
    then mirrors them. `options` go to the muxer.
    """
    codec = codec or ("mjpeg" if path.suffix.lower() == ".avi" else "libx264")
    tick = 1 / Fraction(fps) if milliseconds is None else Fraction(1, 1000)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w", container_options=options or {}) as container:
        quality = {"qmin": "1", "qmax": "2"} if "mpeg" in codec or codec == "mjpeg" else {"crf": "10"}
        stream = container.add_stream(codec, rate=Fraction(fps), options=quality)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixel_format or {"mjpeg": "yuvj420p", "ffv1": "gray"}.get(codec, "yuv420p")
        stream.codec_context.thread_count = 1
        stream.time_base = stream.codec_context.time_base = tick
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        audio = container.add_stream("aac", rate=8000, layout="mono") if audio_seconds else None
        for index, pixels in enumerate(frames):
            rgb = pixels if pixels.ndim == 3 else np.stack([pixels] * 3, axis=-1)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            frame.pts, frame.time_base = index if milliseconds is None else milliseconds[index], tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = np.zeros((1, int(8000 * audio_seconds)), np.float32)
            sound = av.AudioFrame.from_ndarray(silence, format="fltp", layout="mono")
            sound.sample_rate, sound.pts = 8000, 0
            container.mux(audio.encode(sound) + audio.encode())
    return path


def cut(path, fraction):
    """Keep only this fraction of a file, as an interrupted copy does."""
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    return path
