from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.transforms import Compose
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy.spatial.transform import Rotation

from afpe_monai import InputError
from afpe_monai.data import CachedCases, find_cases, fit_preprocessing
from afpe_monai.data import transforms as t
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import Preprocessor, check_cases
from tests.data.readers import builders as write

SHAPE = (12, 10, 8)
GRID = np.diag([-1.0, -1, 2, 1])


def field(shape, affine):
    """Linear in the position, so that linear interpolation gives it back exactly."""
    return (apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [3, 5, 20] + 900).astype(np.float32)


def write_field(path, shape=SHAPE, affine=GRID):
    return write.write_nifti(path, field(shape, affine), affine=affine)


def load(image, *channels, kind="volume", then=(), **options):
    case = Case(image, id="case", channels=channels)
    return Preprocessor(Compose([t.LoadScand(kind, **options), *then]))(case)["image"]


@pytest.fixture
def first(tmp_path):
    return write_field(tmp_path / "first.nii")


def test_a_channel_is_placed_by_the_affines(first, tmp_path):
    turn = Rotation.from_euler("xz", [80, 25], degrees=True).as_matrix() * [1.5, 2, 3]
    other = write_field(tmp_path / "other.nii", (30, 30, 20), from_matvec(turn, -turn @ [15, 15, 10]))
    image = load(first, other)
    np.testing.assert_allclose(image, [field(SHAPE, GRID)] * 2, atol=1e-2)
    np.testing.assert_allclose(image.affine, GRID)


def test_the_fill_around_a_small_field_of_view_leaves_its_percentiles_alone(first, tmp_path):
    values = field(SHAPE, GRID)[:, :, 2:5]
    slab = write.write_nifti(tmp_path / "slab.nii", values, affine=GRID @ from_matvec(np.eye(3), [0, 0, 2]))
    scaled = load(first, slab, then=[t.WindowVolumed((-160, 240), "percentile")])[1].numpy()
    expected = np.interp(values, np.percentile(values, [0.5, 99.5]), (0, 255))
    np.testing.assert_allclose(scaled, np.pad(expected, [(0, 0), (0, 0), (2, 3)]), atol=1e-2)


def test_each_channel_goes_by_its_own_modality(tmp_path):
    values = np.linspace(20, 80, 120).astype(np.int16).reshape(6, 5, 4)
    ct, mr = (write.write_series(tmp_path / kind, values, modality=kind) for kind in ("CT", "MR"))
    scaled = load(ct, mr, then=[t.WindowVolumed((-160, 240), ["hu", "percentile"])]).flatten(1)
    np.testing.assert_allclose(scaled[:, [0, -1]], [[114.75, 153], [0, 255]], atol=1e-3)
    cohort = Cohort("own", None, {"train": [Case(ct, id="a", channels=(mr,))]})
    for stated, fitted in (("auto", ["hu", "percentile"]), (["unit", "auto"], ["unit", "percentile"])):
        assert fit_preprocessing("volume", cohort, {"intensity": stated}) == {"intensity": fitted}


def test_channels_that_cannot_be_placed_are_refused_by_name(first, tmp_path):
    far = write_field(tmp_path / "far.nii", affine=GRID @ from_matvec(np.eye(3), [10, 8, 0]))
    with pytest.raises(InputError, match=r"far\.nii barely overlaps case"):
        load(first, far)
    np.save(bare := tmp_path / "bare.npy", field((12, 10, 7), GRID))
    with pytest.raises(InputError, match=r"bare\.npy states no geometry"):
        load(first, bare)


def test_pictures_are_stacked_only_at_one_size(tmp_path):
    for name, size, grey in [("a", 8, 10), ("b", 8, 20), ("c", 9, 30)]:
        Image.new("L", (size, size), grey).save(tmp_path / f"{name}.png")
    a, b, c = sorted(tmp_path.glob("*.png"))
    steps = [t.Resized(6), t.RandCropd([4, 5]), t.NormalizeIntensityd(0, 10)]
    assert load(a, b, kind="radiograph", then=steps).tolist() == [[[1] * 5] * 4, [[2] * 5] * 4]
    with pytest.raises(InputError, match=r"c\.png is 9 x 9, but case is 8 x 8"):
        load(a, c, kind="radiograph")


def test_clips_keep_their_channels_and_need_one_frame_rate(tmp_path):
    frames = write.movie()
    a, b = write.write_cine(tmp_path / "a.dcm", frames), write.write_cine(tmp_path / "b.dcm", 255 - frames)
    clip = load(a, b, kind="video", then=[t.ResampleFramesd(), t.RandClipd(6, 2, 0)])
    assert torch.equal(clip.as_tensor().sum(dim=0), torch.full((6, 32, 48), 255.0))
    with pytest.raises(InputError, match=r"slow\.dcm lasts 0\.44 s"):
        load(a, write.write_cine(tmp_path / "slow.dcm", frames, FrameTime=40), kind="video")


def test_another_count_of_channels_is_refused_with_the_mend(first):
    assert len(load(first, first, num_channels=2)) == 2
    with pytest.raises(InputError, match=r"case has 1 channel.*takes 2.*--manifest.*`channels`.*4D file"):
        load(first, num_channels=2)


def test_a_changed_channel_is_read_again(first, tmp_path):
    for value in (1, 200):
        other = write.write_nifti(
            tmp_path / "other.nii", np.full(SHAPE, value, f"i{2 + 2 * (value > 1)}"), affine=GRID
        )
        cases = CachedCases([Case(first, (1.0,), id="a", channels=(other,))], [t.LoadScand("volume")], [])
        assert (cases[0]["image"][1] == value).all()


def test_a_case_with_an_odd_count_of_channels_is_named_across_splits(first):
    train, val = (
        CachedCases(
            [Case(first, (1.0,), id=name, channels=channels) for name in names], [t.LoadScand("volume")], []
        )
        for names, channels in [("ab", (first,)), ("c", ())]
    )
    with pytest.raises(InputError, match=r"1 problem.*\n  c has 1 channel\(s\), but most cases have 2"):
        check_cases(train, val)


def test_a_4d_file_and_a_further_file_give_their_channels_in_order(tmp_path):
    values = field(SHAPE, GRID)
    both = write.write_nifti(tmp_path / "both.nii", np.stack([values, -values], axis=-1), affine=GRID)
    third = write_field(tmp_path / "third.nii", (14, 12, 10))
    np.testing.assert_allclose(load(both, third, num_channels=3), [values, -values, values], atol=1e-3)


def test_a_model_of_one_channel_gets_a_case_for_each_acquisition(tmp_path):
    values = write.numbered_volume((6, 5, 3))
    write.write_series(tmp_path, values, AcquisitionNumber=1)
    write.write_series(tmp_path, -values, names="abc", AcquisitionNumber=2)
    assert len(find_cases(tmp_path, "volume", num_channels=2)) == 1
    cases = find_cases(tmp_path, "volume", num_channels=1)
    assert [case.id for case in cases] == [f"{tmp_path}#acquisition{number}" for number in (1, 2)]
    cached = CachedCases([replace(case, target=(1.0,)) for case in cases], [t.LoadScand("volume")], [])
    assert cached.find_problems() == []
    np.testing.assert_array_equal([cached.cached_image(row)[0] for row in (0, 1)], [values, -values])
