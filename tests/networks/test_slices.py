import shutil

import pytest
import torch
from torch.nn import functional

from afpe_monai import AFPESliceViT, InputError
from afpe_monai.files import read_json, write_json
from afpe_monai.networks import backbone as hub
from tests.backbones import MEAN, STD, save_backbone


def build(source, size, **options):
    network = AFPESliceViT(hub.describe_backbone(source), size, spatial_dims=len(size), **options).eval()
    hub.load_backbone(network.backbone, source)
    return network


def expected_features(model, pictures, blocks, pooled, mean=MEAN, std=STD, **options):
    pixels = (pictures - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    rows, columns = (side // model.config.patch_size for side in pictures.shape[2:])
    states = model(pixels, output_hidden_states=True, **options).hidden_states
    patches = [functional.layer_norm(states[n], states[n].shape[-1:])[:, -rows * columns :] for n in blocks]
    return functional.avg_pool2d(torch.cat(patches, dim=2).mT.unflatten(2, (rows, columns)), pooled)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_backbone(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.mark.parametrize("model_type", hub.MODEL_TYPES)
@pytest.mark.parametrize("colour", [False, True])
def test_features_are_those_of_transformers_without_class_and_register_tokens(model_type, colour, tmp_path):
    model, image = save_backbone(tmp_path, model_type), torch.rand(2, 3, 16, 24)
    network = build(tmp_path, [16, 24], in_channels=3, colour=colour, depths=[0.5, 1])
    options = {"interpolate_pos_encoding": True} if model_type == "vit" else {}
    pictures = [image] if colour else image.split(1, dim=1)
    expected = torch.cat([expected_features(model, each, [2, 4], 2, **options) for each in pictures], dim=1)
    torch.testing.assert_close(network.extract(image), expected, atol=1e-4, rtol=0)


def test_the_real_dinov2_is_loaded_by_name():
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    try:
        model = transformers.AutoModel.from_pretrained(name, revision=hub.PINNED[name]).eval()
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    network, image = build(name, [84, 56], depths=[0.75, 1]), torch.rand(1, 1, 84, 56)
    expected = expected_features(model, image, [9, 12], 2, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(network.extract(image), expected, atol=1e-3, rtol=0)
    assert (network.backbone.config["name"], network.backbone.config["revision"]) == (name, hub.PINNED[name])


def test_a_new_commit_moves_no_default_and_is_the_same_model_if_its_weights_are(
    folder, tmp_path, monkeypatch
):
    name = "facebook/dinov2-small"
    for commit in (hub.PINNED[name], "new"):
        shutil.copytree(folder, tmp_path / commit)
    save_backbone(tmp_path / "retrained", seed=1)

    def download(repository, file, revision):
        assert repository == name
        return (
            tmp_path / {None: "new", "main": "new", "refs/pr/1": "retrained"}.get(revision, revision) / file
        )

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    pinned, new, other = (
        build(name + revision, [16, 16]).backbone.config for revision in ("", "@main", "@refs/pr/1")
    )
    assert [each["revision"] for each in (pinned, new, other)] == [hub.PINNED[name], "new", "retrained"]
    assert new["name"] == name
    assert hub.same_backbone(pinned, new)
    assert not any(hub.same_backbone(pinned, each) for each in (other, new | {"mean": [0, 0, 0]}, None))


def test_each_axial_slice_and_each_frame_goes_in_upright_and_alone(folder):
    video, flat = torch.rand(2, 1, 3, 16, 24), build(folder, [16, 24])
    expected = torch.stack([flat.extract(frame) for frame in video.unbind(2)], dim=2)
    torch.testing.assert_close(build(folder, [3, 16, 24], axes=["time", "y", "x"]).extract(video), expected)
    volume = build(folder, [24, 16, 3]).extract(video.transpose(2, 4))
    torch.testing.assert_close(volume.transpose(2, 4), expected)


def test_tokens_lie_at_the_centres_of_their_cells_in_mm(folder):
    network = build(folder, [16, 16, 9], coordinates="physical", scales="20 mm")
    spacing, origin = torch.tensor([1.0, 2, 5]), torch.tensor([10.0, 0, -5])
    tokens = network.tokenize(torch.rand(1, 1, 10, 20, 3), spacing, None, origin)
    centres = torch.tensor([12.0, 17]), torch.tensor([9.0, 29]), torch.tensor([-5.0, 0, 5])
    torch.testing.assert_close(tokens.coordinates[0], torch.cartesian_prod(*centres))


@pytest.mark.parametrize("frame", [{}, {"coordinates": "physical", "scales": "5 mm"}])
def test_padding_changes_no_result(folder, frame):
    network, image = build(folder, [16, 16, 4], **frame), torch.rand(2, 1, 20, 18, 5)
    spacing, size = torch.rand(2, 3) + 1, torch.tensor([[20, 18, 5], [11, 14, 2]])
    alone = [network(image[:1], spacing[:1]), network(image[1:, :, :11, :14, :2], spacing[1:])]
    torch.testing.assert_close(network(image, spacing, size), torch.cat(alone))


def test_a_model_that_computes_something_else_is_refused(tmp_path):
    save_backbone(tmp_path, hidden_act="relu")
    with pytest.raises(InputError, match="differs from a standard ViT"):
        build(tmp_path, [16, 16])


def test_missing_weights_are_refused(tmp_path):
    save_backbone(tmp_path)
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | {"num_hidden_layers": 5})
    with pytest.raises(InputError, match="lacks the weight"):
        build(tmp_path, [16, 16])


def test_no_pickle_is_read_and_no_foreign_code_is_run(tmp_path):
    save_backbone(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    config = read_json(tmp_path / "config.json") | {"auto_map": {"AutoModel": "own.M", "AutoConfig": "own.C"}}
    write_json(tmp_path / "config.json", config)
    assert build(tmp_path, [16, 16]).backbone.frozen
    write_json(tmp_path / "config.json", config | {"model_type": "own"})
    with pytest.raises(InputError, match="of the type own"):
        hub.describe_backbone(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickles are not read"):
        hub.describe_backbone(tmp_path)


def test_what_cannot_be_had_is_named_with_its_mend(folder, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(InputError, match=r"Cannot fetch .* owner/model .* --backbone FOLDER"):
        hub.describe_backbone("owner/model")
    with pytest.raises(InputError, match="is no folder"):
        hub.describe_backbone(folder / "missing")
    with pytest.raises(InputError, match="backbone has 4"):
        build(folder, [16, 16], train_blocks=5, depths=[1])
    monkeypatch.setattr(hub, "can_load_backbones", lambda: False)
    with pytest.raises(InputError, match=r"pip install .*pretrained"):
        hub.describe_backbone(folder)
