"""A hook that leaves at the first update, so that the process's life is its start-up time."""

import os

from harness import Hook


class Leave(Hook):
    """Ends the process at once, without saving."""

    def on_step_end(self, engine: object) -> None:
        os._exit(0)
