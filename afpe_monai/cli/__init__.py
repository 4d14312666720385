"""The `afpe-monai` command."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fire
from fire.decorators import SetParseFn
from fire.parser import DefaultParseValue

from afpe_monai.analysis import comparison
from afpe_monai.cli import bundles, experiments, predicting  # noqa: F401 (they register their commands)
from afpe_monai.cli.arguments import COMMANDS, check_flags, command, given, optional_path, paths
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.workflow.bundle import shipped_bundles
from afpe_monai.workflow.context import print_error
from afpe_monai.workflow.settings import check_values
from afpe_monai.zoo import predict as prediction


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
