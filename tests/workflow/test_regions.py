"""Structures that overlap, and structures that some cases leave unlabelled."""

import base64
import json
import math
import re

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss
from scipy.spatial import distance
from torch.nn import functional

from afpe_monai import Case, InputError, Predictor, Scan, fit
from afpe_monai.analysis.label_maps import count_lesions, keep_largest_components, worst_slices
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.data.crops import Augmentation, CropSampler
from afpe_monai.files import read_json
from afpe_monai.tables import read_table, write_table
from afpe_monai.tasks import Segmentation
from afpe_monai.workflow import Bundle
from afpe_monai.workflow.optimization import TaskLoss
from afpe_monai.workflow.segmenting import Tally, class_indices
from afpe_monai.zoo.serving import as_segments, segment_numbers
from tests.data.readers.builders import write_nifti
from tests.runs import evaluate, flags, tiny, train
from tests.workflow.test_devices import step_on_meta
from tests.workflow.test_segmentation import SPACING, ball, segment, values_of, write_cases
from tests.zoo.commands import refusal, run

REGIONS = {"$whole": [3, 20], "core": [20]}  # MONAI takes a leading $ for an expression.
TUMOUR = Segmentation(("whole", "core", "enhancing"), (1, 2, 3), regions=((1, 2, 3), (2, 3), (3,)))
TRAINING = {"epochs": 50, "val_interval": 50, "learning_rate": 0.02}


def dice_of(ours, theirs, values):
    return 1 - distance.dice(np.isin(ours, values).ravel(), np.isin(theirs, values).ravel())


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def trained(manifest):
    """As `fit` leaves it."""
    rows = read_table(manifest).rows
    cases = [
        Case(
            manifest.parent / row["image"],
            manifest.parent / row["segmentation"],
            covariates={"split": row["split"]},
        )
        for row in rows
    ]
    settings = tiny("segment_afpe", structures=REGIONS, **TRAINING)
    del settings["phantoms"]
    fit(cases, **settings).save(manifest.parent / "run")
    return Bundle(manifest.parent / "run")


@pytest.fixture(scope="module")
def results(trained, manifest):
    evaluate(trained, manifest.parent / "results", manifest=str(manifest), split="test")
    return manifest.parent / "results"


def test_each_region_is_scored_and_measured_on_one_label_map(trained, results):
    assert trained.task.channels == ("background", "$whole without core", "core")
    for seed, row in zip((6, 7, 8), read_table(results / "predictions.csv").rows, strict=True):
        ours, theirs = values_of(results / "segmentations" / row["segmentation"]), ball(seed)[1]
        for name, values in REGIONS.items():
            assert 0.7 < float(row[f"dice_{name}"]) == pytest.approx(dice_of(ours, theirs, values), abs=1e-5)
            sizes = [float(row[f"{kind}_{name}_ml"]) for kind in ("pred", "true")]
            assert sizes == pytest.approx([np.isin(each, values).sum() * 0.0072 for each in (ours, theirs)])


def test_a_packed_bundle_gives_each_regions_probability(trained, results, manifest, tmp_path):
    run("pack", trained.root, "--output", tmp_path / "zoo")
    run("get", next(tmp_path.glob("zoo/*.zip")), tmp_path / "got")
    packed = Bundle(next(tmp_path.glob("got/**/configs")).parent)
    [row] = segment(packed, tmp_path / "out", manifest.parent / "scan8.nii.gz", "--probabilities")
    labels, stored = (
        values_of(tmp_path / "out/scan8.nii.gz"),
        np.load(tmp_path / "out/scan8.probabilities.npz"),
    )
    np.testing.assert_array_equal(labels, values_of(results / "segmentations/scan8.nii.gz"))
    assert float(row["pred_$whole_ml"]) == pytest.approx((labels > 0).sum() * 0.0072)
    assert stored["names"].tolist() == ["background", *REGIONS]
    background, whole, core = stored["probabilities"].astype(float)
    np.testing.assert_allclose(background + whole, 1, atol=2e-3)
    assert (whole >= core).all()
    assert np.mean((core > 0.5) == (labels == 20)) > 0.99


def write_site(folder, manifest, relabel, **columns):
    for seed in (6, 7, 8):
        write_nifti(folder / f"true/scan{seed}.nii.gz", relabel(ball(seed)[1].astype(np.int16)), SPACING)
    files = [[manifest.parent / f"scan{seed}.nii.gz" for seed in (6, 7, 8)]]
    files.append([f"true/scan{seed}.nii.gz" for seed in (6, 7, 8)])
    rows = zip(*files, *columns.values(), strict=True)
    write_table(folder / "site.csv", ("image", "segmentation", *columns), rows)
    return "--manifest", folder / "site.csv", "--resamples", 20, "--report", False, "--output", folder / "out"


@pytest.mark.parametrize(
    ("relabel", "stated", "scored"),
    [
        (lambda labels: 100 * labels, "$whole=[300,2000],core=2000", [1, 1]),
        (lambda labels: np.sign(labels), "$whole=1", [1, np.nan]),
        (lambda labels: labels // 20 * 3, "core=3", [np.nan, 1]),
    ],
)
def test_a_site_is_scored_on_the_regions_that_it_states(
    trained, results, manifest, tmp_path, relabel, stated, scored
):
    run("evaluate", trained.root, *write_site(tmp_path, manifest, relabel), "--structures", stated)
    found, expected = (read_predictions(each / "predictions.csv") for each in (tmp_path / "out", results))
    for metric, values in expected.measures.items():
        np.testing.assert_array_equal(found.measures[metric], values * scored)


def test_a_tools_label_maps_are_scored_only_where_a_structure_is_labelled(results, manifest, tmp_path):
    listed = write_site(tmp_path, manifest, lambda labels: labels, Unlabeled=["", "Core", "$whole"])
    stated = "--structures", "$whole=[3,20],core=20"
    run("evaluate", "--label-maps", results / "segmentations", *listed, *stated)
    found, expected = (read_predictions(each / "predictions.csv") for each in (tmp_path / "out", results))
    known = np.array([[1, 1], [1, np.nan], [np.nan, 1]])
    np.testing.assert_array_equal(found.true, expected.true * known)
    for metric, values in expected.measures.items():
        np.testing.assert_array_equal(found.measures[metric], values * known)
    record = read_json(tmp_path / "out/metrics.json")
    assert record["metrics"]["dice_core"]["value"] == pytest.approx(expected.measures["dice"][::2, 1].mean())
    assert "$whole in 1, core in 1 of the 3 cases" in "".join(record["warnings"])

    listed = write_site(tmp_path / "typo", manifest, lambda labels: labels, unlabelled=["", "coer", ""])
    assert "Did you mean 'core'" in refusal("evaluate", "--label-maps", tmp_path, *listed, *stated)


def test_fine_tuning_to_other_regions_starts_with_the_same_labels(trained, manifest, tmp_path):
    manifest = write_cases(tmp_path)
    for seed in range(9):
        labels = ball(seed)[1]
        labels[14:17, 18:21, 1:3] = 7
        write_nifti(tmp_path / f"labels{seed}.nii.gz", labels, SPACING)
    structures = {"$whole": [3, 7, 20], "core": [20, 7], "centre": 7}
    settings = {"manifest": str(manifest), "finetune_from": str(trained.root), "structures": structures}
    tuned = train("segment_afpe", tmp_path / "run", epochs=2, learning_rate=3.0, **settings)
    assert tuned.facts["best_epoch"] == 0
    before, after = (Predictor(each.root).predict(tmp_path / "scan8.nii.gz") for each in (trained, tuned))
    np.testing.assert_array_equal(after.label_maps[0], before.label_maps[0])


def test_a_structure_that_most_cases_leave_unlabelled_is_learned(caplog):
    """Three cases in four have only the shell outlined. Taken at their word, they say the core is nothing."""
    cases = []
    for seed, split in enumerate(["train"] * 8 + ["val"] * 2):
        (image, labels), missing = ball(seed), ["core"] * (seed % 4 > 0)
        labels[labels == 20] = 0 if missing else 20
        scan = Scan.from_array(image, SPACING, modality="CT")
        cases.append(Case(scan, labels, unlabelled=missing, covariates={"split": split}))
    settings = tiny("segment_afpe", structures={"shell": 3, "core": 20}, epochs=25, val_interval=25)
    del settings["phantoms"]
    caplog.set_level("INFO", "afpe_monai")
    predictor = fit(cases, **settings)
    found = predictor.predict([case.scan for case in cases[-2:]]).label_maps
    dice = [dice_of(ours, ball(seed)[1], [20]) for ours, seed in zip(found, (8, 9), strict=True)]
    assert min(dice) > 0.7
    assert f"val_dice_core {dice[0]:.4f}" in caplog.text  # The last case has no score.


@pytest.mark.slow
def test_crossval_reports_on_nnunets_regions(tmp_path):
    for seed in range(8):
        image, labels = ball(seed)
        labels = np.select([labels == 3, labels == 20], [1, 2]).astype(np.uint8)
        labels[..., -1] = 3
        write_nifti(tmp_path / f"data/imagesTr/c{seed}_0000.nii.gz", image, SPACING)
        write_nifti(tmp_path / f"data/labelsTr/c{seed}.nii.gz", labels, SPACING)
    listing = {"labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, "file_ending": ".nii.gz"}
    listing |= {"regions_class_order": [1, 2], "channel_names": {"0": "CT"}}
    (tmp_path / "data/dataset.json").write_text(json.dumps(listing))
    settings = flags(tiny("segment_afpe", dataset_dir=tmp_path / "data", epochs=1))
    run("crossval", "segment_afpe", "--folds", 2, "--resamples", 20, "--output", tmp_path / "cv", *settings)

    pooled, page = (
        read_predictions(tmp_path / "cv/predictions.csv"),
        (tmp_path / "cv/report.html").read_text(),
    )
    sizes = [(ball(int(name[10]))[1][..., :-1] > 0).sum() * 0.0072 for name in pooled.ids]
    assert pooled.true[:, 0] == pytest.approx(sizes)
    picture = re.search(r'alt="Worst slices" src="[^,]*,([^"]*)', page)[1]
    for name, dice in zip(("whole", "core"), pooled.measures["dice"].T, strict=True):
        title = f"{name}, Dice {dice.min():.3f}: case {dice.argmin() + 1}"
        assert title in base64.b64decode(picture).decode()
    assert all(f"<h2>{title}</h2>" in page for title in ("Lesions", "Cases"))
    assert len(read_table(tmp_path / "cv/tables/cases.csv").rows) == 8
    lesions = read_table(tmp_path / "cv/tables/lesions.csv").rows
    assert [int(row["found"]) + int(row["missed"]) for row in lesions] == [8, 8]
    assert Predictor(tmp_path / "cv/ensemble").predict(Scan.from_array(image, SPACING)).predicted.shape == (
        1,
        2,
    )


def test_the_loss_of_regions_is_their_dice_plus_the_classes_cross_entropy():
    torch.manual_seed(0)
    logits, label = torch.randn(2, 4, 6, 7, 5), torch.randint(4, (2, 1, 6, 7, 5), dtype=torch.uint8)
    label[..., 3:] = 255
    known, classes = logits[..., :3], label[..., :3].long()
    regions = torch.stack([known.softmax(1)[:, first:].sum(1) for first in (1, 2, 3)], 1)
    dice = DiceLoss(batch=True, smooth_nr=1, smooth_dr=1)(
        regions, torch.cat([classes >= n for n in (1, 2, 3)], 1)
    )
    expected = dice + functional.cross_entropy(known, classes[:, 0])
    torch.testing.assert_close(TaskLoss(TUMOUR)(logits, label), expected)


def test_the_marginal_loss_asks_only_for_background_or_the_unlabelled_structure():
    task = Segmentation(("liver", "spleen"), (1, 2), mixtures=((0, 2),))
    probabilities = torch.tensor([[0.1, 0.3, 0.6], [0.2, 0.7, 0.1], [0.25, 0.25, 0.5], [0.3, 0.3, 0.4]])
    logits = probabilities.log().T.reshape(1, 3, 2, 2)
    label = torch.tensor([*task.training_labels([1])[[0, 1]], 2, 255], dtype=torch.uint8).view(1, 1, 2, 2)
    cross_entropy = -math.log(0.7 * 0.7 * 0.5) / 3
    liver, spleen = (2 * 0.7 + 1) / (0.3 + 0.7 + 0.25 + 1 + 1), (2 * 0.5 + 1) / (0.1 + 0.5 + 1 + 1)
    assert TaskLoss(task)(logits, label) == pytest.approx(1 - (liver + spleen) / 2 + cross_entropy)
    own = DiceCELoss(to_onehot_y=True, softmax=True, lambda_dice=0)  # It averages over all four voxels.
    assert TaskLoss(task, own)(logits, label) == pytest.approx(cross_entropy * 3 / 4)


def test_a_step_with_regions_and_unlabelled_structures_stays_on_its_device(manifest):
    rows = [(*row.cells.values(), "core" * (row.line % 2)) for row in read_table(manifest).rows]
    write_table(partial := manifest.with_name("partial.csv"), ("image", "label", "split", "unlabelled"), rows)
    assert set(step_on_meta("segment_afpe", manifest=str(partial), structures=REGIONS)) == {"meta"}


def test_crops_seek_the_structures_and_not_the_background_that_may_hide_one():
    task, classes = Segmentation(("liver", "spleen"), (1, 2), mixtures=((0, 2),)), np.zeros((1, 96, 96), int)
    classes[:, 20:24, 60:64] = 1
    case = torch.zeros(1, 96, 96), torch.from_numpy(task.training_labels([1])[classes]), (1, 1)
    still = Augmentation(rotation=(0, 0), zoom=(0, 0), elastic=(0, 0))
    sampler = CropSampler(
        [case], (16, 16), 32, foreground=1, last_foreground=task.last_foreground, augmentation=still
    )
    assert (sampler()["label"] == 1).flatten(1).any(dim=1).all()


def test_a_regions_lesions_and_errors_are_those_of_its_classes_together():
    true = np.array([[[1, 0], [2, 0], [3, 0], [0, 0], [0, 1]]], np.uint8)
    ours = np.array([[[3, 0], [1, 0], [1, 0], [0, 0], [0, 0]]], np.uint8)
    counts = {name: values.tolist() for name, values in count_lesions(ours, true, TUMOUR.members).items()}
    assert counts == {"found": [1, 0, 0], "missed": [1, 1, 1], "false": [0, 1, 1]}
    assert worst_slices(ours, true, TUMOUR.members).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "expected"), [("whole", [2, 3, 1, 3, 0, 0, 0]), ("core", [2, 3, 1, 1, 0, 1, 1])]
)
def test_what_is_cut_off_a_region_stays_in_those_around_it(name, expected):
    labels = np.array([[2, 3, 1, 3, 0, 1, 2]], np.uint8)
    assert keep_largest_components(labels, class_indices(TUMOUR, [name])).tolist() == [expected]


def test_an_ensemble_disagrees_by_region():
    class Members:
        members = (None, None)

        def predict(self, image):
            return image.mean(dim=-1), None, image

    tally = Tally(Members(), False, TUMOUR.regions)
    tally(functional.one_hot(torch.tensor([[[1, 2], [2, 3], [3, 3], [0, 1]]])).movedim(-1, 1).float())
    assert tally.disagreement.tolist() == pytest.approx([1 / 4, 1 / 3, 1 / 2])


def test_a_dicom_seg_gets_a_whole_mask_for_each_region(trained):
    planes = segment_numbers(trained.task)[np.array([[[0, 3, 20]]])]
    assert as_segments(planes, trained.task).tolist() == [[[[0, 0], [1, 0], [1, 1]]]]


def test_unlabelled_structures_of_a_classifiers_case_are_refused():
    cases = [Case(np.ones((8, 8, 8)), "ab"[n % 2], spacing=(1, 1, 1), unlabelled="liver") for n in range(10)]
    with pytest.raises(InputError, match="unlabelled has no effect"):
        fit(cases)
