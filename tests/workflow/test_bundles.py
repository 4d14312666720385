"""One suite that all four bundles pass."""

import numpy as np
import pytest
from monai.bundle import ConfigParser, ConfigWorkflow, verify_metadata, verify_net_in_out
from sklearn.metrics import r2_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from afpe_monai import InputError, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.cli import main
from afpe_monai.data import load_cohort
from afpe_monai.files import read_json
from afpe_monai.workflow import Bundle
from tests.data.readers.builders import write_nifti
from tests.runs import BUNDLES, TINY, configs, evaluate, infer, train


@pytest.fixture(scope="module", params=BUNDLES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def trained(name, tmp_path_factory):
    return train(name, tmp_path_factory.mktemp(name) / "run")


@pytest.fixture(scope="module")
def results(trained):
    evaluate(trained, trained.root.parent / "results", report=True)
    return trained.root.parent / "results"


def test_training_writes_a_complete_bundle_marked_as_synthetic(trained, name):
    for part in ("LICENSE", "docs/README.md", "configs/logging.conf", "configs/multi_gpu_train.json"):
        assert (trained.root / part).is_file()
    assert trained.synthetic
    assert "SYNTHETIC" in (trained.root / "docs/README.md").read_text()
    assert read_json(trained.config("train"))["phantoms"] == TINY[name]["phantoms"]
    assert not load_bundle(trained.root).training


def test_tensorboard_reads_each_epoch(trained):
    events = EventAccumulator(str(trained.root / "logs")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2]


def test_the_kept_weights_give_the_recorded_validation_score(trained, tmp_path):
    metrics = evaluate(trained, tmp_path, split="val")["metrics"]
    assert trained.metadata["eval_metrics"]
    for key, value in trained.metadata["eval_metrics"].items():
        assert metrics[key.removeprefix("val_")]["value"] == pytest.approx(value, abs=1e-6)


def test_evaluation_agrees_with_scikit_learn(results):
    written, predictions = read_json(results / "metrics.json"), read_predictions(results / "predictions.csv")
    true, predicted = predictions.true, predictions.predicted
    if predictions.task.kind == "regression":
        metric, expected = "r2", r2_score(true, predicted)
    else:
        scored = true.std(axis=0) > 0
        metric, expected = "auroc", roc_auc_score(true[:, scored], predicted[:, scored])
    assert written["metrics"][metric]["value"] == pytest.approx(expected, abs=1e-4)
    assert written["metrics"][metric].keys() == {"value", "mean", "std", "ci95"}
    assert predictions.synthetic
    assert "SYNTHETIC" in (results / "report.html").read_text()


def test_evaluation_inference_and_predict_give_one_answer(trained, results, name, tmp_path):
    kind = read_json(trained.config("train"))["scan_kind"]
    case = load_cohort(kind, phantoms=TINY[name]["phantoms"]).splits["test"][0]
    in_memory = isinstance(case.scan, np.ndarray)
    file = write_nifti(tmp_path / "scan.nii.gz", case.scan, case.spacing) if in_memory else case.scan
    main(["predict", str(trained.root), str(file), "--output", str(tmp_path / "cli.csv")])

    expected = read_predictions(results / "predictions.csv").predicted[:1]
    for path in (infer(trained, file, tmp_path / "inference"), tmp_path / "cli.csv"):
        np.testing.assert_allclose(read_predictions(path).predicted, expected, rtol=1e-4, atol=1e-6)


def test_results_are_not_replaced_unasked(trained, results):
    with pytest.raises(InputError, match="already holds results"):
        evaluate(trained, results)


def test_metadata_follows_monais_schema(trained, name, real_data):
    for bundle in (Bundle.find(name), trained):
        verify_metadata(str(bundle.config("metadata")), str(real_data / "meta_schema_20240725.json"))


def test_metadata_describes_the_network(trained, name):
    for bundle in (Bundle.find(name), trained):
        files = str(bundle.config("metadata")), str(bundle.config("inference"))
        verify_net_in_out("network_def", *files, device="cpu")


@pytest.mark.parametrize("kind", ["train", "inference"])
def test_configs_have_the_properties_that_monai_requires(trained, name, kind):
    few = {"phantoms": TINY[name]["phantoms"]} if kind == "train" else {}
    for bundle in (Bundle.find(name), trained):
        workflow = ConfigWorkflow(str(bundle.config(kind)), workflow_type=kind, **few)
        workflow.initialize()
        assert workflow.check_properties() == []


def test_the_papers_recipe_trains(name, tmp_path):
    trained = train(name, tmp_path, "paper", epochs=1, batch_size=32)
    assert trained.weights.is_file()
    verify_net_in_out("network_def", *configs(trained.root, "metadata", "inference"), device="cpu")


@pytest.mark.parametrize(
    ("bundle", "overlays", "settings", "published"),
    [
        ("organ3d_afpe", ["paper"], {}, 474_907),
        ("chestx_afpe", [], {}, 42_748_948),
        ("echonet_afpe", [], {}, 11_097_345 - 384),  # the authors add a second vector to the class token
        ("feret_mlp", ["paper"], {"num_outputs": 1}, 132_353),
    ],
)
def test_networks_have_the_published_size(bundle, overlays, settings, published):
    parser = ConfigParser(ConfigParser.load_config_files(configs(bundle, "train", *overlays)))
    parser.update(settings)
    assert sum(part.numel() for part in parser.get_parsed_content("network_def").parameters()) == published


@pytest.mark.parametrize(
    ("anisotropy", "size", "patch"),
    [(1, [64, 64, 64], [4, 4, 4]), (4, [64, 64, 16], [4, 4, 1]), (6, [64, 64, 11], [4, 4, 1])],
)
def test_the_organ_overlay_has_the_papers_sizes_and_scales(anisotropy, size, patch):
    parser = ConfigParser(ConfigParser.load_config_files(configs("organ3d_afpe", "train", "paper")))
    parser["anisotropy"] = anisotropy
    network = parser.get_parsed_content("network_def")
    assert (parser.get_parsed_content("network_def#img_size"), network.patch_size) == (size, patch)
    assert network.positions.encoding.scales.tolist() == [0.5, 0.5, 0.5 * anisotropy]
