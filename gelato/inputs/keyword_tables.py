"""Finds the header of a table of keywords, and reads its rows by column name."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from operator import itemgetter
from typing import NamedTuple

from gelato.errors import InvalidInputFile
from gelato.inputs.keyword_lines import KeywordSet, Row, clean_keywords, split_cells, split_line

# Title lines may precede the header.
MAX_HEADER_INDEX = 10
_KEYWORD_NAME = re.compile(
    r"(?:(?:ban(?:ned)?|bad|required) ?)?(?:key ?word|kw|concept|word|term|phrase)"
    r"(?P<plural>s| set| list)? ?(?P<number>[0-9]{0,9})"
)
INDEX_NAME = re.compile(r"|#|no|nr|(?:\w+ )?(?:id|idx|index)|row|line|unnamed 0")
_METADATA_NAME = re.compile(
    "(?:note|comment|remark|description|reason|source|target|reference|type|label|count)s?"
    "|category|frequency|language|severity"
)
_MISSING_VALUES = "NA", "N/A", "#N/A", "NaN", "nan"
MARKDOWN_RULE = re.compile(r"[\s|:]*-{3}[\s|:-]*")


class ColumnType(Enum):
    """The content of a column."""

    KEYWORD = auto()
    KEYWORD_LIST = auto()
    PROMPT = auto()
    IGNORED = auto()


class Header(NamedTuple):
    """A table's header line, with the normalized name and the content of each column."""

    line_number: int
    names: list[str]
    delimiter: str
    columns: list[ColumnType]


class AmbiguousHeader(InvalidInputFile):
    """The first line may be a header or a set of keywords."""


def find_header(lines: list[tuple[int, str]], is_csv: bool) -> Header | None:
    """Return the header among the first of the numbered `lines`, if there is one.

    Args:
        is_csv: whether the file's extension says that it is a table.

    Raises:
        AmbiguousHeader: if the first line may be either.
    """
    rows = list(_split_lines(lines[: MAX_HEADER_INDEX + 2]))
    all_names = [normalize_names(row.cells) for _, row in rows]
    if len({tuple(names) for names in all_names if _count_numbered(names)}) > 1:
        return None  # placeholders such as word1 and word2 are the data
    for index, (line_number, row) in enumerate(rows[:MAX_HEADER_INDEX]):
        names = all_names[index]
        is_first = line_number == lines[0][0]
        is_plausible = _has_only_known_names(names) and (is_first or len(names) > 1)
        if is_csv and is_first:
            is_plausible = is_plausible or _are_generated(names)
        rows_below = [other for _, other in rows[index + 1 :]]
        if _is_certain_header(names, rows_below) or (is_csv and is_plausible):
            return Header(line_number, names, row.delimiter, _classify_columns(names))
    if rows and rows[0][0] == lines[0][0]:
        _reject_possible_header(lines[0][1], all_names[0], is_csv)
    return None


def parse_row(line: str, header: Header, space_separates: bool) -> KeywordSet:
    """Return the keywords and the prompt in a `line` below `header`.

    Args:
        space_separates: whether spaces separate the keywords of a cell that has no delimiter.

    Raises:
        InvalidInputFile: if the line is malformed or does not match the header.
    """
    if line.count('"') % 2:
        raise InvalidInputFile("a quote is not closed; a row must be on one line")
    cells = split_cells(line, header.delimiter)
    if normalize_names(cells) == header.names and len(cells) > 1:
        return KeywordSet([])
    extra_cells = cells[len(header.columns) :]
    if any(extra_cells) and header.columns[-1] not in (ColumnType.KEYWORD, ColumnType.KEYWORD_LIST):
        raise InvalidInputFile(
            f"{len(cells)} cells for {len(header.columns)} columns; quote a cell that has "
            f"{header.delimiter!r}"
        )
    keywords = []
    prompt = None
    # `keyword 2` follows `keyword 1` wherever its column is, since `--ordered` uses the order.
    fields = zip(map(_parse_column_number, header.names), header.columns, cells, strict=False)
    for _, column, cell in sorted(fields, key=itemgetter(0)):
        if column is ColumnType.PROMPT:
            prompt = cell or None
        elif (
            column is not ColumnType.IGNORED and cell in _MISSING_VALUES and f'"{cell}"' not in line
        ):
            raise InvalidInputFile(f"{cell} may be a missing value; empty the cell, or quote it")
        elif column is ColumnType.KEYWORD:
            keywords.append(cell)
        elif column is ColumnType.KEYWORD_LIST:
            keywords += _split_list(cell, space_separates and not any(extra_cells))
    return KeywordSet(clean_keywords(keywords + extra_cells), prompt)


def has_row_numbers(lines: list[tuple[int, str]]) -> bool:
    """Return whether the first cells of two or more headerless `lines` count up from 0 or 1."""
    matches = [re.match(r' *"?([0-9]{1,9})"? *[\t,;|]', line) for _, line in lines]
    numbers = [int(match[1]) for match in matches if match]
    sequences = (list(range(start, start + len(lines))) for start in (0, 1))
    return len(lines) > 1 and numbers in sequences


def normalize_names(cells: list[str]) -> list[str]:
    """Return `cells` in lower case, with one space for punctuation, and no empty ones last."""
    names = [re.sub(r"[\s_.:*-]+", " ", cell.lower()).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _split_lines(lines: list[tuple[int, str]]) -> Iterator[tuple[int, Row]]:
    for line_number, line in lines:
        with suppress(InvalidInputFile):
            yield line_number, split_line(line, space_separates=False)


def _reject_possible_header(line: str, names: list[str], is_csv: bool) -> None:
    if is_csv and any(map(_KEYWORD_NAME.fullmatch, names)):
        hint = "name the columns of keywords 'keyword 1', 'keyword 2' and so on in a header"
    elif _has_only_known_names(names) and not re.search("[\"']", line):
        hint = "delete the line, or quote its words"
    else:
        return
    raise AmbiguousHeader(f"{line!r} may be a header or keywords; {hint}")


def _is_certain_header(names: list[str], rows_below: list[Row]) -> bool:
    """Test for a Markdown rule below, the name of an index column, or names such as `word 2`."""
    if not names:
        return False
    next_row = rows_below[0] if rows_below else None
    if next_row and next_row.delimiter == "|" and MARKDOWN_RULE.fullmatch("|".join(next_row.cells)):
        return True
    first_cells = [row.cells[0] for row in rows_below if any(row.cells)]
    is_indexed = len(names) > 1 and first_cells and all(map(str.isdecimal, first_cells))
    return bool(is_indexed and INDEX_NAME.fullmatch(names[0])) or _count_numbered(names) > 1


def _parse_column_number(name: str) -> int:
    """Return 2 for `keyword 2`, and -1 for a name that is not of that form."""
    match = _KEYWORD_NAME.fullmatch(name)
    return int(match["number"]) if match and match["number"] else -1


def _count_numbered(names: list[str]) -> int:
    return sum(_parse_column_number(name) >= 0 for name in names)


def _has_only_known_names(names: list[str]) -> bool:
    """Test for at least one name of a keyword column, and no unknown name."""
    other_names = [name for name in names if not _KEYWORD_NAME.fullmatch(name)]
    return len(other_names) < len(names) and all(
        name == "prompt" or INDEX_NAME.fullmatch(name) or _METADATA_NAME.fullmatch(name)
        for name in other_names
    )


def _are_generated(names: list[str]) -> bool:
    """Test for generated names: `0,1,2`, `V1,V2` or `Column1,Column2`."""
    stem = names[0].rstrip("01") if names else ""
    sequences = ([f"{stem}{start + i}" for i in range(len(names))] for start in (0, 1))
    return names == ["0"] or (len(names) > 1 and names in sequences)


def _classify_columns(names: list[str]) -> list[ColumnType]:
    """If no column is named for keywords, all but the index and the prompt have them."""
    matches = list(map(_KEYWORD_NAME.fullmatch, names))
    columns = []
    for name, match in zip(names, matches, strict=True):
        if match:
            is_list = match["plural"] and not match["number"]
            columns.append(ColumnType.KEYWORD_LIST if is_list else ColumnType.KEYWORD)
        elif name == "prompt":
            columns.append(ColumnType.PROMPT)
        elif any(matches) or INDEX_NAME.fullmatch(name) or _METADATA_NAME.fullmatch(name):
            columns.append(ColumnType.IGNORED)
        else:
            columns.append(ColumnType.KEYWORD)
    return columns


def _split_list(cell: str, space_separates: bool) -> list[str]:
    """Split a cell that is a line of keywords, or a list as pandas writes it."""
    if not cell.startswith("["):
        return split_line(cell, space_separates).cells
    # NumPy arrays are written without commas, which Python would read as one concatenated string.
    with suppress(SyntaxError, ValueError, TypeError):
        items = ast.literal_eval(re.sub(r"(?<=['\"]) +(?=['\"])", ", ", cell))
        if all(isinstance(item, str) for item in items):
            return list(items)
    raise InvalidInputFile(f"{cell!r} is not a list of strings")
