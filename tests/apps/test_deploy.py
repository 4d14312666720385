"""The app on the real SDK: once as a process of its own, and otherwise in this one."""

import os
import shutil
import subprocess

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

from afpe_monai.cli import main
from tests.apps.helpers import (
    COMMAND,
    REASON,
    drop_a_weight,
    edit_metadata,
    hounsfield,
    predicted,
)
from tests.bundle_maker import make_bundle, make_familiar, make_segmenter
from tests.data.readers import builders
from tests.hearts import real_beat

ORGANS = (
    "liver kidney-right kidney-left femur-right femur-left bladder heart lung-right lung-left spleen pancreas"
)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    names = {"ct": "organ3d_afpe", "chest": "chestx_afpe", "echo": "echonet_afpe"}
    return {kind: make_bundle(name, tmp_path_factory.mktemp(kind)) for kind, name in names.items()}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def deploy(source, tmp_path, capsys):
    """Run the command. Expect an `error` if one is given, and return the reports by PatientID."""

    def run(bundle, *options, error=None, source=source):
        arguments = ["deploy", *map(str, [bundle, source, "--output", tmp_path / "out", *options])]
        if error is None:
            main(arguments)
        else:
            with pytest.raises(SystemExit, match="1"):
                main(arguments)
            assert error in capsys.readouterr().err.partition("Error: ")[2]
        return read_reports(tmp_path / "out")

    return run


def identity(patient, **changes):
    return {
        "PatientID": patient,
        "PatientName": f"Name^{patient}",
        "PatientBirthDate": "19700102",
        "PatientSex": "F",
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=["study", patient]),
        "SeriesInstanceUID": uid.generate_uid(entropy_srcs=["series", patient]),
        "StudyDate": "20200304",
        "StudyTime": "101112",
        "StudyID": "S1",
        "AccessionNumber": f"A-{patient}",
    } | changes


def write_ct(folder, patient, **options):
    names = [f"{patient}{index}.dcm" for index in range(10)]
    return builders.write_series(folder, hounsfield(ord(patient)), names=names, **identity(patient) | options)


def write_scan(kind, folder, patient, **tags):
    if kind == "ct":
        return write_ct(folder, patient, **tags)
    if kind == "echo":
        return builders.write_cine(folder / f"{patient}.dcm", builders.movie(40), **identity(patient, **tags))
    tags = {"photometric": "MONOCHROME1"} | identity(patient, **tags)
    return builders.write_dicom(folder / f"{patient}.dcm", builders.picture(), **tags)


def read_reports(folder):
    reports = [pydicom.dcmread(file) for file in folder.glob("*")]
    by_patient = {report.PatientID: report for report in reports}
    assert len(by_patient) == len(reports)
    return by_patient


def items(report, value_type):
    return [item for item in report.ContentSequence if item.ValueType == value_type]


def scores(report):
    return {
        item.ConceptNameCodeSequence[0].CodeMeaning: float(item.MeasuredValueSequence[0].NumericValue)
        for item in items(report, "NUM")
    }


def text(report):
    return "\n".join(item.TextValue for item in items(report, "TEXT"))


def cited(report):
    [study] = report.CurrentRequestedProcedureEvidenceSequence
    [series] = study.ReferencedSeriesSequence
    return series.SeriesInstanceUID, {item.ReferencedSOPInstanceUID for item in series.ReferencedSOPSequence}


def assert_scores_of_predict(report, bundle, *arguments):
    [expected] = predicted(bundle, *arguments)
    assert scores(report) == pytest.approx(expected, rel=1e-6)


def test_two_patients_series_in_one_folder_through_the_sdks_variables(bundles, source, tmp_path):
    write_ct(source, "A")
    write_ct(source, "B")
    paths = {"MODEL": bundles["ct"], "INPUT": source, "OUTPUT": tmp_path / "out"}
    environment = os.environ | {f"HOLOSCAN_{name}_PATH": str(path) for name, path in paths.items()}
    result = subprocess.run(
        [COMMAND, "deploy"], env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    reports = read_reports(tmp_path / "out")
    assert reports.keys() == {"A", "B"}
    assert scores(reports["A"]) != pytest.approx(scores(reports["B"]), rel=1e-3)
    for patient, report in reports.items():
        assert list(scores(report)) == ORGANS.split()
        assert_scores_of_predict(report, bundles["ct"], write_ct(tmp_path / patient, patient))
        slices = {pydicom.dcmread(file).SOPInstanceUID for file in source.glob(f"{patient}*")}
        assert cited(report) == (identity(patient)["SeriesInstanceUID"], slices)


@pytest.mark.parametrize(
    ("kind", "output", "unit"), [("ct", "liver", "1"), ("chest", "Atelectasis", "1"), ("echo", "ef", "%")]
)
def test_a_scan_gets_a_report_in_its_study(deploy, bundles, source, tmp_path, kind, output, unit):
    scan = write_scan(kind, source, "A")
    report = deploy(bundles[kind])["A"]
    assert_scores_of_predict(report, bundles[kind], scan)
    assert output in scores(report)
    assert items(report, "NUM")[0].MeasuredValueSequence[0].MeasurementUnitsCodeSequence[0].CodeValue == unit

    carried = identity("A")
    assert report.SeriesInstanceUID != carried.pop("SeriesInstanceUID") == cited(report)[0]
    assert {keyword: report.get(keyword) for keyword in carried} == carried
    assert "research only" in report.ContentSequence[0].TextValue
    assert "research only" in report.SeriesDescription
    assert "SYNTHETIC" not in str(report)
    assert isinstance(highdicom.sr.srread(report.filename), highdicom.sr.EnhancedSR)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("chest", "chest_monochrome1_jpeg2000.dcm"), ("echo", "echo_cine_ybr.dcm")],
)
def test_real_dicom(deploy, bundles, real_data, kind, name):
    scan = real_data / "dicom" / name
    [report] = deploy(bundles[kind], source=scan).values()
    assert_scores_of_predict(report, bundles[kind], scan)


def test_each_radiograph_of_one_series_gets_its_own_report(deploy, bundles, source):
    files = {
        "A": write_scan("chest", source, "A", SeriesInstanceUID="1.2.3"),
        "B": write_scan("chest", source, "B", SeriesInstanceUID="1.2.3", photometric="MONOCHROME2"),
    }
    reports = deploy(bundles["chest"])
    for patient, file in files.items():
        assert_scores_of_predict(reports[patient], bundles["chest"], file)
        assert cited(reports[patient])[1] == {pydicom.dcmread(file).SOPInstanceUID}


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize(
    "tags",
    [
        {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Zoë"},
        {"SpecificCharacterSet": ["", "ISO 2022 IR 87"], "PatientName": "Yamada^Tarou=山田^太郎"},
        {"PatientSex": "U", "PatientBirthDate": "1970.01.02"},
    ],
)
def test_identity_is_carried_as_it_stands(deploy, bundles, source, tags):
    write_scan("chest", source, "A", **tags)
    report = deploy(bundles["chest"])["A"]
    for keyword in tags.keys() - {"SpecificCharacterSet"}:
        assert str(report.get(keyword)) == tags[keyword]


def test_blanked_uids_give_a_new_study_and_say_so(deploy, bundles, source):
    write_ct(source, "A", StudyInstanceUID="", SeriesInstanceUID="")
    report = deploy(bundles["ct"])["A"]
    assert report.StudyInstanceUID.is_valid
    assert "cannot refer to its images" in text(report)
    assert not items(report, "IMAGE")


def test_synthetic_weights_and_warnings_are_in_the_report(deploy, source, tmp_path):
    bundle = edit_metadata(make_bundle("organ3d_afpe", tmp_path / "run"), synthetic=True)
    write_ct(source, "A", ImagePositionPatient=lambda index: [0, 0, 2 * max(index, 2 * index - 5)])
    report = deploy(bundle)["A"]
    assert report.SeriesDescription.startswith("SYNTHETIC")
    assert "rests on generated phantoms" in text(report)
    assert "so it is resampled" in text(report)
    assert str(tmp_path) not in text(report)


def test_a_class_name_that_dicom_cannot_hold_as_it_is(deploy, source, tmp_path):
    bundle = edit_metadata(make_bundle("chestx_afpe", tmp_path / "run"), first_output="Ödem\\" + "x" * 70)
    write_scan("chest", source, "A")
    [name] = items(deploy(bundle)["A"], "NUM")[0].ConceptNameCodeSequence
    assert name.LongCodeValue == "Ödem " + "x" * 70
    assert name.CodeMeaning == "Ödem " + "x" * 58


def test_spacing_reaches_the_bundle(deploy, source, tmp_path):
    bundle = make_bundle("echonet_afpe", tmp_path / "run", coordinates="physical")
    scan = write_scan("echo", source, "A")
    assert not deploy(bundle, error="states no spacing")
    assert_scores_of_predict(deploy(bundle, "--spacing", 2)["A"], bundle, scan, "--spacing", 2)


def test_other_modalities_are_skipped_unless_asked_for(deploy, source, tmp_path):
    bundle = make_bundle("organ3d_afpe", tmp_path / "run", intensity="percentile")
    write_ct(source, "M", modality="MR")
    write_scan("chest", source, "X")
    builders.write_nifti(source / "ct.nii.gz", hounsfield(0))
    assert not deploy(bundle, error="Found no DICOM volume of modality CT")
    assert deploy(bundle, "--modalities", "ct,mr").keys() == {"M"}


def test_no_usable_series_is_an_error(deploy, bundles, source):
    assert not deploy(bundles["ct"], error="no such file or folder")
    source.mkdir()
    assert not deploy(bundles["ct"], error="Found no volume")
    write_scan("chest", source, "A")
    assert not deploy(bundles["echo"], error="Found no video")
    assert not deploy(bundles["echo"], source=source / "A.dcm", error="is not a video")


def lose_a_slice(folder):
    (folder / "A4.dcm").unlink()


def cut_a_slice(folder):
    builders.cut(folder / "A9.dcm", 0.8)


def split_the_series(folder):
    (folder / "rest").mkdir()
    for index in range(5):
        shutil.move(folder / f"A{index}.dcm", folder / "rest")


def add_a_strangers_slices(folder):
    write_ct(folder, "C", origin=(0, 0, 25), SeriesInstanceUID=identity("A")["SeriesInstanceUID"])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lose_a_slice, "slices are missing"),
        (cut_a_slice, "cut short"),
        (split_the_series, "also in another folder"),
        (add_a_strangers_slices, "differ in PatientID"),
    ],
)
def test_a_spoilt_series_gets_no_report_and_stops_no_other(deploy, bundles, source, spoil, cause):
    spoil(write_ct(source / "a", "A"))
    good = write_ct(source / "b", "B")
    reports = deploy(bundles["ct"], error=cause)
    assert reports.keys() == {"B"}
    assert_scores_of_predict(reports["B"], bundles["ct"], good)


def test_an_output_that_cannot_be_written(deploy, bundles, source, tmp_path):
    write_scan("chest", source, "A")
    (tmp_path / "out").touch()
    assert not deploy(bundles["chest"], error="Cannot write")


def test_unfit_bundles_are_refused(deploy, source, tmp_path):
    write_ct(source, "A")
    assert not deploy(drop_a_weight(make_bundle("organ3d_afpe", tmp_path / "a")), error="lacks head.weight")
    assert not deploy(make_bundle("feret_mlp", tmp_path / "b"), error="reads label maps")


def test_a_fault_inside_an_operator_is_not_swallowed(deploy, bundles, source, monkeypatch):
    write_scan("chest", source, "A")
    monkeypatch.setattr("afpe_monai.zoo.deploy.app.build_report", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        deploy(bundles["chest"])


def test_the_report_says_whether_the_scan_is_unfamiliar(deploy, source, tmp_path):
    scans = [write_ct(tmp_path / patient, patient) for patient in "ABCD"]
    bundle = make_familiar(make_bundle("organ3d_afpe", tmp_path / "run"), scans)
    write_ct(source / "usual", "A")
    write_ct(source / "coarse", "B", spacing=(5, 8, 25))
    reports = deploy(bundle)
    for patient, answer in (("A", "No"), ("B", "Yes")):
        [flag] = items(reports[patient], "CODE")
        assert flag.ConceptCodeSequence[0].CodeMeaning == answer
        assert ("The scan is unfamiliar" in text(reports[patient])) == (answer == "Yes")
    assert isinstance(highdicom.sr.srread(reports["B"].filename), highdicom.sr.EnhancedSR)


def test_two_echoes_are_two_channels(deploy, source, tmp_path):
    bundle = make_bundle("organ3d_afpe", tmp_path / "run", num_channels=2, intensity="percentile")
    for echo in (1, 2):
        names = [f"{echo}_{index}.dcm" for index in range(10)]
        tags = identity("A", modality="MR", EchoTime=10 * echo)
        builders.write_series(source, hounsfield(echo), names=names, **tags)
    report = deploy(bundle, "--modalities", "MR")["A"]
    assert_scores_of_predict(report, bundle, source)
    assert len(cited(report)[1]) == 20


@pytest.mark.parametrize("overlay", ["baseline", "pretrained"])
def test_other_networks_are_served(deploy, source, tmp_path, overlay):
    bundle, scan = make_bundle("organ3d_afpe", tmp_path / "run", overlay), write_ct(source, "A")
    report = deploy(bundle)["A"]
    assert_scores_of_predict(report, bundle, scan)
    assert not items(report, "CODE")  # It has no statistics, so it cannot tell what is unfamiliar.


@pytest.mark.parametrize("steps", [[2.5] * 9, [2.5] * 5 + [5] * 4], ids=["even", "two steps"])
def test_a_series_gives_a_seg_that_highdicom_reads_back_voxel_for_voxel(deploy, source, tmp_path, steps):
    bundle, depths = make_segmenter(tmp_path / "bundle"), np.cumsum([0, *steps])
    axes = [[0, 1, 0], [0, 0, -1], [1, 0, 0]]  # sagittal, with the files against the normal
    place = {"ImagePositionPatient": lambda index: [depths[index], 3, 4], "FrameOfReferenceUID": "1.2.3"}
    write_ct(source, "Ä", axes=axes, SpecificCharacterSet="ISO_IR 192", StudyID=None, **place)
    [seg] = deploy(bundle).values()
    assert (seg.Modality, seg.PatientName, seg.FrameOfReferenceUID) == ("SEG", "Name^Ä", "1.2.3")
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["shell", "core"]

    predicted(bundle, source, "--segmentations", tmp_path / "maps")
    expected, read = nibabel.load(tmp_path / "maps/in.nii.gz"), highdicom.seg.segread(seg.filename)
    for header in map(pydicom.dcmread, source.iterdir()):
        position = np.multiply(header.ImagePositionPatient, [-1, -1, 1])
        index = round(nibabel.affines.apply_affine(np.linalg.inv(expected.affine), position)[2])
        [plane] = read.get_pixels_by_source_instance([header.SOPInstanceUID], combine_segments=True)
        np.testing.assert_array_equal(np.array([0, 1, 4])[plane], expected.dataobj[..., index].T)
    assert set(np.unique(expected.dataobj)) == {0, 1, 4}


def test_a_cine_stack_gives_a_seg_for_each_time_and_a_report(source, tmp_path):
    for time in range(2):
        names = [f"{time}_{index}.dcm" for index in range(10)]
        tags = identity("A", modality="MR", TriggerTime=300 * time, FrameOfReferenceUID="1.2.3")
        builders.write_series(source, hounsfield(time) + 300, (3, 3, 10), names=names, **tags)
    main(["deploy", "heart_mr_afpe", str(source), "--output", str(tmp_path / "out")])
    results = sorted(map(pydicom.dcmread, (tmp_path / "out").iterdir()), key=lambda each: each.Modality)
    assert [each.Modality for each in results] == ["SEG", "SEG", "SR"]
    for seg in results[:2]:
        own = {pydicom.dcmread(file).SOPInstanceUID for file in source.glob(f"{seg.InstanceNumber - 1}_*")}
        assert {each for *_, each in highdicom.seg.segread(seg.filename).get_source_image_uids()} == own
    assert not scores(results[2])
    assert "No volumes or EF" in text(results[2])


@pytest.mark.parametrize("form", ["series by slice", "file by slice", "file by time"])
def test_a_heart_gets_the_numbers_of_predict_with_their_units(real_data, source, tmp_path, form):
    beat, spacing = real_beat(real_data)
    tags = identity("A", FrameOfReferenceUID="1.2.3", PatientSize=1.8, PatientWeight=80)
    del tags["SeriesInstanceUID"]
    builders.write_mr_cine(source, beat, form, True, spacing, step_ms=300, shifts={3: (3, 0, 0)}, **tags)
    main(["deploy", "heart_mr_afpe", str(source), "--output", str(tmp_path / "out")])
    [report] = [each for each in map(pydicom.dcmread, (tmp_path / "out").iterdir()) if each.Modality == "SR"]
    assert_scores_of_predict(report, "heart_mr_afpe", source)
    units = [item.MeasuredValueSequence[0].MeasurementUnitsCodeSequence[0] for item in items(report, "NUM")]
    assert {unit.CodeValue for unit in units} == {"mL", "%", "g", "1", "m2", "mL/m2", "g/m2"}


def test_half_a_heart_gets_a_seg_and_a_report_with_the_reason(real_data, source, tmp_path):
    beat, spacing = real_beat(real_data)
    builders.write_mr_cine(
        source, beat[:1, ..., :5], spacing=spacing, **identity("A", FrameOfReferenceUID="1.2")
    )
    main(["deploy", "heart_mr_afpe", str(source), "--output", str(tmp_path / "out")])
    seg, report = sorted(map(pydicom.dcmread, (tmp_path / "out").iterdir()), key=lambda each: each.Modality)
    assert (seg.Modality, scores(report)) == ("SEG", {})
    assert "base to apex" in text(report)


def test_each_seg_of_an_enhanced_cine_cites_the_frames_of_its_own_time(source, tmp_path):
    shared = builders.item(
        PlaneOrientationSequence=[builders.item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[builders.item(PixelSpacing=[3, 3], SliceThickness=10)],
    )
    per_frame = [
        builders.item(
            PlanePositionSequence=[builders.item(ImagePositionPatient=[0, 0, 10 * index])],
            FrameContentSequence=[builders.item(TemporalPositionIndex=time)],
        )
        for index in range(10)
        for time in (1, 2)
    ]
    tags = identity("A", SOPClassUID=uid.EnhancedMRImageStorage, FrameOfReferenceUID="1.2.3")
    tags |= {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
    builders.write_dicom(source / "cine.dcm", hounsfield(0, (20, 18, 20)) + 300, "MR", **tags)
    main(["deploy", "heart_mr_afpe", str(source), "--output", str(tmp_path / "out")])
    segs = [each for each in map(pydicom.dcmread, (tmp_path / "out").iterdir()) if each.Modality == "SEG"]
    frames = {
        seg.InstanceNumber: {
            item.ReferencedFrameNumber
            for group in seg.PerFrameFunctionalGroupsSequence
            for item in group.DerivationImageSequence[0].SourceImageSequence
        }
        for seg in segs
    }
    assert frames == {1: set(range(1, 21, 2)), 2: set(range(2, 21, 2))}


def test_a_radiograph_gives_a_seg_and_a_video_without_an_ef_says_why(deploy, source):
    write_scan("echo", source, "A")
    write_scan("chest", source, "B")
    results = deploy("heart_echo_afpe", "--modalities", "US,CR")
    assert "No EF" in text(results["A"])
    assert not scores(results["A"])
    assert (results["B"].Modality, results["B"].Rows, results["B"].Columns) == ("SEG", 40, 60)


@pytest.mark.parametrize("segments", [False, True])
def test_a_scan_without_a_number_gets_a_report_with_the_reason_alone(deploy, source, tmp_path, segments):
    write_ct(source, "A", modality="MR", FrameOfReferenceUID="1.2.3")
    bundle = make_segmenter(tmp_path / "run", intensity="hu") if segments else "organ3d_afpe"
    [report] = deploy(bundle, "--modalities", "MR").values()
    assert (report.Modality, report.PatientID, len(cited(report)[1])) == ("SR", "A", 10)
    assert REASON in items(report, "TEXT")[-1].TextValue
    assert not items(report, "NUM") + items(report, "CODE")


def test_a_whole_real_ct_is_no_organ(deploy, real_data):
    [report] = deploy("organ3d_afpe", source=real_data / "dicom/ct_abdomen").values()
    assert "mask" in items(report, "TEXT")[-1].TextValue
    assert not items(report, "NUM")


def test_a_series_of_two_acquisitions_is_refused_as_that(deploy, bundles, source):
    for number, names in {1: "abcdefghij", 2: "klmnopqrst"}.items():
        builders.write_series(
            source, hounsfield(number), names=names, AcquisitionNumber=number, **identity("A")
        )
    assert not deploy(bundles["ct"], error="holds several acquisitions")
