"""The `afpe-monai` command. Each subcommand imports its work when it runs, so that help is quick."""

import logging
import os
import sys
from collections.abc import Sequence

from afpe_monai.cli import bundles, experiments, predicting, serving  # noqa: F401 (they register their commands)
from afpe_monai.cli.arguments import COMMANDS, run_command, summary
from afpe_monai.errors import InputError
from afpe_monai.terminal import print_error, quiet_libraries
from afpe_monai.version import __version__


def main(arguments: Sequence[str] | None = None) -> None:
    name, *words = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("afpe_monai").setLevel(logging.INFO)
    quiet_libraries()
    try:
        if name in ("-h", "--help"):
            print(_overview())
        elif name == "--version":
            print(__version__)
        else:
            run_command(name, words)
    except (InputError, KeyboardInterrupt) as error:
        if os.environ.get("AFPE_MONAI_DEBUG"):
            raise
        print_error(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _overview() -> str:
    width = max(map(len, COMMANDS))
    commands = "".join(f"  {name:{width}}  {summary(function)}\n" for name, function in COMMANDS.items())
    return (
        f"usage: afpe-monai COMMAND [--help] ...\n       afpe-monai --version\n\ncommands:\n{commands}\n"
        "To train and evaluate, use MONAI's own command:\n"
        "  python -m monai.bundle run training --config_file BUNDLE/configs/train.json --manifest list.csv"
    )
