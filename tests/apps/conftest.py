"""Each app is tested in an environment of its own, which scripts/test-apps makes."""

from importlib.util import find_spec

collect_ignore = [
    file
    for file, module in (("test_label.py", "monailabel"), ("test_deploy.py", "holoscan"))
    if find_spec(module) is None
]
