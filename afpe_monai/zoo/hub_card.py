"""A bundle's model card as Hugging Face shows it: README.md at the top, with a YAML header."""

import filecmp
import json
import re

from afpe_monai.bundle.folder import METADATA_KEY, Bundle, shipped_bundles

CARD_NAME = "README.md"
# The hub refuses a card whose licence it does not know. These are those of its identifiers that data carry.
HUB_LICENCES = {
    *("apache-2.0", "mit", "cc0-1.0", "odbl", "odc-by", "pddl", "cc-by-2.0", "cc-by-3.0", "cc-by-sa-3.0"),
    *(f"cc-by{terms}-4.0" for terms in ("", "-sa", "-nd", "-nc", "-nc-sa", "-nc-nd")),
}


def hub_card(bundle: Bundle) -> bytes:
    header = {**_licence(bundle), "library_name": "monai", "tags": ["medical", "monai"]}
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())  # JSON is also YAML
    card = bundle.root / "docs" / "README.md"
    return f"---\n{lines}---\n\n".encode() + (card.read_bytes() if card.is_file() else b"")


def _licence(bundle: Bundle) -> dict[str, str]:
    """LICENSE covers the configs. Weights follow their training data, whose terms only the user knows."""
    if bundle.weights_licence:
        name = "-".join(re.findall(r"[a-z0-9.]+", bundle.weights_licence.lower())) or "custom"
        return {"license": name} if name in HUB_LICENCES else _other(name, CARD_NAME)
    file = bundle.root / "LICENSE"
    if file.is_file() and file.read_bytes().split()[:4] != b"Apache License Version 2.0,".split():
        return _other("custom", file.name)
    return {"license": "apache-2.0" if file.is_file() and _owes_nothing(bundle) else "unknown"}


def _other(name: str, file: str) -> dict[str, str]:
    return {"license": "other", "license_name": name, "license_link": file}


def _owes_nothing(bundle: Bundle) -> bool:
    """Whether it has no weights, the package's own, or weights that saw only phantoms."""
    if not bundle.weights.is_file() or (bundle.synthetic and "backbone" not in bundle.metadata[METADATA_KEY]):
        return True
    shipped = [each.weights for each in shipped_bundles().values() if not each.weights_licence]
    return any(file.is_file() and filecmp.cmp(file, bundle.weights, shallow=False) for file in shipped)
