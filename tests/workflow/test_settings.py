"""Settings mean what was typed, or a warning says that they mean nothing."""

import copy
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from monai.bundle import run

from afpe_monai import InputError, Predictor
from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.folder import Bundle, shipped_bundles
from afpe_monai.bundle.settings import SCHEMA, SETTINGS
from afpe_monai.cli import main
from afpe_monai.data import load_cohort
from afpe_monai.files import read_json, write_json
from afpe_monai.tasks import Multiclass
from afpe_monai.terminal import bundle_command as printed_command
from afpe_monai.terminal import typed_names
from afpe_monai.workflow import ToPredictiond, context
from tests.bundle_maker import make_bundle
from tests.runs import bundle_command, configs, evaluate, flags, tiny, train
from tests.workflow.test_own_data import write_manifest, write_scans

ROOT = Path(__file__).parents[2]
ORGAN = Bundle.find("organ3d_afpe")


def test_the_derived_configs_and_the_table_of_settings_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/update_derived.py"))["derived_files"]().items():
        assert path.read_text("utf-8") == text, "Run scripts/update_derived.py."


@pytest.mark.parametrize("name", shipped_bundles())
def test_every_setting_is_declared(name):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    keys = list(read_json(shipped_bundles()[name].config("train")))
    assert set(keys[1 : keys.index("num_workers") + 1]) <= SETTINGS.keys()


def test_resolve_applies_overlays_then_overrides_and_changes_neither():
    overlay = {"epochs": 3, "seed": 1, "+train#setup": ["$1"], "network_def#num_layers": 5}
    overrides = {"seed": 2, "network_def#num_heads": 3}
    before = copy.deepcopy((overlay, overrides))
    config = resolve(ORGAN, [overlay], overrides).config
    assert (config["epochs"], config["seed"], config["train"]["setup"]) == (3, 2, ["$1"])
    assert (config["network_def"]["num_layers"], config["network_def"]["num_heads"]) == (5, 3)
    assert (overlay, overrides) == before
    assert resolve(ORGAN, [config]).config == config


@pytest.mark.parametrize(
    ("overlays", "overrides", "idle"),
    [
        ([], {"temperature": 100}, "temperature"),
        ([], {"temperature": 100, "encoding": "spe"}, None),
        ([], {"tied_axes": [0, 5]}, "tied_axes"),
        ([], {"tied_axes": [0, 2], "learn_scales": True}, None),
        ([], {"dataset": "x", "manifest": "list.csv"}, "dataset"),
        ([], {"scales": 2, "finetune_from": "organ3d_afpe"}, "scales"),
        (["paper"], {"manifest": "list.csv"}, None),
        (["baseline"], {"encoding": "spe"}, "encoding"),
        (["baseline"], {"patch_size": 2, "epochs": 3}, "patch_size"),
    ],
)
def test_a_typed_setting_without_effect_is_found(overlays, overrides, idle):
    assert list(resolve(ORGAN, list(map(ORGAN.config, overlays)), overrides).idle) == [idle] * bool(idle)


def test_a_run_warns_of_what_it_ignores_or_scrambles(tmp_path, capfd):
    trained = train(
        "organ3d_afpe", tmp_path / "run", manifest=write_manifest(tmp_path, "volume"), temperature=5
    )
    assert "temperature has no effect: only SPE" in "".join(capfd.readouterr())
    evaluate(trained, tmp_path / "out", split_seed=4)
    assert "split_seed has no effect: the split in" in "".join(capfd.readouterr())
    other_heads = {"network_def#num_heads": 4, "network_def#dim_head": 4}
    train("organ3d_afpe", tmp_path / "tuned", finetune_from=str(trained.root), epochs=1, **other_heads)
    assert "trained with num_heads 2, and this network has 4" in "".join(capfd.readouterr())


def test_a_predictor_says_that_the_weights_fix_the_scales(caplog):
    predictor = Predictor("organ3d_afpe", scales=5.0)
    assert "scales has no effect: the trained weights fix it" in caplog.text
    assert predictor.network.positions.encoding.scales.tolist() == [0.5] * 3


def test_a_predictor_uses_the_configs_inferer(tmp_path):
    bundle = Bundle(make_bundle("chestx_afpe", tmp_path))
    zeros = "$lambda image, network, **geometry: 0 * network(image, **geometry)"
    write_json(bundle.config("inference"), read_json(bundle.config("inference")) | {"inferer": zeros})
    assert (Predictor(bundle.root).run({"image": torch.randn(1, 1, 28, 28)}) == 0.5).all()


def test_a_run_keeps_what_was_edited_in_its_source(tmp_path):
    source = Bundle(shutil.copytree(Bundle.find("chestx_afpe").root, tmp_path / "source"))
    edits = {
        "note": "$print('hello')",
        "inference": ["@note", "$@output.write(@evaluator.run, @dataset, @collector)"],
    }
    write_json(source.config("inference"), read_json(source.config("inference")) | edits)
    run(
        "training",
        config_file=str(source.config("train")),
        output_dir=str(tmp_path / "run"),
        **tiny("chestx_afpe"),
    )
    derived = read_json(Bundle(tmp_path / "run").config("inference"))
    assert derived.items() >= (edits | {"image_size": 28}).items()


def test_targets_choose_among_nihs_findings():
    whole, chosen = (
        load_cohort("radiograph", phantoms=60, targets=names) for names in (None, ["mass", "Edema"])
    )
    assert chosen.task.outputs == ("Mass", "Edema")
    expected = [(case.target[9], case.target[3]) for case in whole.splits["train"]]
    assert [case.target for case in chosen.splits["train"]] == expected


@pytest.mark.slow
def test_paths_stay_as_they_were_typed(tmp_path):
    (tmp_path / "a#b").mkdir()
    (tmp_path / "run").mkdir()
    write_manifest(tmp_path / "a#b", "mask")
    words = [
        "--output_dir",
        "run#2",
        "--overwrite",
        "True",
        "--manifest=a#b/list.csv",
        *flags(tiny("feret_mlp")),
    ]
    done = bundle_command(
        "run", "training", "--config_file", *configs("feret_mlp", "train"), *words, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert not list((tmp_path / "run").iterdir())
    assert evaluate(Bundle(tmp_path / "run#2"), tmp_path / "out")["data"] == "list"
    assert train(
        "feret_mlp", tmp_path / "tuned", finetune_from=str(tmp_path / "run#2"), epochs=1
    ).weights.is_file()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("age,# lesions", ["age", "# lesions"]),
        ("lesion #2", "lesion #2"),
        ("['a #1, left']", ["a #1, left"]),
        ("None", None),
    ],
)
def test_typed_names_keep_their_number_signs(text, names):
    assert typed_names(text) == names


def write_columns(folder, names):
    rows = [
        f"{row['image']},{index},{index * 2},{index * 3},1"
        for index, row in enumerate(write_scans(folder, "video"))
    ]
    (folder / "list.csv").write_text("\n".join([",".join(["image", *names, "other"]), *rows]))
    return str(folder / "list.csv")


def test_column_names_stay_text(tmp_path):
    names = ("% stenosis", "# lesions", "$ spent")
    # MONAI reads a leading % as a macro before any code of a bundle has run. A space keeps it from that.
    typed = [" % stenosis", *names[1:]]
    trained = train(
        "echonet_afpe", tmp_path / "run", manifest=write_columns(tmp_path, names), targets=typed, epochs=1
    )
    assert trained.task.outputs == names
    assert "r2_# lesions" in evaluate(trained, tmp_path / "out")["metrics"]


@pytest.mark.slow
def test_our_own_commands_take_a_leading_percent_sign(tmp_path):
    names = ("% stenosis", "@rest", "a::b")
    write_json(tmp_path / "tiny.json", tiny("echonet_afpe", epochs=1))
    settings = {
        "manifest": write_columns(tmp_path, names),
        "targets": list(names),
        "overlay": tmp_path / "tiny.json",
    }
    main(
        [
            "study",
            "echonet_afpe",
            *flags(settings | {"output": tmp_path / "study", "encodings": "afpe", "seeds": 0}),
        ]
    )
    assert Bundle(tmp_path / "study/runs/afpe_seed0/bundle").task.outputs == names


def test_a_star_import_of_monais_networks_leaves_the_package_alone():
    names = {}
    exec("import afpe_monai; from monai.networks.nets import *", names)
    assert names["afpe_monai"] is sys.modules["afpe_monai"]
    assert names["AFPEViT"] is names["afpe_monai"].AFPEViT


def test_a_monai_with_other_private_names_is_named(monkeypatch):
    def renamed(overrides):
        return context.monai_call("run", "override")

    monkeypatch.setattr("monai.bundle.run", renamed)
    with pytest.raises(InputError, match=r"does not work with MONAI .*has no override"):
        renamed({})


def test_windows_gets_a_command_in_its_own_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    options = ["--output_dir", r"C:\My Runs\a"]
    command = printed_command("evaluation", [Path("C:/My Runs/train.json")], *options)
    assert command.endswith(subprocess.list2cmdline(["--config_file", "['C:/My Runs/train.json']", *options]))


def test_predictions_leave_the_device_before_they_become_float64():
    class WithoutFloat64(torch.Tensor):
        """As on Apple's GPUs."""

        def double(self):
            raise TypeError("no float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    output = torch.zeros(1, 2).as_subclass(WithoutFloat64)
    assert ToPredictiond(Multiclass(("a", "b")))({"pred": output})["pred"].tolist() == [[0.5, 0.5]]
