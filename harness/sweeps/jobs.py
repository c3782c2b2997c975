"""One job of a sweep, wherever a launcher runs it."""

from __future__ import annotations

import gc
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from harness.build import Plan
from harness.process import as_launched, load_torch, show_messages
from harness.runs.folder import Config, FolderInUse, Result, RunFolder, locked
from harness.runs.settings import digest
from harness.signals import STOPPING, StopRequest
from harness.sweeps.folder import SweepFolder

log = logging.getLogger(__name__)

_stops: dict[str, StopRequest] = {}
"""This process's stop request for each sweep it works for."""


class Interrupted(BaseException):
    """Leaves Hydra's launcher, which would catch an Exception and start the next job."""


def family(config: Config) -> str:
    """Equal for jobs that differ only in schedule and length."""
    return digest(config, but=("scheduler", "trainer.duration"))


@dataclass(frozen=True)
class Jobs:
    """Runs a sweep's jobs by folder name. Launchers send it to other processes and machines."""

    sweep: SweepFolder
    configs: Mapping[str, Config]
    families: Mapping[str, str]
    launch: Mapping[str, Any]
    token: str
    """Names this launch of the sweep."""
    parent: int | None
    """The launching process, if jobs run in it or in its children."""

    def __call__(self, composed: object) -> None:
        name = Path(HydraConfig.get().runtime.output_dir).name
        self.run(name, self.configs[name])

    @contextmanager
    def supervised(self) -> Iterator[StopRequest]:
        """In the launching process: pass a signal on to the jobs."""
        self.sweep.stop_marker.unlink(missing_ok=True)
        stop = _stops[self.token] = StopRequest(self._tell_others)
        try:
            if self.parent is None:
                yield stop
            else:
                with stop.listening():
                    yield stop
        finally:
            del _stops[self.token]

    def signalled(self) -> int:
        with suppress(OSError, ValueError):
            return int(self.sweep.stop_marker.read_text("ascii"))
        return 0

    def run(self, name: str, config: Config) -> Result:
        """Train one job, unless it is over. Its failure is written in its folder, never raised."""
        folder = self.sweep.run(name)
        result = folder.result()
        if result.over:
            return result
        with self._stop_request() as stop:
            if stop.number:
                return result
            try:
                with as_launched(self.launch):
                    result = self._train(folder, config, stop)
            except FolderInUse as error:
                log.warning("%s", error)
                return result
            except Exception as error:
                folder.write_failure(folder.result(), error)  # it may have failed before training
                result = folder.result()
            print(f"{name}: {outcome(result)}", flush=True)
        gc.collect()  # an engine refers to itself, and would keep its model while the next is built
        return result

    def _train(self, folder: RunFolder, config: Config, stop: StopRequest) -> Result:
        # Written first, so that a job that kills its worker can be told from one that never began.
        with locked(folder.path):
            folder.write_result(replace(folder.result(), status="stopped", error=None))
        load_torch()
        from harness.engine.world import joined
        from harness.run import Run
        from harness.sweeps.prefixes import share

        plan, own = Plan(config), self.families.get(folder.path.name)
        plan.check(folder.launch().get("chosen", ()))
        siblings = [
            self.configs[name]
            for name, code in self.families.items()
            if code == own and name != folder.path.name
        ]
        head_start: Callable[[Run], None] | None = None
        if siblings and config["sweep"]["share_prefixes"]:
            head_start = partial(share, plan=plan, siblings=siblings, scratch=self.sweep.scratch)
        with joined(plan.trainer.device, slot=self._slot()) as world:
            parts = plan.parts(world, self.sweep.scratch)
            if self.parent not in (None, os.getpid()):  # side by side, their bars would collide
                parts.hooks.pop("progress", None)
            return Run(parts, folder.path, folder.launch(), stop).train(head_start)

    def _slot(self) -> int:
        """This process's number among the sweep's workers, which decides its GPU."""
        for slot in count():
            claim = self.sweep.scratch / f"worker-{self.token}-{slot}"
            with suppress(FileExistsError), claim.open("x") as file:
                file.write(str(os.getpid()))
            if claim.read_text() == str(os.getpid()):
                break
        return slot

    @contextmanager
    def _stop_request(self) -> Iterator[StopRequest]:
        if self.parent is None:
            show_messages()
            with StopRequest().listening() as stop:
                yield stop
            if stop.number:  # the state is saved: now let submitit requeue, or the process end
                signal.raise_signal(stop.number)
            return
        if self.token not in _stops:
            self._become_worker()
        stop = _stops[self.token]
        stop.number = stop.number or self.signalled()
        yield stop
        if stop.number and self.parent == os.getpid():
            raise Interrupted

    def _become_worker(self) -> None:
        show_messages()
        stop = _stops[self.token] = StopRequest(self._tell_others)
        for number in STOPPING:
            signal.signal(number, stop.handle)

        def watch() -> None:
            # joblib's workers would outlive a killed parent, and go on taking jobs from its queue.
            while os.getppid() == self.parent:
                stop.number = stop.number or self.signalled()
                time.sleep(0.1)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def _tell_others(self, number: int) -> None:
        with suppress(OSError):
            self.sweep.stop_marker.write_text(str(number), "ascii")


def objective(result: Result, rank_by: str = "last") -> float:
    """The value that a finished run is ranked by; NaN for any other."""
    if result.status != "finished" or result.monitor is None:
        return math.nan
    value = result.metrics.get(result.monitor.partition(":")[0])
    if rank_by == "best":
        value = result.best["value"] if result.best else None
    return math.nan if value is None else float(value)


def outcome(result: Result) -> str:
    if result.status == "finished":
        return f"{(result.monitor or '').partition(':')[0]} {objective(result):.4f}"
    return f"{result.status}: {result.error}" if result.error else f"stopped at step {result.step}"
