"""Where a table's header is, and what separates its cells. The names of known columns are the best clue."""

import re
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from ...errors import DataError
from .cells import split_cells, without_typed_spaces
from .columns import KNOWN_COLUMNS, column_name
from .options import ReadOptions


class Layout(NamedTuple):
    delimiter: str
    header: list[str]
    line: int
    """The line, from 1, on which the table starts."""
    spaced: bool
    """Whether a space is typed after each delimiter, as in `ID, Text`."""
    merit: tuple[int, float]
    """How many of the names are known, and the share of the rows that are as wide as the header."""


def find_layout(text: str, path: Path, options: ReadOptions) -> Layout:
    """Try each delimiter on the top of the file, and keep the one that makes it a table."""
    first = options.header_line or 1
    sample = text[: 2**22].split("\n", first + 300)[first - 1 : first + 300]
    delimiters = options.delimiter or ("\t,;|" if options.format == "tsv" else ",;\t|")
    layouts = [layout for delimiter in delimiters if (layout := _layout_with(delimiter, sample, first, options))]
    if not layouts:
        raise DataError(f"{path} has no rows" + (f" on line {first}." if options.header_line else "."))
    best, *rivals = [each for each in layouts if each.merit == max(other.merit for other in layouts)]
    if rivals and len(best.header) > 1 and best.delimiter != "\t":
        raise DataError(f"{path} is a table with {best.delimiter!r} and with {rivals[0].delimiter!r}. Set `delimiter`.")
    if not options.header_line and not options.column_names and _is_data(best.header):
        raise DataError(
            f"{path}, line {best.line}: {best.header[:5]} looks like data, not a header. "
            f"Name the columns with `column_names`, or set `header_line={best.line}` if it is the header."
        )
    return best


def _layout_with(delimiter: str, sample: list[str], first: int, options: ReadOptions) -> Layout | None:
    data = without_typed_spaces("\n".join([*sample, ""]), delimiter, options.quote_char).encode() or b"\n"
    by_place: dict[int, tuple[str, ...]] = {}
    for places, table in split_cells(data, delimiter, options.quote_char, 1):
        by_place.update(zip(places.to_pylist(), zip(*table.to_pydict().values(), strict=True), strict=True))
    rows = [list(by_place[place]) for place in sorted(by_place)]
    # Delimiters at the end of a row don't count towards its width.
    widths = {place: width for place, row in enumerate(rows) if (width := _filled_width(row))}
    if not widths or (options.header_line and 0 not in widths):
        return None
    start = min(widths) if options.header_line or options.column_names else _header_place(rows, widths)
    header = rows[start][: widths[start]]
    if options.column_names and not options.header_line:
        header = list(options.column_names)
    fit = sum(place >= start and widths[place] <= len(header) <= len(rows[place]) for place in widths) / len(widths)
    above = sum("".join(row).count("\n") + 1 for row in rows[:start])
    spaced = sample[above].count(delimiter + " ") >= len(header) - 1 > 0
    merit = _known(header), fit if len(header) > 1 and fit >= 0.5 else 0.0
    return Layout(delimiter, header, first + above, spaced, merit)


def _header_place(rows: list[list[str]], widths: dict[int, int]) -> int:
    """The first row that is as wide as the table, unless the names of known columns point to another."""
    usual = max(multimode(widths.values()))
    first = next(place for place, width in widths.items() if width >= usual)
    if _known(rows[first]) and not rows[first][0].startswith("#"):
        return first
    # Further down, the word `text` alone could be a cell of data, unless an empty row is above it.
    clues = (place for place in list(widths)[:20] if _known(rows[place]) > (place >= first and place - 1 in widths))
    return next(clues, first)


def _filled_width(cells: list[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _known(cells: list[str]) -> int:
    return sum(column_name(cell) in KNOWN_COLUMNS for cell in cells)


def _is_data(header: list[str]) -> bool:
    cells = [cell.strip() for cell in header if cell.strip()]
    numbers = [cell for cell in cells if re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell)]
    # pandas numbers the columns that have no name.
    counted = len(cells) > 1 and cells == [str(position) for position in range(len(cells))]
    return 2 * len(numbers) >= len(cells) and not counted and not _known(header)
