"""The wheel, the shape of the package, and the settings that it makes for its process."""

import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from tests.forking import fork
from tests.support import ROOT, TINY, finish, result, spawn


def test_the_built_wheel_trains_outside_the_checkout():
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    Path("site/where.py").write_text("import harness.config as c; print(c.__file__, c.CONF)")
    installed = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    assert finish(spawn(module="where", env=installed)).count(installed["PYTHONPATH"]) == 2
    output = finish(spawn("scheduler=noam", "optimizer=adamw", env=installed))
    assert "load_model" in output.splitlines()[-1]  # no library prints anything at the exit
    (run,) = Path("outputs").glob("*/*")
    assert result(run)["metrics"]["val_accuracy"] > 0.9


def test_the_development_page_names_all_that_lies_at_the_top():
    page = (ROOT / "docs/development.md").read_text()
    paths = (ROOT / "harness").glob("[a-z]*")
    names = [f"{path.name}/" if path.is_dir() else path.name for path in paths]
    assert [name for name in names if f"`{name}`" not in page] == ["py.typed"]


def test_the_way_from_a_command_to_the_loop_is_short_and_is_the_documented_one():
    Path("depth.py").write_text(
        "import harness, os, traceback\n"
        "class Hook(harness.Hook):\n"
        "    def on_step_start(self, engine):\n"
        "        stack = traceback.walk_stack(None)\n"
        "        print(*(frame.f_code.co_qualname for frame, _ in stack), flush=True)\n"
        "        os._exit(0)\n"
    )
    frames = finish(fork(*TINY, "+hooks.depth._target_=depth.Hook")).split()
    path = frames[frames.index("Engine.fit") : frames.index("<module>") + 1]
    page = (ROOT / "docs/development.md").read_text()
    assert len(path) <= 9
    assert [name for name in path[:-1] if name not in page] == []


@pytest.mark.parametrize(("setting", "calls"), [(None, 1), ("0", 0)])
def test_the_allocator_tuning_can_be_switched_off(monkeypatch, setting, calls):
    from harness.system import process

    made = []
    monkeypatch.setattr(process, "_keep_memory_in_the_heap", lambda: made.append(1))
    monkeypatch.setattr(process.platform, "libc_ver", lambda: ("glibc", "2"))
    monkeypatch.setattr(process, "_is_guest", threading.Event())
    monkeypatch.setenv("HARNESS_TUNE_MALLOC", setting or "")
    process.load_torch.__wrapped__()
    assert len(made) == calls
