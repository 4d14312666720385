import csv

import numpy as np
import pytest
import torch
from PIL import Image

import afpe_monai
from afpe_monai.files import read_json
from tests.data.readers.builders import write_cine
from tests.zoo.authors_models import POSENCS, ChestX, EchoNet, build, save_checkpoint
from tests.zoo.commands import refusal, run
from tests.zoo.loopback import serving

SHAPES = {ChestX: (2, 1, 224, 224), EchoNet: (1, 1, 16, 112, 112)}


def imported(model, folder, posenc="isofpe", options=("--heads", 2), **saving):
    file = save_checkpoint(folder / "a.ckpt", model, posenc, **saving)
    run("import-checkpoint", file, "--output", folder / "bundle", *options)
    return folder / "bundle"


def refused(file, *options):
    message = refusal("import-checkpoint", file, "--output", file.with_name("bundle"), *options)
    assert not file.with_name("bundle").exists()
    return message


def predicted(bundle, file):
    run("predict", bundle, file, "--output", file.with_suffix(".csv"))
    with file.with_suffix(".csv").open() as table:
        return [float(value) for key, value in next(csv.DictReader(table)).items() if "pred_" in key]


@torch.no_grad()
def assert_same_outputs(bundle, model):
    image = torch.randn(SHAPES[type(model)])
    torch.testing.assert_close(afpe_monai.load_bundle(bundle)(image), model(image), atol=1e-4, rtol=0)


def test_the_rebuilt_networks_have_the_authors_numbers_of_parameters():
    models = ChestX("isofpe", 768, 12, 12, 64, 768), EchoNet("isofpe", 384, 8, 8, 1024)
    assert [sum(map(torch.numel, model.parameters())) for model in models] == [42_748_948, 11_097_345]


@pytest.mark.parametrize("posenc", POSENCS)
@pytest.mark.parametrize("network", [ChestX, EchoNet])
def test_the_bundle_computes_what_the_authors_network_does(tmp_path, network, posenc):
    model = build(network, posenc)
    bundle = imported(model, tmp_path, posenc)
    assert_same_outputs(bundle, model)
    name = {"isofpe": "afpe", "fourier": "ifpe", "sincos": "spe"}.get(posenc, posenc)
    assert f"the encoding {name} " in read_json(bundle / "configs/metadata.json")["description"]


@pytest.mark.parametrize("heads", [3, 6, 12, 16], ids=["vit-t", "vit-s", "vit-b", "vit-l"])
def test_chestx_has_a_head_for_every_64_channels_of_attention(tmp_path, heads):
    model = build(ChestX, "isofpe", width=768, layers=1, heads=heads, head_width=64)
    assert_same_outputs(imported(model, tmp_path, options=()), model)


def test_echonet_has_eight_heads_at_the_authors_size(tmp_path):
    model = build(EchoNet, "isofpe", width=384, layers=8, heads=8, mlp=1024)
    bundle = imported(model, tmp_path, options=())
    assert read_json(bundle / "configs/inference.json")["network_def"]["num_heads"] == 8
    (tmp_path / "wrong").mkdir()
    assert "has 8 heads, not 6" in refused((tmp_path / "a.ckpt").rename(tmp_path / "wrong/a"), "--heads", 6)


def test_echonet_of_another_depth_needs_its_heads(tmp_path):
    model = build(EchoNet, "isofpe", width=384, layers=1, heads=6, mlp=1024)
    assert "--heads" in refused(save_checkpoint(tmp_path / "a.ckpt", model, "isofpe"))
    assert_same_outputs(imported(model, tmp_path, options=("--heads", 6)), model)


def test_heads_may_repeat_the_file_but_not_contradict_it(tmp_path):
    model = build(ChestX, "isofpe", layers=1, heads=6, head_width=64)
    file = save_checkpoint(tmp_path / "a.ckpt", model, "isofpe")
    assert "has 6 heads, not 12" in refused(file, "--heads", 12)
    assert_same_outputs(imported(model, tmp_path, options=("--heads", 6)), model)


@pytest.mark.parametrize("by_name", [False, True])
def test_lsfpe_is_refused_by_name(tmp_path, by_name):
    file = save_checkpoint(tmp_path / "a.ckpt", build(EchoNet, "lsfpe"), "lsfpe", by_name)
    assert "the encoding lsfpe, whose random frequencies" in refused(file)


def test_no_encoding_may_be_a_table_or_an_enum_pickled_by_name(tmp_path):
    for stored in ("none", "learnable"):
        (tmp_path / stored).mkdir()
        model = build(ChestX, stored)
        assert_same_outputs(imported(model, tmp_path / stored, "none", by_name=True), model)


@torch.no_grad()
def test_a_radiograph_is_prepared_as_the_authors_do(tmp_path):
    model = build(ChestX, "isofpe")
    small = np.random.default_rng(0).integers(0, 256, (256, 256), dtype=np.uint8)
    Image.fromarray(small).save(tmp_path / "chest.png")
    image = (torch.tensor(small)[16:240, 16:240] / 255 - 0.526) / 0.252
    expected = model(image[None, None]).sigmoid()[0].tolist()
    assert predicted(imported(model, tmp_path), tmp_path / "chest.png") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("frames", [61, 30])
@torch.no_grad()
def test_a_video_gives_every_fourth_frame_whatever_its_rate(tmp_path, frames):
    model = build(EchoNet, "isofpe")
    video = np.random.default_rng(0).integers(0, 256, (frames, 112, 112), dtype=np.uint8)
    write_cine(tmp_path / "echo.dcm", video, FrameTime=40)
    clip = torch.zeros(16, 112, 112)
    clip[: len(video[::4])] = (torch.tensor(video[::4]) - 32.756) / 49.924
    expected = model(clip[None, None])[0].tolist()
    assert predicted(imported(model, tmp_path), tmp_path / "echo.dcm") == pytest.approx(expected, abs=1e-4)


def test_a_pickle_with_code_is_refused_and_not_run(tmp_path):
    marker = tmp_path / "ran"

    class Code:
        def __reduce__(self):
            return open, (str(marker), "w")

    file = save_checkpoint(tmp_path / "a.ckpt", build(ChestX, "none"), "none", callbacks=Code())
    assert "io.open" in refused(file, "--heads", 2)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.register_buffer("gate", torch.ones(1)), "unknown gate"),
        (lambda model: delattr(model, "cls_head"), "lacks head"),
        (lambda model: delattr(model, "pos_embedding"), "not laid out"),
        (lambda model: setattr(model.pos_embedding, "positions", torch.ones(1, 50, 24)), "not laid out"),
        (lambda model: model.cls_token.data.fill_(torch.nan), "NaN"),
    ],
)
def test_another_layout_is_refused(tmp_path, change, message):
    model = build(ChestX, "isofpe")
    change(model)
    assert message in refused(save_checkpoint(tmp_path / "a.ckpt", model, "isofpe"), "--heads", 2)


def test_other_mistakes_are_named(tmp_path):
    file = tmp_path / "a.ckpt"
    assert "--name" in refused(file)
    save_checkpoint(file, build(ChestX, "none"), "none")
    assert "--heads" in refused(file)
    assert "do not divide" in refused(file, "--heads", 3)
    assert "not an empty folder" in refusal("import-checkpoint", file, "--output", tmp_path)
    file.write_bytes(file.read_bytes()[:999])
    assert "damaged" in refused(file)
    torch.save(torch.ones(1), file)
    assert "not one of the authors'" in refused(file)


def test_a_checkpoint_is_fetched_by_name(tmp_path):
    model, repository = build(ChestX, "lfpe"), tmp_path / "hub/afpe/afpe"
    command = ("import-checkpoint", "--output", tmp_path / "bundle", "--heads", 2, "--name")
    with serving(tmp_path / "hub"):
        assert "Cannot fetch" in refusal(*command, "made-up")
        repository.mkdir(parents=True)
        save_checkpoint(repository / "made-up.ckpt", model, "lfpe")
        assert "Choose from: made-up.ckpt" in refusal(*command, "?")
        run(*command, "made-up")
    assert_same_outputs(tmp_path / "bundle", model)
