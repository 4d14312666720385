import json

import openpyxl
import pytest

from afpe_monai.data.cohorts import load_cohort, read_cases
from afpe_monai.data.sources.columns import find_image_columns
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Regression
from tests.data.sources.manifests import cases, ids, manifest, marks, touch

TWO_PHASES = "patient_id,ed,es,ef\np0,0.png,1.png,23.7\np1,2.png,3.png,60\n"


@pytest.fixture
def write(tmp_path):
    touch(tmp_path, "0.png", "1.png", "2.png", "3.png", "m.nii.gz")

    def write(content):
        path = tmp_path / ("list.csv" if isinstance(content, str) else "list.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def files(listed):
    return [[path.name for path in (case.scan, *case.channels)] for case in listed]


def test_a_workbook_gives_the_cohort_of_its_csv(read, tmp_path):
    book = openpyxl.Workbook()
    for row in [("image", "label"), *((f"{index}.png", index % 2) for index in range(20))]:
        book.active.append(row)
    book.save(tmp_path / "list.xlsx")
    cohort, plain = load_cohort("volume", manifest=tmp_path / "list.xlsx"), read(manifest("label", "01" * 10))
    assert (cohort.task, ids(cohort), marks(cohort)) == (Multiclass(("0", "1")), ids(plain), marks(plain))


def test_chexpert_paths_give_the_files_and_their_patients(read, tmp_path):
    names = [f"train/patient{index // 2:05}/study{index % 2}/view1_frontal.jpg" for index in range(40)]
    touch(tmp_path, *names)
    cohort = read("Path,Edema\n" + "".join(f"CheXpert-v1.0-small/{name},1\n" for name in names), "multilabel")
    assert (cases(cohort)[2].scan, cases(cohort)[2].patient) == (tmp_path / names[2], "patient00001")
    assert [len({case.patient for case in found}) for found in cohort.splits.values()] == [14, 3, 3]


def test_image_outranks_its_other_names_even_in_a_title(read):
    cohort = read("Path,export,\nimage_id,image,path\n7,0.png,a\n8,1.png,b\n")
    assert (files(cases(cohort)), cohort.task.outputs) == ([["0.png"], ["1.png"]], ("a", "b"))


@pytest.mark.parametrize(
    ("listed", "stored", "found"),
    [
        ("a", "x/y/a.nii.gz", "x/y/a.nii.gz"),
        ("a.png", "x/a.png", "x/a.png"),
        ("x/a", "x/a.PNG", "x/a.PNG"),
        ("1.2.3", "x/1.2.3.dcm", "x/1.2.3.dcm"),
        ("a", "x/a/a.dcm", "x/a"),
    ],
)
def test_an_id_finds_its_scan_below_the_manifest(read, tmp_path, listed, stored, found):
    touch(tmp_path, stored, "x/a.json", "z/ba.png")
    (case,) = cases(read(f"image\n{listed}\n", needs_targets=False))
    assert (case.id, case.scan) == (listed, tmp_path / found)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a", "a may be .*a.png or .*a.png"), ("0.png\nb.png", "line 3: cannot find the image")],
)
def test_a_namesake_never_stands_in_for_a_scan(read, tmp_path, rows, message):
    touch(tmp_path, "images/a.png", "masks/a.png", "masks/b.png")
    with pytest.raises(InputError, match=message):
        read(f"image\n{rows}\n", needs_targets=False)


def test_channels_are_read_in_the_stated_order(write):
    cohort = load_cohort("volume", manifest=write(TWO_PHASES), channels=["ES", "ed"])
    assert cohort.task == Regression(("ef",))
    assert [(case.id, case.target) for case in cases(cohort)] == [("1.png", (23.7,)), ("3.png", (60,))]
    assert files(cases(cohort)) == [["1.png", "0.png"], ["3.png", "2.png"]]
    assert files(cases(load_cohort("volume", manifest=write(TWO_PHASES), channels="es"))) == [
        ["1.png"],
        ["3.png"],
    ]


def test_a_decathlon_list_of_images_gives_channels(write):
    training = [{"image": ["1.png", "0.png"], "label": 0}, {"image": ["2.png", "3.png"], "label": 1}]
    path = write({"training": training, "test": [{"image": ["0.png", "3.png"]}]})
    expected = [["1.png", "0.png"], ["2.png", "3.png"]]
    for channels in (None, find_image_columns(path)):
        assert files(cases(load_cohort("volume", manifest=path, channels=channels))) == expected
    assert files(read_cases(path, "volume")) == [*expected, ["0.png", "3.png"]]


@pytest.mark.parametrize("second", ["{}.png", "series{}"])
def test_further_scans_are_named_and_are_no_targets(read, tmp_path, caplog, second):
    touch(tmp_path, "series2/1.dcm", "series3/1.dcm")
    cohort = read(manifest("t2,organ", [f"{second.format(2)},a", f"{second.format(3)},b"]))
    assert (cohort.task.outputs, files(cases(cohort))) == (("a", "b"), [["0.png"], ["1.png"]])
    assert (
        """under t2 are not used. To read them as channels, give --channels "['image','t2']"."""
        in caplog.text
    )


def test_a_class_named_as_its_folder_is_still_a_class(read, tmp_path):
    touch(tmp_path, "a/1.dcm", "a/2.dcm", "b/1.dcm")
    assert read("image,organ\na/1.dcm,a\na/2.dcm,a\nb/1.dcm,b\n").task.outputs == ("a", "b")


@pytest.mark.parametrize(
    ("text", "channels", "message"),
    [
        (TWO_PHASES, None, r"""no column 'image'.*--channels "\['ed','es'\]"""),
        (TWO_PHASES, ["ed", "t2"], "no column 't2'"),
        (TWO_PHASES, ["ed", "ED"], "names a column twice"),
        (TWO_PHASES.replace("1.png", ""), ["ed", "es"], "line 2: es is empty"),
        (TWO_PHASES.replace("1.png", "lost.png"), ["ed", "es"], "line 2: cannot find the es"),
        (TWO_PHASES.replace("1.png", "0.png"), ["ed", "es"], "line 2: two channels are the same file"),
        (manifest("t2", ["2.png", "3.png"]), None, "has no targets"),
    ],
)
def test_unusable_channels_are_explained(read, text, channels, message):
    with pytest.raises(InputError, match=message):
        read(text, channels=channels)


def test_image_columns_are_those_with_existing_scans(write):
    path = write(
        "t2,Image,copy,lost,Tumour Seg,mask,label,ef\n1.png,0.png,0.png,9.png,2.png,3.png,m.nii.gz,5\n"
    )
    assert find_image_columns(path) == ["Image", "t2"]
    assert find_image_columns(write(TWO_PHASES)) == ["ed", "es"]


def test_cases_to_predict_keep_their_order_and_need_neither_labels_nor_files(write, tmp_path):
    path = write("a,b,split,label,spacing\n2.png,3.png,new,?,2\nlost.png,1.png,,,\n0.png,,,,\n,1.png,,,\n")
    listed = read_cases(path, "volume", ["a", "b"])
    assert [case.id for case in listed] == ["2.png", "lost.png", "0.png", "list.csv, line 5"]
    assert (listed[0].channels, listed[0].spacing, listed[0].target) == ((tmp_path / "3.png",), (2,), None)
    exist = [(case.scan.exists(), case.channels[0].exists()) for case in listed]
    assert exist == [(True, True), (False, True), (True, False), (False, True)]


def test_a_repeated_case_is_predicted_once(write, caplog):
    path = write("a,b\n0.png,1.png\n0.png,2.png\n0.png,1.png\n")
    assert [case.id for case in read_cases(path, "volume", ["a", "b"])] == ["0.png#1.png", "0.png#2.png"]
    assert "1 row(s) repeat a case" in caplog.text


def test_a_bundle_for_label_maps_predicts_on_the_mask(write, tmp_path):
    (case,) = read_cases(write("image,mask,label\n0.png,m.nii.gz,2\n"), "mask")
    assert (case.id, case.scan, case.mask, case.label) == ("0.png#2", tmp_path / "m.nii.gz", None, 2)
    with pytest.raises(InputError, match="reads one label map"):
        read_cases(write(TWO_PHASES), "mask", ["ed", "es"])
