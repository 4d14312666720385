"""Any of MONAI's classifiers can stand in for ours."""

import numpy as np
import pytest
import torch
from monai.bundle import load
from monai.networks.nets import ResNet
from torch import nn

from afpe_monai import InputError, Predictor, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.cli import main
from afpe_monai.experiments.recipe import Recipe
from afpe_monai.experiments.study import list_variants
from afpe_monai.files import read_json, write_json
from afpe_monai.networks.base import adapt
from afpe_monai.workflow.optimization import MovingAverage
from tests.runs import assert_same_weights, evaluate, infer, tiny, train
from tests.workflow.test_own_data import write_manifest

NARROW = {"network_def#block_inplanes": [4, 4, 8, 8], "network_def#layers": [1, 1, 1, 1], "stock": True}
CONSTANT_RATE = {"warmup": 0, "decay": 1.0}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("scans"), "volume")


@pytest.fixture(scope="module")
def resnet(manifest, tmp_path_factory):
    return train(
        "organ3d_afpe", tmp_path_factory.mktemp("zoo") / "resnet", "baseline", manifest=manifest, **NARROW
    )


@pytest.mark.parametrize("name", ["organ3d_afpe", "chestx_afpe", "echonet_afpe"])
def test_each_baseline_trains_and_resumes_exactly(name, tmp_path, capfd):
    settings = {**NARROW, **CONSTANT_RATE, "average_epochs": 1}
    whole = train(name, tmp_path / "whole", "baseline", **settings)
    assert "ResNet takes no spacing" in "".join(capfd.readouterr())
    train(name, tmp_path / "parts", "baseline", epochs=1, **settings)
    assert_same_weights(train(name, tmp_path / "parts", "baseline", resume=True, **settings), whole)


def test_the_weights_are_those_of_the_bare_network(resnet):
    stock = ResNet("basic", [1] * 4, [4, 4, 8, 8], n_input_channels=1, conv1_t_size=3, num_classes=2).eval()
    stock.load_state_dict(torch.load(resnet.weights))
    image = torch.randn(1, 1, 8, 8, 8)
    for network in (load_bundle(resnet.root), load("resnet", bundle_dir=resnet.root.parent)):
        assert type(network) is ResNet
        torch.testing.assert_close(network(image), stock(image))


def test_scores_do_not_depend_on_the_batch_or_the_command(resnet, manifest, tmp_path):
    record = evaluate(resnet, tmp_path / "out", split="all")
    assert "encoding" not in record["settings"]
    scored = read_predictions(tmp_path / "out" / "predictions.csv")
    files = [manifest.replace("list.csv", name.rpartition("/")[2]) for name in scored.ids]
    predictor = Predictor(resnet.root)
    np.testing.assert_allclose(
        predictor.predict(predictor.find_cases(files)).predicted, scored.predicted, atol=1e-5
    )
    inferred = read_predictions(infer(resnet, files[0], tmp_path / "one"))
    np.testing.assert_allclose(inferred.predicted, scored.predicted[:1], atol=1e-5)


@pytest.mark.parametrize("suffix", [".ts", ".onnx"])
def test_it_exports(resnet, suffix, tmp_path):
    main(["export", str(resnet.root), "--output", str(tmp_path / f"model{suffix}")])
    shape = resnet.metadata["network_data_format"]["inputs"]["image"]["spatial_shape"]
    image = torch.randn(5, 1, *shape)
    if suffix == ".ts":
        output = torch.jit.load(tmp_path / "model.ts")(image)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
        output = torch.from_numpy(session.run(None, {"image": image.numpy()})[0])
    torch.testing.assert_close(
        output, load_bundle(resnet.root)(image) / resnet.temperature, atol=1e-4, rtol=1e-4
    )


def test_it_has_no_heat_map(resnet, manifest, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["predict", str(resnet.root), manifest, "--heatmaps", str(tmp_path)])
    assert "resnet has no attention" in capsys.readouterr().err


def test_fine_tuning_replaces_its_head(resnet, tmp_path):
    settings = {"finetune_from": str(resnet.root), "learning_rate": 1e-12, "epochs": 1}
    before = load_bundle(resnet.root)
    after = load_bundle(train("organ3d_afpe", tmp_path, "baseline", **NARROW, **settings).root)
    torch.testing.assert_close(after.conv1.weight, before.conv1.weight)
    assert (before.fc.out_features, after.fc.out_features) == (2, 11)


@pytest.mark.parametrize(
    "network",
    [
        {
            "_target_": "Classifier",
            "in_shape": [1, 28, 28],
            "classes": "@num_outputs",
            "channels": [4, 4],
            "strides": [2, 2],
        },
        {
            "_target_": "ViT",
            "in_channels": 1,
            "img_size": 28,
            "patch_size": 7,
            "spatial_dims": 2,
            "hidden_size": 12,
            "mlp_dim": 12,
            "num_layers": 1,
            "num_heads": 2,
            "num_classes": "@num_outputs",
            "classification": True,
            "post_activation": None,
        },
    ],
    ids=lambda network: network["_target_"],
)
def test_networks_with_a_fixed_shape_or_several_outputs_work(network, tmp_path):
    manifest = write_manifest(tmp_path, "radiograph")
    trained = train(
        "chestx_afpe", tmp_path / "run", manifest=manifest, network_def=network, epochs=1, stock=True
    )
    assert read_predictions(infer(trained, tmp_path / "0.png", tmp_path / "out")).predicted.shape == (1, 2)
    main(["export", str(trained.root), "--output", str(tmp_path / "model.ts")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"spatial_dims": 3, "out_channels": "@num_outputs"},
            r"DenseNet121 cannot take this input of \[1, 8, 8, 8\]",
        ),
        ({"spatial_dims": 3, "out_channels": 2, "block_config": [1]}, 'task has 11 outputs.*"@num_outputs"'),
    ],
)
def test_a_network_that_does_not_fit_gets_one_line(arguments, message, tmp_path):
    network = {"_target_": "DenseNet121", "in_channels": 1, **arguments}
    with pytest.raises(InputError, match=message):
        train("organ3d_afpe", tmp_path / "run", network_def=network, stock=True)


def test_a_3d_densenet_is_told_what_it_needs_and_then_trains(tmp_path):
    network = {"_target_": "DenseNet121", "spatial_dims": 3, "in_channels": 1, "out_channels": "@num_outputs"}
    network |= {"init_features": 4, "growth_rate": 2, "block_config": [1] * 4}
    settings = {
        "network_def": network,
        "stock": True,
        "image_size": 32,
        "epochs": 1,
        "enlarge": True,
    }
    with pytest.raises(InputError, match="--max_slice_step 1"):
        train("organ3d_afpe", tmp_path / "thinned", **settings)
    assert train("organ3d_afpe", tmp_path / "whole", max_slice_step=1, **settings).weights.is_file()


def test_an_overlay_never_acts_on_a_network_that_is_not_trained(manifest, tmp_path):
    settings = {"manifest": manifest, "optimizer#params": "$@network_def.parameters()", "epochs": 1}
    slow, fast = (
        train("organ3d_afpe", tmp_path / str(rate), learning_rate=rate, **settings) for rate in (1e-3, 0.1)
    )
    assert not torch.equal(load_bundle(slow.root).head.weight, load_bundle(fast.root).head.weight)


def test_a_classifier_that_is_declared_first_is_found():
    module = nn.ModuleDict({"classifier": nn.Linear(5, 2), "features": nn.Sequential(nn.Linear(4, 5))})
    assert adapt(module).get_classifier() is module["classifier"]


def test_a_study_of_a_stock_network_names_its_row_after_it(tmp_path):
    write_json(tmp_path / "slow.json", {"learning_rate": 1e-4})
    rows = list_variants(Recipe.find("organ3d_afpe", ["baseline"], {}), files=[tmp_path / "slow.json"])
    assert list(rows) == ["ResNet", "slow"]


def test_batch_norm_takes_a_last_batch_of_one():
    network = adapt(nn.Sequential(nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 2))).train()
    assert network(torch.randn(1, 1, 2, 2), spacing=torch.ones(1, 2)).shape == (1, 2)


def test_the_average_carries_batch_norms_statistics():
    norm = nn.BatchNorm1d(1, momentum=1)
    average = MovingAverage(norm, 3)
    for step, mean in enumerate([1.0, 2.0, 9.0], 1):
        norm(torch.tensor([[mean - 1], [mean + 1]]))
        average.update(step)
    assert (average.network.running_mean.item(), average.network.num_batches_tracked) == (pytest.approx(4), 3)


def test_a_study_puts_the_baseline_beside_afpe(tmp_path, capsys):
    write_json(tmp_path / "tiny.json", tiny("organ3d_afpe", epochs=1))
    options = ["--overlay", str(tmp_path / "tiny.json"), "--seeds", "0", "--resamples", "20"]
    main(["study", "organ3d_afpe", "--variants", "baseline", "--output", str(tmp_path / "study"), *options])
    runs = read_json(tmp_path / "study" / "study.json")["runs"]
    assert [(run["variant"], "metrics" in run) for run in runs.values()] == [
        ("afpe", True),
        ("baseline", True),
    ]
    assert type(load_bundle(tmp_path / "study/runs/baseline_seed0/bundle")) is ResNet
