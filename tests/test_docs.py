import re
import shlex
from string import Template

import pytest

from harness.config.overrides import normalized, parse, split_hydra_overrides
from scripts import reference
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.page(), "run python -m scripts.reference"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def training_commands():
    """The overrides of each command that needs a user's files or much time, so is never run."""
    lines = [line for page in PAGES for line in re.findall(r"^\$ (.*)", page.read_text(), re.M)]
    shell = {}
    for name, value in re.findall(r'^(\w+)="(.*)"$', "\n".join(lines), re.M):
        expanded = Template(value).substitute(shell)
        assert shell.setdefault(name, expanded) == expanded, f"${name} has two meanings"
    found = re.findall(r"python -m harness (?:-m )?((?:\$|\S+=).*)", "\n".join(lines))
    return [shlex.split(Template(command).substitute(shell)) for command in found]


def test_the_overrides_of_the_long_commands_are_accepted(cli):
    commands = training_commands()
    assert len(commands) > 15
    for overrides in commands:
        first_job = [
            f"{one.get_key_element()}={next(one.sweep_string_iterator())}"
            if one.is_sweep_override()
            else one.input_line
            for one in parse(normalized(split_hydra_overrides(overrides)[0], sweeping=True))
        ]
        cli(*first_job, "--cfg", "job")
