"""Parse CSV files as programs and spreadsheets save them, and keep text from being a formula."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

_MAX_HEADER_LINE = 100

# The comma comes last, so that a lone column may have decimal commas.
_SEPARATORS = (";", "\t", "|", ",")

# Besides the comma, a point, an apostrophe and three kinds of space can group thousands.
_GROUPING_MARKS_TO_COMMAS = str.maketrans(".' \u00a0\u202f", ",,,,,")

# Text that begins with apostrophes matches too, so that adding one more can always be undone.
_FORMULA = re.compile(r"'*\s*[=+@-]")


@dataclass(frozen=True)
class Sheet:
    """A CSV file that has been read up to and including its header."""

    names: list[str]
    """The header's names."""
    separator: str
    header_line: int
    """The header's line number, from 1."""
    lines: Iterator[str]
    """The lines below the header, which can be read only once."""

    @classmethod
    def find(cls, lines: Iterator[str], *tests: Callable[[str], bool]) -> Sheet | None:
        """Find the header and the separator, passing over any titles. Return None without a header.

        Each test is given a cell in lower case, and says if that is the name of a column. The
        header is the first line with such a cell. A test is tried only if earlier ones found none.
        """
        top_lines = list(islice(lines, _MAX_HEADER_LINE))
        for is_column_name in tests:
            for line_number, line in enumerate(top_lines, start=1):
                for separator in _SEPARATORS:
                    names = _split_line(line, separator)
                    if any(is_column_name(name.lower()) for name in names):
                        lines_below = chain(top_lines[line_number:], lines)
                        return cls(names, separator, line_number, lines_below)
        return None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the stripped cells of each row that is not empty."""
        reader = csv.reader(self.lines, delimiter=self.separator, skipinitialspace=True)
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield self.header_line + reader.line_num, cells


def as_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula.

    A `Sheet` reads a header that was written so as the names that it stands for.
    """
    return f"'{cell}" if _FORMULA.match(cell) else cell


def decimal(text: str) -> float:
    """Parse a number that has a decimal point or a decimal comma."""
    return float(text.replace(",", "."))


def count(text: str) -> float:
    """Parse a number that should be an integer, such as `1,000`, `1.000` or `1000.0`.

    In an integer, a mark before three digits can only group thousands. Any other is a decimal mark.
    """
    if text.isdigit():
        return int(text)
    leading_digits, *groups = text.translate(_GROUPING_MARKS_TO_COMMAS).split(",")
    if all(len(group) == 3 for group in groups):
        return decimal(leading_digits + "".join(groups))
    return decimal(text)


def _split_line(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [_without_text_mark(cell.strip()) for cell in cells]


def _without_text_mark(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
