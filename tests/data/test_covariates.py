import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

from afpe_monai import Case, InputError
from afpe_monai.data.cohorts import load_cohort, read_cases
from afpe_monai.data.covariates import encode_covariates, find_categories, fit_linear
from afpe_monai.networks.fusion import CovariateScaler
from afpe_monai.tasks import Multiclass, Multilabel, Regression

NAN = float("nan")


def cohort_of(targets, values, patients=range(99)):
    rows = zip(targets, values, patients, strict=False)
    cases = [Case(f"{n}.nii", y, f"P{p}", covariates={"x": x}) for n, (y, x, p) in enumerate(rows)]
    return load_cohort("volume", manifest=cases, covariates=["x"])


def test_numbers_are_standardised_and_what_training_never_saw_is_missing():
    scaler = CovariateScaler([0, 3])
    scaler.fit(torch.tensor([[40, 0], [60, 0], [NAN, 0], [NAN, 1]]))
    new = torch.tensor([[70, 1], [NAN, NAN], [NAN, 2]])
    # Age; three sites; whether each is missing. No site was missing in training, so that says nothing.
    expected = [[2, -0.75, 0.75, 0, -0.5, 0], [0, 0, 0, 0, 0.5, 0], [0, 0, 0, 0, 0.5, 0]]
    torch.testing.assert_close(scaler(new), torch.tensor(expected))
    assert scaler.missing(new).tolist() == [[False, False], [True, True], [True, True]]


def test_the_linear_model_is_scikit_learn_s():
    x = torch.randn(80, 3, generator=torch.Generator().manual_seed(0))
    score = x @ torch.tensor([1.0, -2, 0]) + torch.sin(torch.arange(80.0))
    classes, finding = torch.bucketize(score, torch.tensor([-1.0, 1])), (score > 0).float()
    weight, bias = fit_linear(Multiclass(("a", "b", "c")), x, torch.eye(3)[classes])
    expected = LogisticRegression(tol=1e-8).fit(x, classes).predict_proba(x)
    np.testing.assert_allclose((x @ weight.T + bias).softmax(1), expected, atol=2e-3)
    weight, _ = fit_linear(Multilabel(("a",)), x, torch.where(torch.arange(80) < 60, finding, NAN)[:, None])
    np.testing.assert_allclose(
        weight, LogisticRegression(tol=1e-8).fit(x[:60], finding[:60]).coef_, atol=2e-3
    )
    weight, bias = fit_linear(Regression(("a",)), x, 3000 + 500 * score[:, None])
    expected = Ridge(0.5).fit(x, 3000 + 500 * score).predict(x)
    np.testing.assert_allclose((x @ weight.T + bias)[:, 0], expected, atol=0.1)


@pytest.mark.parametrize(
    ("targets", "values", "reason"),
    [
        ("ab" * 15, ["C50", "D24"] * 15, "its value tells the class"),
        ("ab" * 15, [n % 7 if n % 2 else None for n in range(30)], "whether it is missing tells the class"),
        ("a" * 15 + "b" * 15, range(30), "a threshold on it tells the class"),
        (np.arange(30) + 0.5, -(np.arange(30.0) ** 3), "it ranks as does target"),
    ],
)
def test_a_covariate_that_gives_the_target_away_is_refused(targets, values, reason):
    with pytest.raises(InputError, match=f"x gives the target away: {reason}"):
        cohort_of(targets, values)


def test_a_strong_covariate_and_a_lucky_one_are_taken():
    assert cohort_of("a" * 14 + "ba" + "b" * 14, range(30))
    assert cohort_of("a" * 3 + "b" * 3, range(6))
    # Each patient's weight recurs with their class, in their other scan.
    assert cohort_of("aabb" * 15, [50 + n // 2 for n in range(60)], [n // 2 for n in range(60)])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*range(20), "61 y"], "x is '61 y', but it holds numbers"),
        ([f"2020-01-{day}" for day in range(20)], "20 categories in 20 cases"),
        ([None, "NA"], "No case has a value for the covariate x"),
    ],
)
def test_a_column_that_cannot_be_learned_from_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        find_categories([Case("a.nii", covariates={"x": value}) for value in values], ["x"])


def test_a_manifest_s_cells_are_read_as_its_table_means_them(tmp_path):
    (tmp_path / "list.csv").write_text(
        "image;Body weight;site\na.nii;70,5;LYON\nb.nii;NA;\nc.nii;1.234,5;Nice"
    )
    names, categories = ["body_weight", "site"], [[], ["Dijon", "Lyon"]]
    cases = read_cases(tmp_path / "list.csv", "volume", covariates=names)
    encoded = [encode_covariates(case, names, categories) for case in cases]
    np.testing.assert_equal(np.array(encoded), [[70.5, 1], [NAN, NAN], [1234.5, NAN]])


@pytest.mark.parametrize(
    ("name", "message"), [("label", "it is the target"), ("patient", "no covariate"), ("agee", "no column")]
)
def test_only_a_free_column_is_a_covariate(name, message, tmp_path):
    (tmp_path / "list.csv").write_text("image,patient,age,label\na.nii,1,60,a")
    with pytest.raises(InputError, match=message):
        load_cohort("volume", manifest=tmp_path / "list.csv", covariates=name)


def test_a_segmenter_s_predictions_give_masks_and_covariates(tmp_path):
    (tmp_path / "seg/maps").mkdir(parents=True)
    for name in ("a_ed", "a_es", "b_es"):
        (tmp_path / f"seg/maps/{name}.nii.gz").touch()
    rows = ["b_es.nii,b_es.nii.gz,30", f"{tmp_path}/a_ed.nii,a_ed.nii.gz,120.5", "a_es.nii,a_es.nii.gz,50"]
    (table := tmp_path / "seg/predictions.csv").write_text("\n".join(["id,segmentation,pred_lv_ml", *rows]))
    (tmp_path / "list.csv").write_text("ed,es,label\na_ed.nii,a_es.nii,x\n,b_es.nii,y\nc_ed.nii,,y")
    options = {"series": ["ed", "es"], "covariates": ["ed_pred_lv_ml", "es_pred_lv_ml"]}
    cases = read_cases(tmp_path / "list.csv", "volume", segmenter_table=table, **options)
    assert [(case.mask and case.mask.name, *case.covariates.values()) for case in cases] == [
        ("a_ed.nii.gz", "120.5", "50"),
        ("b_es.nii.gz", "", "30"),
        (None, "", ""),
    ]
    with pytest.raises(InputError, match=r"line 4: predictions\.csv has no row for c_ed\.nii"):
        load_cohort("volume", manifest=tmp_path / "list.csv", segmented=table, **options)
