"""The names, arguments, options and settings that programs may rely on. As a script, it prints them."""

import inspect
from importlib import import_module

from afpe_monai.bundle.folder import shipped_bundles
from afpe_monai.cli.arguments import COMMANDS
from afpe_monai.files import read_json

PACKAGES = ("", ".analysis", ".data", ".data.readers", ".data.transforms", ".tasks", ".workflow")
METHODS = {
    "AFPEViT": ("forward", "forward_features"),
    "FeretMLP": ("forward", "forward_features"),
    "PositionEncoding": ("forward", "on_grid"),
    "Predictor": ("find_cases", "predict", "prepare"),
}


def arguments(function):
    """`name@place` where it may be given by position, else `name`; a `?` marks one that may be left out."""
    return [
        {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**", each.KEYWORD_ONLY: each.name}.get(
            each.kind, f"{each.name}@{place}"
        )
        + "?" * (each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        for place, each in enumerate(inspect.signature(function).parameters.values())
    ]


def describe():
    found = {f"afpe-monai {name}": arguments(function) for name, function in COMMANDS.items()}
    for module in (import_module(f"afpe_monai{package}") for package in PACKAGES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            has_arguments = callable(value) and name != "InputError"
            found[path] = arguments(value) if has_arguments else []
            found |= {f"{path}.{each}": arguments(getattr(value, each)) for each in METHODS.get(name, ())}
    for name, bundle in shipped_bundles().items():
        for file in sorted(bundle.config("train").parent.glob("*.json")):
            keys = read_json(file) if file.stem in ("train", "evaluate", "inference") else ()
            found[f"{name}/{file.name}"] = [f"{key}?" for key in keys if "#" not in key]
    return found


def breaks(then, now):
    """What a program that was written against `then` can no longer do."""
    found = [f"{name} is gone" for name in then.keys() - now.keys()]
    for name in then.keys() & now.keys():
        old, new = set(then[name]), set(now[name])
        found += [f"{name} lost {each}" for each in old if not {each, f"{each}?"} & new]
        found += [f"{name} needs {each}" for each in new - old if not each.endswith("?")]
    return found


if __name__ == "__main__":
    for name, words in describe().items():
        print(f"{name}:", *words)
