"""Write the files that follow from others: each bundle's configs from its train.json, and the settings page.

Usage: .venv/bin/python scripts/update_derived.py
"""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from afpe_monai.bundle.derive import TEMPLATES, derive_configs
from afpe_monai.bundle.folder import shipped_bundles
from afpe_monai.bundle.settings import SETTINGS, expand
from afpe_monai.files import read_json

ROOT = Path(__file__).parents[1]
LINE_LENGTH = 115
INTRODUCTION = """# Settings

The settings stand at the top of each config, with the bundle's defaults. [Runs](runs.md#settings)
says how to give them. `scripts/update_derived.py` writes this page from `afpe_monai/bundle/settings.json`,
which also checks the values.
"""
REMARKS = {
    ("x-weights", "fix"): "Fixed by the weights.",
    ("x-weights", "hold"): "Fixed by the weights.",
    ("x-resume", "free"): "May change on resume.",
    ("x-resume", "same data"): "May move before a resume.",
}


def derived_files() -> dict[Path, str]:
    files = {ROOT / "docs/reference/settings.md": "\n".join(settings_page())}
    for name, bundle in shipped_bundles().items():
        for stem, config in derive_configs(name, read_json(bundle.config("train"))).items():
            files[bundle.config(stem)] = format_json(config) + "\n"
        files[bundle.root / "configs" / "logging.conf"] = (TEMPLATES / "logging.conf").read_text()
    return files


def format_json(value: Any, indent: str = "", taken: int = 0) -> str:
    """JSON with each nested list or object on one line where it fits."""
    line = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or (indent and len(indent) + taken + len(line) < LINE_LENGTH):
        return line
    inner = indent + "    "
    items = (
        [(f'"{key}": ', item) for key, item in value.items()]
        if isinstance(value, dict)
        else [("", item) for item in value]
    )
    body = ",\n".join(inner + key + format_json(item, inner, len(key)) for key, item in items)
    return f"{line[0]}\n{body}\n{indent}{line[-1]}"


def settings_page() -> Iterator[str]:
    trains = {name: read_json(bundle.config("train")) for name, bundle in shipped_bundles().items()}
    bundles = {
        name: set(train).union(*derive_configs(name, train).values()) for name, train in trains.items()
    }
    overlaid = {
        name: read_json(bundle.config("pretrained"))
        for name, bundle in shipped_bundles().items()
        if "pretrained" in bundle.overlays()
    }
    yield INTRODUCTION
    for group, settings in groupby(SETTINGS.items(), lambda item: item[1]["x-group"]):
        yield f"## {group}\n\n| Setting | Meaning | Value | Only in |\n|---|---|---|---|"
        for name, schema in settings:
            schema = expand(schema)
            remarks = [text for (key, value), text in REMARKS.items() if schema.get(key) == value]
            meaning = " ".join([schema["description"].rstrip(".") + ".", *remarks])
            choices = ", ".join(f"`{choice}`" for choice in schema.get("enum", ()))
            value = choices or schema.get("title", "").removesuffix(", with a capital")
            holders = [bundle for bundle, keys in bundles.items() if name in keys]
            where = ", ".join(holders) * (len(holders) < len(bundles))
            if not holders and (holders := [bundle for bundle, keys in overlaid.items() if name in keys]):
                where = f"`pretrained.json` of {', '.join(holders)}"
            yield f"| `{name}` | {meaning} | {value} | {where} |"
        yield ""


if __name__ == "__main__":
    for path, text in derived_files().items():
        path.write_text(text, encoding="utf-8")
