"""What a fresh process imports."""

import subprocess
import sys
from pathlib import Path

import pytest

MASK = Path(__file__).parent / "stored/0.1.0/mask.nii.gz"


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--help"], "crossval"),
        (["predict", "--help"], "--heatmaps"),
        (["predict", "organ3d_afpe", "--heatmap", "x"], "Did you mean 'heatmaps'"),
        (["feret", str(MASK), "--spacing", "1"], "min_mm"),
    ],
)
def test_these_commands_need_neither_monai_nor_torch(tmp_path, arguments, said):
    code = "import sys; sys.modules['torch'] = None; from afpe_monai.cli import main; main()"
    done = python(code, *arguments, cwd=tmp_path)
    assert said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("imports", ["afpe_monai, monai", "afpe_monai.networks.vit, monai"])
@pytest.mark.slow
def test_the_networks_join_monai_in_any_order_of_imports(imports):
    done = python(f"import {imports}; print(monai.networks.nets.AFPEViT is afpe_monai.AFPEViT)")
    assert done.stdout.split() == ["True"], done.stderr


def test_only_our_own_warnings_reach_the_terminal(monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    code = """
import logging, warnings
from afpe_monai.cli import main
main(["--version"])
import nibabel, pydicom
warnings.simplefilter("always")
warnings.warn("theirs")
for name in ("pydicom", "nibabel.global", "matplotlib.font_manager"):
    logging.getLogger(name).warning("theirs")
logging.getLogger("afpe_monai.data").warning("ours")
"""
    assert python(code).stderr == "ours\n"
    monkeypatch.setenv("AFPE_MONAI_DEBUG", "1")
    assert python(code).stderr.count("theirs") >= 4
