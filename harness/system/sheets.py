"""CSV files as programs and spreadsheets save them."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

_HEADER_WITHIN = 100


@dataclass(frozen=True)
class Sheet:
    """Lines of text, read up to and including their header."""

    names: list[str]
    separator: str
    header_line: int
    lines: Iterator[str]

    @classmethod
    def find(cls, lines: Iterator[str], *tests: Callable[[str], bool]) -> Sheet | None:
        """The header is the first line with a name that passes the first test, or else the next.

        Titles above it are passed over.
        """
        top = list(islice(lines, _HEADER_WITHIN))
        for is_known in tests:
            for number, line in enumerate(top, 1):
                # The comma comes last, so that a lone column may have decimal commas.
                for separator in ";\t|,":
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    names = [cell.strip() for cell in cells]
                    if any(is_known(name.lower()) for name in names):
                        return cls(names, separator, number, chain(top[number:], lines))
        return None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The line number and cells of each row that is not empty."""
        reader = csv.reader(self.lines, delimiter=self.separator, skipinitialspace=True)
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield self.header_line + reader.line_num, cells


def decimal(text: str) -> float:
    """A number with a decimal point or comma."""
    return float(text.replace(",", "."))


def count(text: str) -> float:
    """A whole number, in which a mark before three digits can only group thousands."""
    if text.isdigit():
        return int(text)
    head, *groups = text.translate(str.maketrans(".' \u00a0\u202f", ",,,,,")).split(",")
    grouped = all(len(group) == 3 for group in groups)
    return decimal(head + "".join(groups) if grouped else text)
