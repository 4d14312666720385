from pathlib import Path

import pytest

from afpe_monai import __version__
from afpe_monai.cli import arguments
from afpe_monai.cli.arguments import COMMANDS
from tests.zoo.commands import refusal, run


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def copy(name: str, *files: Path, output: Path = Path("out"), count: int = 1, force: bool = False):
        """Copy files.

        Args:
            name: A name.
            files: The files.
            output: Where to.
            count: How often.
            force: Replace them.
        """
        calls.append((name, files, output, count, force))

    def train(name: str, *, top_k: int = 1, **settings: str):
        """Train.

        Args:
            name: A name.
            top_k: A number.
            settings: Any setting.
        """
        calls.append((name, top_k, settings))

    monkeypatch.setattr(arguments, "COMMANDS", {"copy": copy, "train": train})
    return calls


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("copy 1e3", ("1e3", (), Path("out"), 1, False)),
        ("copy a 1,2 --output 007 --count=-3", ("a", (Path("1,2"),), Path("007"), -3, False)),
        ("copy a --force b --count 2 c", ("a", (Path("b"), Path("c")), Path("out"), 2, True)),
        ("copy --force False a", ("a", (), Path("out"), 1, False)),
        ("train --epochs 3 a --top-k 2 --net#size=[1,2]", ("a", 2, {"epochs": "3", "net#size": "[1,2]"})),
        ("train a --learn_scales --seed 1 --seed -2", ("a", 1, {"learn_scales": "True", "seed": "-2"})),
    ],
)
def test_arguments_arrive_as_typed(calls, line, expected):
    run(*line.split())
    assert calls == [expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cop a", "Did you mean 'copy'"),
        ("copy", "required: NAME"),
        ("copy a --outpt b", "Did you mean 'output'"),
        ("copy a -o b", "Unrecognized arguments: -o"),
        ("copy a --output", "--output: expected one argument"),
        ("copy a --force false", "force must be True or False"),
        ("train a b", "Unrecognized arguments: b"),
    ],
)
def test_a_faulty_command_is_not_run(calls, line, message):
    assert message in refusal(*line.split())
    assert not calls


@pytest.mark.parametrize("name", COMMANDS)
def test_help_succeeds_wherever_it_is_asked_for(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(name, "something", "--help")
    assert f"usage: afpe-monai {name}" in capsys.readouterr().out
    run()
    assert f"\n  {name} " in capsys.readouterr().out


def test_the_version_is_printed(capsys):
    run("--version")
    assert capsys.readouterr().out == f"{__version__}\n"
