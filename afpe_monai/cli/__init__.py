"""The `afpe-monai` command."""

import logging
import os
import sys
from collections.abc import Sequence

from afpe_monai.cli import commands  # noqa: F401 (they register themselves)
from afpe_monai.cli.arguments import run_command
from afpe_monai.errors import InputError
from afpe_monai.terminal import print_error, quiet_libraries
from afpe_monai.version import __version__


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("afpe_monai").setLevel(logging.INFO)
    quiet_libraries()
    try:
        if words[0] == "--version":
            print(__version__)
        else:
            run_command(words)
    except (InputError, KeyboardInterrupt) as error:
        if os.environ.get("AFPE_MONAI_DEBUG"):
            raise
        print_error(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
