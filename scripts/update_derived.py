"""Write the files that follow from others: each bundle's configs from its train.json, and the settings page.

Usage: .venv/bin/python scripts/update_derived.py
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afpe_monai.bundle.config import TEMPLATES, resolve
from afpe_monai.bundle.folder import shipped_bundles
from afpe_monai.bundle.settings import FIELDS, GROUPS, RULES, annotation_of, in_words
from afpe_monai.bundle.writing import derive_configs
from afpe_monai.files import read_json

ROOT = Path(__file__).parents[1]
LINE_LENGTH = 120
INTRODUCTION = """# Settings

A bundle's `train.json` lists the settings that are particular to it, and the others have the defaults below.
[Runs](runs.md#settings) says how to give them. `scripts/update_derived.py` writes this page from
`afpe_monai/bundle/settings.py`, which also checks the values.
"""
REMARKS = {
    ("weights", "fix"): "Fixed by the weights.",
    ("weights", "hold"): "Fixed by the weights.",
    ("resume", "free"): "May change on resume.",
    ("stages", "e"): "Evaluation only.",
    ("stages", "i"): "Inference only.",
}


def derived_files() -> dict[Path, str]:
    files = {ROOT / "docs/reference/settings.md": "\n".join(settings_page())}
    for bundle in shipped_bundles().values():
        for stem, config in derive_configs(resolve(bundle)).items():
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
    yield INTRODUCTION
    for group in GROUPS:
        yield f"## {group.__name__}\n\n| Setting | Meaning | Value | Default |\n|---|---|---|---|"
        for name in group.model_fields:
            rules = RULES[name]
            remarks = [text for (rule, value), text in REMARKS.items() if getattr(rules, rule) == value]
            meaning = " ".join([rules.description.rstrip(".") + ".", *remarks])
            value = in_words(annotation_of(name)).replace(", with a capital", "")
            stated = {repr(train[name]) for train in trains.values() if name in train}
            is_shared = rules.general and stated <= {repr(FIELDS[name].default)}
            default = f"`{FIELDS[name].default}`" if is_shared else "By bundle"
            yield f"| `{name}` | {meaning} | {value} | {default} |"
        yield ""


if __name__ == "__main__":
    for path, text in derived_files().items():
        path.write_text(text, encoding="utf-8")
