import re
import shlex
from pathlib import Path

import pytest
from fire.parser import DefaultParseValue

from afpe_monai.bundle.config import find_overlay, resolve
from afpe_monai.bundle.folder import Bundle

ROOT = Path(__file__).parents[1]
PAGES = [
    page for pattern in ("*.md", "docs/**/*.md", "bundles/*/docs/*.md") for page in sorted(ROOT.glob(pattern))
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"docs/reference/{page}.md").read_text(), re.DOTALL)


def test_the_examples_of_encodings_and_networks_run():
    blocks = examples("networks")
    assert any("UNETR" in block for block in blocks)
    exec("\n".join(blocks), {})


def test_the_examples_of_the_python_interface_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples("python")), names)
    result = names["result"]
    assert (result.ids, result.task.outputs, result.notes) == (["0", "1"], ("large", "small"), ["", ""])
    assert result.predicted.sum(axis=1) == pytest.approx([1, 1])


def test_no_command_of_a_model_card_is_refused():
    cards = "".join(card.read_text() for card in ROOT.glob("bundles/*/docs/README.md"))
    commands = re.findall(r"^afpe-monai (train|evaluate) (?:bundles/)?([a-z]\w+) (.*)", cards, re.MULTILINE)
    assert commands
    for command, name, options in commands:
        bundle, words = Bundle.find(name), shlex.split(options, comments=True)
        typed = {key[2:]: DefaultParseValue(text) for key, text in zip(words[::2], words[1::2], strict=True)}
        typed["output_dir"] = typed.pop("output")
        overlays = [find_overlay(bundle, typed.pop("overlay"))] if "overlay" in typed else []
        stage = "training" if command == "train" else "evaluation"
        assert resolve(bundle, overlays, typed, stage=stage).unused == {}, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
