"""Where the tokens of a case's series lie, and choosing series from a study."""

import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandFlipd, RandGaussianNoised

from afpe_monai import Case, InputError, Scan
from afpe_monai.data import transforms as t
from afpe_monai.data.batches import collate, geometry_of
from afpe_monai.data.dataset import CachedCases, Preprocessor
from afpe_monai.data.series import CaseInputs, choose_series
from afpe_monai.data.transforms.augmentation import augment
from afpe_monai.networks import AFPEViT
from afpe_monai.networks.ensemble import ensemble
from afpe_monai.networks.fusion import drop_series
from tests.data.readers.builders import write_nifti, write_series

INPUTS = CaseInputs(["axial", "sagittal"], placed=True)
READING = [t.LoadScand("volume", slice_axis="acquired"), t.Resized(99, False)]
POINT = np.array([102.0, -48, 304])  # RAS


def with_marker(shape, steps, index):
    """Voxels that are bright at `POINT` alone, and their affine."""
    voxels, affine = np.zeros(shape, np.int16), np.eye(4)
    voxels[index], affine[:3] = 255, np.column_stack([steps, POINT - steps @ np.array(index)])
    return voxels, affine


def study(folder, shift=0):
    turn = np.array([[0.96, -0.28, 0], [0.28, 0.96, 0], [0, 0, 1]])
    axial = with_marker((12, 10, 5), turn * [-2, 2, 6], (4, 5, 2))
    sagittal = with_marker((9, 11, 5), np.array([[0, 0, 8], [3, 0, 0], [0, -3, 0]]), (5, 4, 2))
    sagittal[1][:3, 3] += shift
    named = {"axial": axial, "sagittal": sagittal}
    return {
        name: write_nifti(folder / f"{name}.nii", v, affine=affine) for name, (v, affine) in named.items()
    }


def markers(batch):
    """Where the network takes the centre of each series' brightness to lie."""
    network = AFPEViT(1, None, 1, 8, 8, 1, 1, coordinates="physical", scales="9 mm", series=2).eval()
    tokens = network.tokenize(batch["image"], batch["spacing"], batch.get("size"), batch["origin"])
    placed = network.series(tokens, batch["slots"], batch["placement"], batch["frames"])
    weights = tokens.features / tokens.features.sum(dim=1, keepdim=True)
    return (placed.coordinates.view(2, -1, 3) * weights).sum(dim=1).numpy()


def batch_of(scans):
    return collate([CachedCases([Case(scans, (1.0,), id="a")], READING, [], inputs=INPUTS)[0]])


def test_one_place_gets_one_position_in_an_oblique_axial_and_a_sagittal_series(tmp_path):
    scans = study(tmp_path)
    read = [Scan.read(path) for path in scans.values()]
    centres = [scan.affine[:3] @ [*(np.array(scan.voxels.shape[1:]) - 1) / 2, 1] for scan in read]
    expected = [POINT - np.mean(centres, axis=0)] * 2
    for _ in ("read", "from the cache"):
        np.testing.assert_allclose(markers(batch := batch_of(scans)), expected, atol=1e-3)
    assert sorted(batch["size"][1].tolist()) == [5, 9, 11]  # Nothing was resampled.
    in_memory = INPUTS.read(Case(dict(zip(scans, read, strict=True))), Preprocessor(Compose(READING)))
    np.testing.assert_allclose(markers(collate([in_memory])), expected, atol=1e-3)


def test_augmentation_keeps_series_aligned(tmp_path):
    batch = batch_of(study(tmp_path))
    for seed in range(4):
        torch.manual_seed(seed)
        moved = augment(batch, t.RandBatchAffined(degrees=30, zoom=0.1, shift=0.15, flip=0.5))
        assert np.abs(markers(moved) - markers(batch)).max() > 0.5
        np.testing.assert_allclose(*markers(moved), atol=0.7)
    assert augment(batch, RandGaussianNoised("image", 1)).keys() == batch.keys()
    with pytest.raises(InputError, match="would move a case's series apart"):
        augment(batch, RandFlipd("image"))


def test_series_that_do_not_overlap_are_each_centred_on_itself(tmp_path):
    near, far = (batch_of(study(tmp_path / str(shift), shift)) for shift in (500, 900))
    assert len(near["frames"].unique()) == 2
    np.testing.assert_allclose(markers(near)[1], [0, 3, 3], atol=1e-3)  # 1, -1 and 0 voxels from its middle
    np.testing.assert_allclose(markers(near), markers(far), atol=1e-3)


@pytest.mark.parametrize(("uid", "origin", "frames"), [("1.2.3", 400, 1), ("1.2.4", 0, 2), (None, 0, 1)])
def test_dicom_says_which_series_share_a_frame(uid, origin, frames, tmp_path):
    voxels = np.arange(120, dtype=np.int16).reshape(6, 5, 4)
    write_series(tmp_path / "a", voxels, FrameOfReferenceUID="1.2.3")
    write_series(tmp_path / "b", voxels, origin=(0, 0, origin), FrameOfReferenceUID=uid)
    for _ in ("read", "from the cache"):
        assert (
            len(batch_of({"axial": tmp_path / "a", "sagittal": tmp_path / "b"})["frames"].unique()) == frames
        )


def test_neither_other_cases_nor_the_order_of_names_change_an_output(tmp_path):
    scans = study(tmp_path)
    cases = [scans, {"axial": None, "sagittal": scans["sagittal"]}, dict(reversed(scans.items()))]
    data = CachedCases([Case(each, (1.0,)) for each in cases], READING, [], inputs=INPUTS)
    network = AFPEViT(1, None, [4, 4, 1], 8, 8, 2, 1, coordinates="physical", scales="9 mm", series=2).eval()
    batches = [collate([data[n] for n in rows]) for rows in ([0], [1], [0, 1, 2])]
    whole, part, together = (network(batch["image"], **geometry_of(batch)) for batch in batches)
    torch.testing.assert_close(together, torch.cat([whole, part, whole]))
    assert not torch.allclose(whole, part)
    torch.testing.assert_close(ensemble(network, 2)(batches[1]["image"], **geometry_of(batches[1])), part)


def test_training_drops_series_but_never_all():
    torch.manual_seed(0)
    kept = drop_series(torch.tensor([[0, 1, -1]]).expand(100_000, -1), 0.4) >= 0
    assert kept.any(dim=1).all()
    assert kept.float().mean(dim=0).tolist() == pytest.approx([0.6 + 0.4**2 / 2] * 2 + [0], abs=0.01)


def test_a_study_s_series_are_chosen_by_the_words_of_their_descriptions(tmp_path):
    for number, text in enumerate(["t2_tse_tra", "T2 TSE SAG", "ep2d_diff_ADC", "T1", "T1 FS", "T2* tra"]):
        tags = {"SeriesDescription": text, "StudyInstanceUID": "1.2" if text == "T1 FS" else "1.3"}
        write_series(tmp_path / str(number), np.zeros((4, 4, 3), np.int16), modality="MR", **tags)
    chosen = choose_series(tmp_path, ["sag t2", "adc", "t1", "flair"])
    assert {name: file.parent.name for name, file in chosen.items()} == {"sag t2": "1", "adc": "2", "t1": "3"}
    for names, message in [
        (["tse"], r"(?s)2 series fit 'tse'.*t2_tse_tra.*T2 TSE SAG"),
        (["adc", "diff"], "both 'adc' and 'diff' fit MR ep2d_diff_ADC"),
        (["flair"], r"(?s)no series' description has the words of 'flair'.*T1 FS"),
        (["adc", "fs"], "of different studies"),
    ]:
        with pytest.raises(InputError, match=message):
            choose_series(tmp_path, names)
