"""The docs' links lead somewhere, their commands are accepted, and the reference is current."""

import re
import shlex
from pathlib import Path
from string import Template

import pytest

from harness import InputError
from harness.checks.plan import check_plan
from harness.config.app import App
from scripts import reference
from tests.support import ROOT

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *DOCS]
STAND_IN_EXAMPLES = 50_000


def test_the_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.page(), "run python -m scripts.reference"


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert anchor in anchors(target), (file, anchor)


def test_the_readme_lists_every_page():
    readme = README.read_text()
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in readme] == []


def training_commands(page):
    """Return the overrides of each command on a page that trains a run or a grid.

    A shell variable must have been set further up the same page.
    """
    variables = {}
    commands = []
    for line in page.read_text().splitlines():
        assignment = re.fullmatch(r'(?:\$ )?(\w+)="(.*)"', line)
        if assignment:
            name, value = assignment.groups()
            variables[name] = Template(value).substitute(variables)
        command = re.match(r"(?:\$ .*|python )-m harness (?:-m )?((?:\$|\S+=).*)", line)
        if command and "hydra/sweeper=" not in line:  # a search is no grid
            expanded = Template(command[1]).substitute(variables)
            commands.append(shlex.split(expanded, comments=True))
    return commands


def covering_points(grid):
    """Return few enough points of a grid to be quick, which still have each of its values."""
    seen = set()
    points = []
    for point in grid:
        if not seen.issuperset(point):
            seen.update(point)
            points.append(point)
    return points


@pytest.fixture
def check_command(monkeypatch):
    """A function that makes the checks before training, with stand-ins for the user's files."""
    Path("refined.csv").write_text("lr\n1\n0.5\n")

    def check(overrides):
        app = App()
        # A launcher may need a plugin that the tests lack.
        job_overrides = [override for override in overrides if not override.startswith("hydra")]
        composed = app.compose(job_overrides)
        for job in app.jobs(composed, covering_points(app.grid(composed))):
            plan = job.plan()
            monkeypatch.setattr(type(plan.source), "stored_size", lambda _: STAND_IN_EXAMPLES)
            monkeypatch.setattr(type(plan.source), "holds_out_by_default", lambda _: True)
            check_plan(plan)
            plan.monitor(plan.task())

    return check


def test_the_overrides_of_the_long_commands_are_accepted(check_command):
    commands = []
    for page in PAGES:
        commands += training_commands(page)
    assert len(commands) > 30
    for overrides in commands:
        print(shlex.join(overrides))  # pytest shows it if the check fails
        check_command(overrides)


@pytest.mark.parametrize(
    "mistake",
    [
        "trainer.duration=banana",
        "trainer.duration=100,banana",
        "scheduler.warmup_steps=-5",
        "data.batch_size=0",
        "task.label_smoothing=2",
    ],
)
def test_a_bad_value_in_a_command_would_be_noticed(check_command, mistake):
    with pytest.raises(InputError, match=mistake.partition("=")[0]):
        check_command(["data=arrays", "data.path=absent.npz", mistake])
