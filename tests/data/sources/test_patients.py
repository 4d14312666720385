import re

import pytest
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ImplicitVRLittleEndian

from afpe_monai.data.cohorts import load_cohort
from afpe_monai.data.identity import scan_digest
from afpe_monai.data.sources.patients import patient_key
from afpe_monai.data.sources.splits import make_folds, write_split
from afpe_monai.errors import InputError
from afpe_monai.tables import write_table
from tests.data.sources.manifests import cases, ids, parts_of

NAMES = ("Adler", "Berg", "Cole", "Diaz", "Eng", "Falk", "Gray", "Holm", "Ito", "Jung", "Kaya", "Lund")


@pytest.fixture
def load(tmp_path):
    """Twelve patients with two scans each. `path` and `cells` are formatted with what is known of a scan."""

    def load(path="{row}.png", cells=None, write=None, phases=("ED", "ES"), **options):
        rows, cells = [], cells or {}
        for row, (number, phase) in enumerate((n, phase) for n in range(12) for phase in phases):
            known = {"name": NAMES[number], "number": number, "phase": phase, "row": row}
            known |= {"label": "ab"[number % 2], "split": ("train", "val", "test")[number % 3]}
            file = tmp_path / path.format(**known)
            file.parent.mkdir(parents=True, exist_ok=True)
            write(file, number) if write else file.write_text(str(file))
            texts = [cell(row) if callable(cell) else cell.format(**known) for cell in cells.values()]
            rows.append([path.format(**known), known["label"], *texts])
            load.owners[rows[-1][0]] = number
        write_table(tmp_path / "list.csv", ["image", "label", *cells], rows)
        return load_cohort("volume", manifest=tmp_path / "list.csv", **options)

    load.owners = {}
    return load


def assert_whole(cohort, owners):
    assert len({case.patient for case in cases(cohort)}) == 12
    for parts in (cohort.splits, make_folds(cohort, 3, seed=0)):
        assert list(parts_of(parts, owners.get).values()) == [1] * 12
    assert not cohort.caveats


@pytest.mark.parametrize(
    "column", ["PatID", "Patient Name", "case_id", "subject_no", "Patient No.", "Pat-Nr"]
)
def test_a_column_names_the_patient(load, column):
    cohort = load(cells={"group": "{label}", column: "{name}"} if column != "case_id" else {column: "{name}"})
    assert_whole(cohort, load.owners)
    assert f"the column {column}" in cohort.grouped_by


@pytest.mark.parametrize(
    ("path", "grouped_by"),
    [
        ("{name}/{phase}.nii.gz", "folder"),
        ("data/{label}/{name}/{phase}/scan.png", "folder"),
        ("{split}/{name}/{phase}.png", "folder"),
        ("images/patient{number:03}_{phase}.png", "the start of the file name"),
    ],
)
def test_paths_show_the_patient_where_case_ids_do_not(load, path, grouped_by):
    cohort = load(path, {"case_id": "{row}"})
    assert_whole(cohort, load.owners)
    assert cohort.grouped_by == grouped_by


@pytest.mark.parametrize("keyword", ["PatientID", "StudyInstanceUID"])
@pytest.mark.parametrize("path", ["{row}.dcm", "{row}/1.dcm"])
def test_dicom_headers_show_the_patient(load, keyword, path):
    def write(file, number):
        header = Dataset()
        header.update({"SOPClassUID": CTImageStorage, "SOPInstanceUID": "1.2", "PatientID": "anonymous"})
        header.update({keyword: f"1.2.{number}"})
        header.ensure_file_meta()
        header.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
        header.save_as(file, enforce_file_format=True)

    cohort = load(path, write=write)
    assert_whole(cohort, load.owners)
    assert "DICOM headers" in cohort.grouped_by


def test_ids_that_lost_their_zeros_are_one_patient(load):
    cohort = load(
        cells={"patient_id": lambda row: ["{:03}", "{}", "{:03}", "{}.0"][row % 4].format(row // 2)}
    )
    assert_whole(cohort, load.owners)


def test_spellings_of_an_id_match_and_other_ids_do_not():
    assert len({patient_key(name) for name in ("P-01", "p1", "P 001.", "P_1")}) == 1
    assert len({patient_key(name) for name in ("1_12", "11_2", "112", "1120", "0", "10")}) == 6


@pytest.mark.parametrize("path", ["{row}.png", "{label}/{row}.png", "{split}/scan_{row}.png"])
def test_unrelated_cases_claim_no_patients(load, path):
    cohort = load(path, {"patient_age": "{number}"})
    assert (cohort.grouped_by, {case.patient for case in cases(cohort)}) == ("", {None})
    assert cohort.caveats == ("No patient is known, so each case counts as a patient of its own.",)


@pytest.mark.parametrize(
    ("path", "cells", "message"),
    [
        ("{phase}/{name}.png", {}, "lie in 2 folders"),
        ("{row}.png", {"Code": "{name}"}, "--patient_column 'Code'"),
        ("{row}.png", {"Patient ID (anon)": "{name}"}, "share their Patient ID"),
        ("{row}.png", {"group": "{label}"}, "group has only 2 value"),
        ("{row}.png", {"patient": lambda row: "" if row % 2 else row}, "patient is empty for 12 case"),
    ],
)
def test_doubt_stops_until_the_setting_decides(load, path, cells, message):
    with pytest.raises(InputError, match=message):
        load(path, cells)
    assert load(path, cells, patient_column="by_case").grouped_by == ""


def test_the_setting_names_a_column_or_the_folders(load):
    assert_whole(load(cells={"Code": "{name}", "patient": "{row}"}, patient_column="code"), load.owners)
    slices = {"path": "{name}/{phase}.png", "phases": range(13)}
    with pytest.raises(InputError, match="by_folder"):
        load(**slices)
    assert_whole(load(**slices, patient_column="by_folder"), load.owners)
    with pytest.raises(InputError, match="no column 'Kode'"):
        load(patient_column="Kode")


def test_a_listed_split_with_a_patient_on_two_sides_must_be_asked_for(load):
    cells = {"patient": "{name}", "split": lambda row: "test" if row < 3 else "val" if row < 8 else "train"}
    with pytest.raises(InputError, match=r"by_case.\s+patient Berg: val and test$"):
        load(cells=cells)
    published = load(cells=cells, patient_column="by_case")
    assert ids(published)["test"] == ["0.png", "1.png", "2.png"]
    scored = load(cells=cells, task=published.task, evaluating=True)
    for cohort in (published, scored):
        assert not cohort.grouped_by
        assert any(re.match("DATA LEAK: 1 patient", text) for text in cohort.caveats)
        assert "Berg" not in str(cohort.caveats)


def test_evaluation_scores_every_case_that_is_new(load, tmp_path):
    first = load("{name}/{phase}.png")
    files = {"split_file": tmp_path / "split.csv", "learned_file": tmp_path / "learned.csv"}
    options = {"task": first.task, "evaluating": True, **files}
    everything = sorted(load.owners)
    unknown = load("{name}/{phase}.png", **options)
    assert ids(unknown) == {"train": [], "val": [], "test": everything}
    assert "no record" in unknown.caveats[0]

    write_table(files["learned_file"], ["id", "content"], [["old", scan_digest(tmp_path / "Berg/ED.png")]])
    rest = load("{name}/{phase}.png", **options)
    assert ids(rest)["test"] == [name for name in everything if "Berg" not in name]
    assert "2 case(s) are not scored" in rest.caveats[0]

    files["learned_file"].unlink()
    write_split(files["split_file"], first)
    grown = load("{name}/{phase}.png", phases=("ED", "ES", "later"), **options)
    assert {load.owners[name] for name in ids(grown)["test"]} == {load.owners[n] for n in ids(first)["test"]}
    assert len(load("new/{name}/{phase}.png", **options).splits["test"]) == 24
