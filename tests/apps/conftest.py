"""Each app is tested in an environment of its own, which scripts/test-apps makes."""

from importlib.util import find_spec

NEEDS = {"test_label.py": "monailabel", "test_tutorial.py": "monailabel", "test_deploy.py": "holoscan"}
collect_ignore = [file for file, module in NEEDS.items() if find_spec(module) is None]
