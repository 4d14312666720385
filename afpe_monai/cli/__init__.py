"""The `afpe-monai` command."""

import logging
import os
import sys
from collections.abc import Sequence

import fire

from afpe_monai.cli import bundles, experiments, predicting, serving  # noqa: F401 (they register their commands)
from afpe_monai.cli.arguments import COMMANDS, check_flags
from afpe_monai.errors import InputError
from afpe_monai.workflow.context import print_error


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("afpe_monai").setLevel(logging.INFO)
    try:
        check_flags(arguments)
        fire.Fire(COMMANDS, arguments, name="afpe-monai")
    except (InputError, KeyboardInterrupt) as error:
        if os.environ.get("AFPE_MONAI_DEBUG"):
            raise
        print_error(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
