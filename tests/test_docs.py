import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page for pattern in ("*.md", "docs/**/*.md", "bundles/*/docs/*.md") for page in sorted(ROOT.glob(pattern))
]


def test_the_examples_of_encodings_and_networks_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/networks.md").read_text(), re.DOTALL)
    assert any("UNETR" in block for block in blocks)
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
