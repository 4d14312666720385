import json

import nibabel
import numpy as np
import pytest
from PIL import Image

from afpe_monai.data import load_cohort
from afpe_monai.data.sources.columns import names_label_maps
from afpe_monai.data.sources.splits import make_folds
from afpe_monai.data.structures import classes_of_values, read_label_map
from afpe_monai.errors import InputError
from afpe_monai.tasks import Segmentation, build_task
from tests.data.readers.builders import write_seg
from tests.data.sources.manifests import cases, load_label_maps, marks, parts_of, touch

HEART = Segmentation(("rv", "myocardium", "lv"), (1, 2, 3))
DISC = np.hypot(*np.indices((64, 64)) - 31.5) < 20


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(np.asarray(values, np.uint8)).save(path)
    else:
        nibabel.save(nibabel.Nifti1Image(np.asarray(values, np.int16), np.diag([-1, -1, 4, 1])), path)


def blocks(*values):
    """4 voxels of the first value, 12 of the second and 16 of the third."""
    row = np.repeat([0, *values], range(1, len(values) + 2))
    return np.broadcast_to(row[:, None, None], (len(row), 2, 2)) * (np.arange(len(row)) > 1)[:, None, None]


@pytest.fixture
def listed(tmp_path):
    def listed(*label_maps, suffix=".nii.gz", column="segmentation"):
        for index, values in enumerate(label_maps):
            touch(tmp_path, f"{index}{suffix}")
            save(tmp_path / f"labels{index}{suffix}", values)
        rows = "".join(f"{i}{suffix},labels{i}{suffix},{i}\n" for i in range(len(label_maps)))
        (tmp_path / "list.csv").write_text(f"image,{column},patient\n{rows}")
        return {"manifest": tmp_path / "list.csv"}

    return listed


@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("size", [32, 50, 150])
def test_a_mask_that_was_resized_with_interpolation_is_refused(listed, method, size):
    resized = np.array(Image.fromarray(DISC * np.uint8(255)).resize((size, size), Image.Resampling[method]))
    with pytest.raises(InputError, match=r"labels0.png has .* interpolation"):
        load_label_maps(**listed(resized, suffix=".png"))


def test_many_true_structures_and_thin_layers_pass(listed):
    tiles = np.kron(np.arange(0, 250, 10).reshape(5, 5), np.ones((4, 4)))
    layers = np.repeat(np.arange(10), 20).reshape(10, 20)
    assert len(load_label_maps(**listed(tiles, suffix=".png")).task.outputs) == 24
    assert len(load_label_maps(**listed(layers, suffix=".png")).task.outputs) == 9


def test_masks_of_1_and_of_255_are_refused_until_they_are_one_structure(listed):
    data = listed(DISC, DISC * 255, DISC, suffix=".png")
    for structures in (None, {"lesion": 1}):
        with pytest.raises(InputError, match=r"labels1.png only 255.*--structures .*\[1, 255\]"):
            load_label_maps(**data, structures=structures)
    cohort = load_label_maps(**data, structures={"lesion": [1, 255]})
    assert [case.target for case in cases(cohort)] == [(DISC.sum(),)] * 3
    stored = build_task("segmentation", cohort.task.channels, json.loads(json.dumps(cohort.task.options)))
    assert (stored, classes_of_values(stored, {})) == (cohort.task, {1: 1, 255: 1})
    assert load_label_maps(**data, structures={"a": 1, "b": 255}).task.outputs == ("a", "b")


def test_a_stray_value_is_named_with_its_file(listed, caplog):
    data = listed(*[blocks(1)] * 9, blocks(1, 7))
    cohort = load_label_maps(**data, structures=["liver"])
    assert cohort.caveats == ("These labels are not among the structures, and count as background: 7.",)
    load_label_maps(**data)
    assert caplog.text.count("labels9.nii.gz") == 2


def test_evaluation_maps_another_sites_values(listed):
    data = listed(*[blocks(200, 500, 600)] * 7) | {"task": HEART, "evaluating": True}
    cohort = load_label_maps(**data, structures={"RV": 600, "myocardium": 200, "lv": 500})
    assert cohort.task == Segmentation(HEART.outputs, (600, 200, 500))
    assert [case.target for case in cohort.splits["test"]] == [(16, 4, 12)] * 7
    with pytest.raises(InputError, match=r"hold 200, 500, 600, as .*labels0.* --structures"):
        load_label_maps(**data)
    with pytest.raises(InputError, match="Unknown structure 'la'"):
        load_label_maps(**data, structures={"la": 600})


def test_a_value_that_means_another_structure_here_is_not_read_twice(listed):
    cohort = load_label_maps(**listed(blocks(1)), task=HEART, structures={"lv": 1})
    assert cases(cohort)[0].target == (0, 0, 4)
    assert "No label map holds rv, myocardium." in cohort.caveats


@pytest.mark.parametrize("column", ["label", "Labels", "seg", "mask"])
def test_label_maps_under_any_usual_name_make_a_segmentation(listed, column):
    data = listed(blocks(1), blocks(1), column=column)
    assert names_label_maps(data["manifest"])
    assert not names_label_maps(data["manifest"], targets=["patient"])
    assert marks(load_label_maps(**data)) == "4 4"
    if column == "label":
        with pytest.raises(InputError, match="train segment_afpe"):
            load_cohort("volume", **data)


def test_a_mask_beside_a_target_is_no_segmentation(listed):
    path = listed(blocks(1), column="mask")["manifest"]
    path.write_text(path.read_text().replace("patient", "grade"))
    assert not names_label_maps(path)


def test_a_folder_with_a_mask_for_each_structure(tmp_path):
    whole = blocks(1, 2)
    masks = {"a/liver": whole == 1, "a/spleen": whole == 2, "a/brain": whole * 0, "b/spleen": whole == 1}
    for name, mask in masks.items():
        save(tmp_path / f"masks/{name}.nii.gz", mask)
    touch(tmp_path, "a.nii", "b.nii")
    (path := tmp_path / "list.csv").write_text("image,label\na.nii,masks/a\nb.nii,masks/b\n")
    assert names_label_maps(path)
    cohort = load_label_maps(manifest=path)
    sizes = [dict(zip(cohort.task.outputs, case.target, strict=True)) for case in cases(cohort)]
    assert sizes == [{"liver": 4, "spleen": 12}, {"liver": 0, "spleen": 4}]
    assert marks(load_label_maps(manifest=path, structures=["liver"])) == "4 0"

    task = Segmentation(("spleen", "liver"), (1, 500))
    np.testing.assert_array_equal(read_label_map(tmp_path / "masks/a", task)[0], blocks(500, 1))
    assert not read_label_map(tmp_path / "masks/b", Segmentation(("liver",), (1,))).any()
    save(tmp_path / "masks/b/liver.nii.gz", whole > 0)
    with pytest.raises(InputError, match=r"masks.b: spleen overlaps liver"):
        read_label_map(tmp_path / "masks/b", task)


def test_overlapping_values_become_the_classes_that_the_structures_tell_apart(listed):
    data = listed(blocks(1, 2, 4))
    cohort = load_label_maps(**data, structures={"whole": [1, 2, 4], "core": [1, 4], "enhancing": 4})
    assert cohort.task.channels[1:] == ("core without enhancing", "whole without core", "enhancing")
    assert (cohort.task.values, cases(cohort)[0].target) == ((1, 2, 4), (32, 20, 16))
    crossing = load_label_maps(**data, structures={"a": [1, 2], "b": [2, 4]})
    assert crossing.task.channels[1:] == ("a without b", "a and b", "b without a")
    assert cases(crossing)[0].target == (16, 28)
    for structures, message in [({"a": [1, 2], "b": [2, 1]}, "same values"), ({"a": [0, 1]}, "background")]:
        with pytest.raises(InputError, match=message):
            load_label_maps(**data, structures=structures)
    with pytest.raises(InputError, match="just rv and lv, and the model has no such class"):
        load_label_maps(**data, task=HEART, structures={"rv": [1, 2], "lv": 2})


def test_a_files_names_replace_the_regions_values_only_if_they_disagree():
    task = Segmentation(("whole", "core"), (1, 2), regions=((1, 2), (2,)))
    assert classes_of_values(task, {1: "oedema", 2: "core"}) == {1: 1, 2: 2}
    assert classes_of_values(task, {1: "core", 2: "whole"}) == {1: 2, 2: 1}


@pytest.mark.parametrize("form", ["masks", "a.dcm"])
@pytest.mark.parametrize("liver", [(1, 2), (1,)], ids=["with the tumour", "without"])
def test_masks_and_segments_may_overlap_as_the_structures_state(tmp_path, form, liver):
    whole = blocks(1, 2)
    masks = {"body": whole >= 0, "liver": np.isin(whole, liver), "tumour": whole == 2}
    for name, mask in masks.items():
        save(tmp_path / f"masks/{name}.nii.gz", mask)
    write_seg(tmp_path / "a.dcm", np.stack(list(masks.values()), -1), list(masks))
    touch(tmp_path, "a.nii")
    (tmp_path / "list.csv").write_text(f"image,segmentation\na.nii,{form}\n")
    task = load_label_maps(manifest=tmp_path / "list.csv", structures={"liver": [5, 9], "tumour": 9}).task
    np.testing.assert_array_equal(read_label_map(tmp_path / form, task)[0], blocks(5, 9))
    with pytest.raises(InputError, match="liver overlaps body"):
        read_label_map(tmp_path / form, Segmentation(("body", "liver"), (1, 2)))


def test_a_case_states_its_unlabelled_structures(listed):
    path = listed(*[blocks(1, 2, 3)] * 4, column="mask")["manifest"]
    rows = zip(path.read_text().split(), ["unlabelled", "NA", "RV", '"rv, lv"', "myocardium|lv"], strict=True)
    path.write_text("\n".join(map(",".join, rows)))
    assert names_label_maps(path)
    cohort = load_label_maps(manifest=path, structures=HEART.outputs)
    expected = [(4, 12, 16), (np.nan, 12, 16), (np.nan, 12, np.nan), (4, np.nan, np.nan)]
    np.testing.assert_array_equal([case.target for case in cases(cohort)], expected)
    assert (cohort.task.mixtures, cohort.task.last_foreground) == (((0, 1), (0, 1, 3), (0, 2, 3)), 3)
    with pytest.raises(InputError, match=r"2.nii.gz: all of its structures are unlabelled"):
        load_label_maps(manifest=path, structures={"rv": 1, "lv": 3})


NNUNET_CASES = [f"{name}{phase}" for name in "abcdefghij" for phase in ("ED", "ES")]
CHANNELS = {"0": "CT", "1": "T2w"}


@pytest.fixture
def nnunet(tmp_path):
    folder = tmp_path / "nnUNet_raw" / "Dataset001"
    for name in NNUNET_CASES:
        touch(folder, f"imagesTr/{name}_0000.nii.gz", f"imagesTr/{name}_0001.nii.gz")
        save(folder / f"labelsTr/{name}.nii.gz", blocks(1))
    content = {"channel_names": CHANNELS, "labels": {"background": 0, "lv": 1}, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("form", ["folders", "version 1", "dataset"])
def test_each_form_of_nnunets_list(nnunet, form):
    labels = {name: f"./labelsTr/{name}.nii.gz" for name in NNUNET_CASES}
    if form == "version 1":
        training = [{"image": f"./imagesTr/{name}.nii.gz", "label": file} for name, file in labels.items()]
        content = {"modality": CHANNELS, "labels": {"0": "background", "1": "lv"}, "training": training}
    else:
        content = json.loads((nnunet / "dataset.json").read_text())
    if form == "dataset":
        (nnunet / "imagesTr").rename(nnunet / "scans")
        content["dataset"] = {
            name: {"images": [f"scans/{name}_000{channel}.nii.gz" for channel in CHANNELS], "label": file}
            for name, file in labels.items()
        }
    (nnunet / "dataset.json").write_text(json.dumps(content))
    cohort = load_label_maps(nnunet)
    files = [(case.scan.name, case.channels[0].name, case.segmentation.name) for case in cases(cohort)]
    assert files == [(f"{n}_0000.nii.gz", f"{n}_0001.nii.gz", f"{n}.nii.gz") for n in NNUNET_CASES]
    assert (cohort.task.outputs, cohort.modalities) == (("lv",), ("CT", "MR"))


def test_nnunets_regions_are_written_with_its_values(nnunet):
    labels = {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "ignore": 4}
    content = {"labels": labels, "regions_class_order": [1, 3], "file_ending": ".nii.gz"}
    (nnunet / "dataset.json").write_text(json.dumps(content))
    task = load_label_maps(nnunet).task
    assert (task.outputs, task.values) == (("kidney", "masses"), (1, 3))
    assert classes_of_values(task, {}) == {1: 1, 2: 2, 3: 2, 4: 255}


def test_channels_that_shift_are_refused_by_name(nnunet):
    (nnunet / "imagesTr/cES_0000.nii.gz").rename(nnunet / "imagesTr/cES_0002.nii.gz")
    with pytest.raises(InputError, match=r"has a problem:\s+.*cES_0000.nii.gz"):
        load_label_maps(nnunet)


@pytest.mark.parametrize("home", [".", "../../nnUNet_preprocessed/Dataset001"])
def test_nnunets_folds_are_used_and_never_split(nnunet, home):
    folds = [NNUNET_CASES[start : start + 4] for start in range(0, 20, 4)]
    splits = [{"train": sorted({*NNUNET_CASES} - {*fold}), "val": fold} for fold in folds]
    (nnunet / home).mkdir(parents=True, exist_ok=True)
    (nnunet / home / "splits_final.json").write_text(json.dumps(splits))
    cohort = load_label_maps(nnunet)
    found = make_folds(cohort, "fold", seed=0).values()
    assert [[case.segmentation.name[:3] for case in fold] for fold in found] == folds
    assert (cohort.grouped_by, cohort.caveats) == ("the data set's own folds", ())
    for each in (cohort, load_label_maps(nnunet, fold={"by": "fold", "index": 2})):
        assert [len(part) for part in each.splits.values()] == [12, 4, 4]
        assert set(parts_of(each.splits, lambda name: name.removeprefix("imagesTr/")[0]).values()) == {1}

    (nnunet / home / "splits_final.json").write_text(json.dumps(splits[1:2]))
    assert [case.segmentation.name[:3] for case in load_label_maps(nnunet).splits["val"]] == folds[1]
    (nnunet / home / "splits_final.json").write_text(json.dumps([{"train": folds[1], "val": folds[2]}]))
    with pytest.raises(InputError, match="does not list the case aED"):
        load_label_maps(nnunet)
