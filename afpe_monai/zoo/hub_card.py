"""A bundle's model card as Hugging Face shows it: README.md at the top, with a YAML header."""

import json

from afpe_monai.bundle.folder import Bundle

CARD_NAME = "README.md"


def hub_card(bundle: Bundle) -> bytes:
    header = {**_licence(bundle), "library_name": "monai", "tags": ["medical", "monai"]}
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())  # JSON is also YAML
    card = bundle.root / "docs" / "README.md"
    return f"---\n{lines}---\n\n".encode() + (card.read_bytes() if card.is_file() else b"")


def _licence(bundle: Bundle) -> dict[str, str]:
    if bundle.weights_licence:
        return {"license": bundle.weights_licence.lower().replace(" ", "-")}
    file = bundle.root / "LICENSE"
    if not file.is_file():
        return {"license": "unknown"}
    if file.read_bytes().split()[:4] == b"Apache License Version 2.0,".split():
        return {"license": "apache-2.0"}
    return {"license": "other", "license_name": "custom", "license_link": "LICENSE"}
