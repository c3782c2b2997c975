"""Each public name has an entry in the reference that can be read alone, and its example runs."""

import doctest
import inspect
import re
from importlib import import_module

import pytest

from harness.run.check import check_run
from harness.run.rehearsal import rehearse
from scripts import reference

NAMES = [(section, name) for section in reference.SECTIONS for name in section.names]
EXAMPLE = re.compile(r"```pycon\n(.*?)```", re.DOTALL)
WITH_EXAMPLE = [pair for pair in NAMES if EXAMPLE.search(reference.entry(*pair))]


def name_of(value):
    return value if isinstance(value, str) else value.package


def test_every_name_has_one_heading_that_the_index_links_to():
    page = reference.page()
    headings = re.findall(r"^### (.*)", page, re.MULTILINE)
    assert headings == [name for _, name in NAMES]
    assert len({heading.lower() for heading in headings}) == len(headings)  # they are the anchors
    assert [name for name in headings if f"[{name}](#{name.lower()})" not in page] == []


@pytest.mark.parametrize(("section", "name"), NAMES, ids=name_of)
def test_an_entry_begins_with_a_sentence_and_explains_every_argument(section, name):
    public = getattr(import_module(section.package), name)
    docstring = inspect.cleandoc(public.__doc__)
    summary = docstring.split("\n\n")[0]
    assert summary[0].isupper() and summary.endswith(".") and len(summary.split()) >= 6

    if name in reference.NOT_BUILT_BY_USERS or name in reference.EXPLAINED_ELSEWHERE:
        return
    explanation = docstring.partition(">>>")[0] + section.opening
    arguments = inspect.signature(public).parameters
    assert [word for word in arguments if not re.search(rf"`{word}\b", explanation)] == []


def test_every_function_and_every_schedule_has_an_example():
    for section, name in NAMES:
        is_command = section.package == "harness" and name.islower()
        is_schedule = section.package == "harness.schedules" and name != "Frame"
        if is_command or is_schedule:
            assert (section, name) in WITH_EXAMPLE


@pytest.mark.parametrize(("section", "name"), WITH_EXAMPLE, ids=name_of)
def test_an_example_runs_by_itself_and_prints_what_it_shows(section, name, monkeypatch):
    # Starting processes is most of the time of `check`.
    monkeypatch.setattr("harness.commands.check_run", lambda run: check_run(run, rehearse))
    code = "".join(EXAMPLE.findall(reference.entry(section, name)))
    example = doctest.DocTestParser().get_doctest(code, {"__name__": "__main__"}, name, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted > 1 and outcome.failed == 0


def test_an_entry_names_the_options_that_build_it():
    sections = {section.package: section for section in reference.SECTIONS}
    assert "`scheduler=wsd`" in reference.entry(sections["harness.schedules"], "WSD")
    assert "`data=jsonl`" in reference.entry(sections["harness.data"], "Jsonl")
    assert "`hooks=average`" in reference.entry(sections["harness.hooks"], "WeightAverage")
