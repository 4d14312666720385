"""Which of the checks with an environment of their own CI finds due."""

import os
import shutil
import subprocess
from pathlib import Path

import afpe_monai

ROOT = Path(__file__).parents[2]
ALL = ["test-newest", "test-install", "test-apps label", "test-apps deploy"]


def test_a_check_is_due_when_what_it_tests_has_changed_or_for_a_release(tmp_path):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("CI_", "GIT_"))}

    def call(*command, **variables):
        return subprocess.check_output(command, cwd=tmp_path, env=plain | variables, text=True).splitlines()

    def commit(path):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as text:
            text.write("#")
        call("git", "add", "--all")
        call("git", "-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "--message", "Change")
        return call(".ci/extras")

    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    call("git", "init", "--quiet")
    assert commit("afpe_monai/version.py") == ALL
    assert commit("README.md") == []
    # The package's real paths, so that moving one of them cannot switch its check off unseen.
    [deploy] = (ROOT / "afpe_monai").glob("*/deploy/app.py")
    assert commit(deploy.relative_to(ROOT)) == commit("README.md") == ["test-apps deploy"]
    assert call(".ci/extras", CI_BASE="HEAD~1") == []
    assert call(".ci/extras", CI_BASE="0" * 40) == call(".ci/extras", CI_ALL="1") == ALL
    assert commit(Path(*afpe_monai.Predictor.__module__.split(".")).with_suffix(".py")) == ALL[2:]
    assert commit("afpe_monai/version.py") == ALL
    assert commit("README.md") == []
