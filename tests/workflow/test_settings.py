"""Settings mean what was typed, and one that would mean nothing is refused."""

import copy
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fire.parser import DefaultParseValue
from monai.bundle import run

from afpe_monai import InputError, Predictor
from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.folder import Bundle, shipped_bundles
from afpe_monai.bundle.settings import FIELDS
from afpe_monai.bundle.syntax import is_computed
from afpe_monai.cli import main
from afpe_monai.data import load_cohort
from afpe_monai.files import read_json, write_json
from afpe_monai.terminal import bundle_command as printed_command
from afpe_monai.terminal import typed_names
from afpe_monai.workflow.configure import _variables_of
from tests.bundle_maker import make_bundle
from tests.data.readers.builders import write_nifti
from tests.runs import bundle_command, configs, evaluate, flags, infer, tiny, train
from tests.workflow.test_own_data import write_manifest, write_scans

ROOT = Path(__file__).parents[2]
ORGAN = Bundle.find("organ3d_afpe")


def test_the_derived_configs_and_the_table_of_settings_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/update_derived.py"))["derived_files"]().items():
        assert path.read_text("utf-8") == text, "Run scripts/update_derived.py."


@pytest.mark.parametrize("name", shipped_bundles())
def test_a_shipped_config_is_short_and_its_plain_values_are_declared_settings(name):
    file = shipped_bundles()[name].config("train")
    assert len(file.read_text().splitlines()) <= 110
    assert file.read_text().count('"$') <= 10
    config = read_json(file)
    plain = {
        key
        for key, value in config.items()
        if isinstance(value, int | float | str) and not is_computed(value)
    }
    assert plain <= FIELDS.keys()


def test_resolve_applies_overlays_then_overrides_and_changes_neither():
    overlay = {"epochs": 3, "seed": 1, "+train#setup": ["$1"], "network_def#num_layers": 5}
    overrides = {"seed": 2, "network_def#num_heads": 3}
    before = copy.deepcopy((overlay, overrides))
    config = resolve(ORGAN, [overlay], overrides).items
    assert (config["epochs"], config["seed"], config["train"]["setup"]) == (3, 2, ["$1"])
    assert (config["network_def"]["num_layers"], config["network_def"]["num_heads"]) == (5, 3)
    assert (overlay, overrides) == before
    assert resolve(ORGAN, [config]).items == config


@pytest.mark.parametrize(
    ("overlays", "overrides", "unused"),
    [
        ([], {"temperature": 100}, "temperature"),
        ([], {"temperature": 100, "encoding": "spe"}, None),
        ([], {"tied_axes": [0, 5]}, "tied_axes"),
        ([], {"tied_axes": [0, 2], "learn_scales": True}, None),
        ([], {"dataset": "x", "manifest": "list.csv"}, "dataset"),
        ([], {"scales": 2, "finetune_from": "organ3d_afpe"}, "scales"),
        ([], {"learning_rate": 1.0, "optimizer#lr": 0.5}, "learning_rate"),
        ([], {"phantoms": 5, "manifest": "list.csv"}, "phantoms"),
        ([], {"resamples": 5}, "resamples"),
        ([], {"backbone_learning_rate": 0.1}, "backbone_learning_rate"),
        (["pretrained"], {"max_slice_step": 2}, "max_slice_step"),
        (["paper"], {"manifest": "list.csv"}, None),
        (["baseline"], {"encoding": "spe"}, "encoding"),
        (["baseline"], {"patch_size": 2, "epochs": 3}, "patch_size"),
    ],
)
def test_a_typed_setting_without_effect_is_found(overlays, overrides, unused):
    assert list(resolve(ORGAN, list(map(ORGAN.config, overlays)), overrides).unused) == [unused] * bool(
        unused
    )


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    """Of MR-like volumes, on a split that the manifest gives."""
    folder, random = tmp_path_factory.mktemp("listed"), np.random.default_rng(0)
    rows = [f"{row}.nii,{row + 0.5},{('train', 'val', 'test')[row % 3]}" for row in range(12)]
    for row in range(12):
        write_nifti(folder / f"{row}.nii", random.uniform(0, 3000, (8, 8, 4)).astype(np.int16))
    (folder / "list.csv").write_text("\n".join(["image,label,split", *rows]))
    return train("organ3d_afpe", folder / "run", manifest=str(folder / "list.csv"), epochs=1)


FOR_OTHER_DATA = [{"window": [0, 80]}, {"sensitivity": 0.9}, {"calibration_temperature": 2}, {"colour": True}]


@pytest.mark.parametrize("typed", [*FOR_OTHER_DATA, {"temperature": 5}, {"split_seed": 4}], ids=str)
def test_training_refuses_a_setting_without_effect(regression, typed, tmp_path):
    with pytest.raises(InputError, match=f"{next(iter(typed))} has no effect"):
        train("organ3d_afpe", tmp_path / "run", manifest=str(regression.root.with_name("list.csv")), **typed)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("typed", [*FOR_OTHER_DATA, {"epochs": 3}, {"split_seed": 4}, {"scales": 5}], ids=str)
def test_evaluation_and_inference_refuse_a_setting_without_effect(regression, typed, tmp_path):
    scan = regression.root.with_name("0.nii")
    for call in (
        lambda: evaluate(regression, tmp_path, **typed),
        lambda: infer(regression, scan, tmp_path, **typed),
        lambda: Predictor(regression.root, **typed),
    ):
        with pytest.raises(InputError, match=f"{next(iter(typed))} (has no effect|is fixed by the trained)"):
            call()
    assert not list(tmp_path.iterdir())


def documented_commands():
    """The workflow, config files and settings of each `monai.bundle run` in the docs."""
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("bundles/*/docs/README.md")]:
        for line in re.findall(
            r"^\w.*-m monai\.bundle run (.*)", page.read_text().replace("\\\n", " "), re.MULTILINE
        ):
            stage, *words = shlex.split(line, comments=True)
            typed = {
                name[2:]: DefaultParseValue(text) for name, text in zip(words[::2], words[1::2], strict=True)
            }
            yield stage, np.ravel(typed.pop("config_file")).tolist(), typed


def test_no_documented_command_is_refused(regression, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("DATA").mkdir()
    commands = list(documented_commands())
    assert commands
    for stage, files, typed in commands:
        found = [ROOT / file.replace("RUN", str(regression.root)) for file in files]
        bundle = Bundle(found[0].parents[1])
        config = resolve(bundle, [file for file in found[1:] if file.is_file()], typed, stage=stage)
        assert config.unused == {}, files


@pytest.mark.parametrize(
    ("plan", "typed", "interval"),
    [
        ({"epochs": 470, "val_interval": 94}, {"epochs": 50}, 10),
        ({"epochs": 470, "val_interval": 94}, {"epochs": 150}, 30),  # the bundle's own length
        ({"epochs": 470, "val_interval": 94}, {"epochs": 50, "val_interval": 25}, 25),
        ({"epochs": 40, "val_interval": 20}, {}, 20),
        ({"epochs": 20}, {}, 4),
    ],
)
def test_the_interval_of_validation_follows_the_length(plan, typed, interval):
    assert resolve(ORGAN, [plan], typed).settings.val_interval == interval


def test_a_shortened_plan_is_validated_five_times(tmp_path):
    write_json(tmp_path / "plan.json", tiny("feret_mlp", epochs=470, val_interval=94))
    files = configs("feret_mlp", "train", tmp_path / "plan.json")
    run("training", config_file=files, output_dir=str(tmp_path / "run"), epochs=10)
    assert [row["epoch"] for row in Bundle(tmp_path / "run").history() if "val_mae" in row] == [
        2,
        4,
        6,
        8,
        10,
    ]


def test_a_predictor_uses_the_configs_inferer(tmp_path):
    bundle = Bundle(make_bundle("chestx_afpe", tmp_path))
    zeros = "$lambda image, network, **geometry: 0 * network(image, **geometry)"
    write_json(bundle.config("inference"), read_json(bundle.config("inference")) | {"inferer": zeros})
    assert (Predictor(bundle.root).predict(ROOT / "tests/stored/0.1.0/image.png").predicted == 0.5).all()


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
        "--output_dir=run#2",
        "--overwrite",
        "True",
        *flags(tiny("feret_mlp", manifest="a#b/list.csv")),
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
        return _variables_of("run", "override")

    monkeypatch.setattr("monai.bundle.run", renamed)
    with pytest.raises(InputError, match=r"does not work with MONAI .*has no override"):
        renamed({})


def test_windows_gets_a_command_in_its_own_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    options = ["--output_dir", r"C:\My Runs\a"]
    command = printed_command("evaluation", [Path("C:/My Runs/train.json")], *options)
    assert command.endswith(subprocess.list2cmdline(["--config_file", "['C:/My Runs/train.json']", *options]))
