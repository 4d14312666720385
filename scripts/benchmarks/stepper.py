"""For release.py: take one training step for each line of input, and print its seconds.

It uses only what every release documents: `monai.bundle.run`, and an overlay with a handler.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from monai.bundle import run

from afpe_monai.workflow import Bundle

TIMES = os.fdopen(os.dup(sys.stdout.fileno()), "w")


class RecipeTimed(BaseException):
    """Ends a run. MONAI would wrap an `Exception`."""


class Stepper:
    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.GET_BATCH_STARTED, self._start)
        # Added late, so that it follows the trainer's other handlers.
        trainer.add_event_handler(
            Events.STARTED, lambda: trainer.add_event_handler(Events.ITERATION_COMPLETED, self._end)
        )

    def _start(self) -> None:
        self.started = time.perf_counter()

    def _end(self, trainer: Engine) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        print(time.perf_counter() - self.started, file=TIMES, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        if trainer.state.iteration == int(sys.argv[2]):
            raise RecipeTimed


def main() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # MONAI logs to standard output.
    overlay = Path("stepper.json")
    overlay.write_text(json.dumps({"+train#handlers": [{"_target_": "__main__.Stepper"}]}))
    sys.stdin.readline()
    for index, (name, recipe, settings) in enumerate(json.loads(sys.argv[1])):
        files = [
            *dict.fromkeys(str(Bundle.find(name).config(each)) for each in ("train", recipe)),
            str(overlay),
        ]
        with suppress(RecipeTimed):
            run(
                "training",
                config_file=files,
                output_dir=f"run{index}",
                epochs=999,
                val_interval=999,
                **settings,
            )


if __name__ == "__main__":
    main()
