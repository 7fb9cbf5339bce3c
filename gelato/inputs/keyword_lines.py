"""Splits one line of text into keywords: list markers, comments, quotes and delimiters."""

import csv
import re
from typing import NamedTuple

from gelato.errors import InvalidInputFile

DELIMITERS = "\t,;|"
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "|": "vertical bars"}
_FULLWIDTH_DELIMITERS = str.maketrans("\uff0c\u3001\uff1b\uff5c", ",,;|")
_QUOTED = '"[^"]*"'
_SINGLE_QUOTED = r"['\u2018]((?:[^'\u2018\u2019\"]|(?<=\w)['\u2019](?=\w))+)['\u2019]"
# A bullet, a number or a task list's check box, with a keyword after it.
_LIST_MARKER = re.compile(
    r"^(?:[•‣◦▪●]\s*|(?:[-*+>·\u2013\u2014]|\(?[0-9]{1,5}[.)]|\[[ xX]\])\s+)+(?=.*\w)"
)
_TRAILING_COMMENT = r"\s(?:#+|//)(?:\s.*|$)"
_MARKDOWN_EMPHASIS = re.compile(r"(\*{1,2}|`)([^*`]+)\1")
_CONTROL = re.compile("[\0-\x08\x0e-\x1b\x7f]")
_EDGE_JOINERS = "\u200c\u200d"
# Unquoted text in a ban file that, read literally, would probably ban nothing.
_AMBIGUOUS_BANS = {
    r"\w +#[^\W\d]": "'#' may start a comment or a hashtag; put a space after it",
    r"\w\w\.?\*(?![\w*])|(?<![\w*])\*\w\w+(?![\w*])|\\b": "wildcards and regular expressions are "
    "not supported; list each word",
}


class KeywordSet(NamedTuple):
    """The keywords of one text, and the prompt that overrides `--prompt` for it, if any."""

    keywords: list[str]
    prompt: str | None = None


class Row(NamedTuple):
    """The cells of a line, empty ones included, and the delimiter between them."""

    cells: list[str]
    delimiter: str


def split_line(line: str, space_separates: bool) -> Row:
    """Split `line` at one of `DELIMITERS`, or, if it has none and `space_separates`, at spaces.

    Raises:
        InvalidInputFile: if the line is malformed or ambiguous.
    """
    text = re.sub(r"[^\S\t]", " ", re.sub("[“”„]", '"', line))
    text = _LIST_MARKER.sub("", text.strip(" "))
    text = re.sub(f"({_QUOTED})|{_TRAILING_COMMENT}", r"\1", text).strip(" ")
    text = re.sub(f'({_QUOTED})|[^"]+', _normalize_delimiters, text)
    text = _convert_single_quotes(text, DELIMITERS)
    if text.count('"') % 2:
        raise InvalidInputFile("a quote is not closed")
    delimiter = _choose_delimiter(_remove_quoted(text))
    if delimiter is None:
        is_all_quoted = re.fullmatch(f"(?:(?:{_QUOTED}|{_SINGLE_QUOTED}) *)+", text)
        delimiter = " " if space_separates or is_all_quoted else ","
        text = _convert_single_quotes(text, delimiter)
    cells = split_cells(text, delimiter)
    _reject_ambiguity(_remove_quoted(text), len(cells), space_separates)
    return Row(cells, delimiter)


def split_cells(line: str, delimiter: str) -> list[str]:
    """Parse `line` as one CSV record, and strip its cells.

    Raises:
        InvalidInputFile: if it is not valid CSV.
    """
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise InvalidInputFile(str(error)) from error
    return [cell.strip() for cell in cells]


def clean_keywords(cells: list[str]) -> list[str]:
    """Return the non-empty `cells` without Markdown emphasis, and with plain spaces.

    Raises:
        InvalidInputFile: if a cell has a control character.
    """
    keywords = []
    for cell in cells:
        check_printable(cell)
        emphasis = _MARKDOWN_EMPHASIS.fullmatch(cell)
        keywords.append(re.sub(r"\s", " ", emphasis[2] if emphasis else cell).strip(_EDGE_JOINERS))
    return list(filter(None, keywords))


def check_printable(keyword: str) -> None:
    """Raise InvalidInputFile if `keyword` has a control character."""
    if _CONTROL.search(keyword):
        raise InvalidInputFile(f"{keyword!r} has a control character")


def _normalize_delimiters(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"([,;])\t+", r"\1 ", match[0].translate(_FULLWIDTH_DELIMITERS))


def _convert_single_quotes(text: str, delimiters: str) -> str:
    """Replace the single quotes that enclose a whole cell. Apostrophes stay."""
    cell = f"(?<![^{delimiters}]) *{_SINGLE_QUOTED}(?= *(?:[{delimiters}]|$))"
    return re.sub(f"({_QUOTED})|{cell}", lambda match: match[1] or f'"{match[2]}"', text)


def _remove_quoted(text: str) -> str:
    return re.sub(_QUOTED, '""', text)


def _choose_delimiter(unquoted: str) -> str | None:
    if "\t" in unquoted.strip():
        return "\t"
    # `||` is an operator, unless it is an empty cell between single bars.
    delimiters = re.findall(r"[,;]|(?<!\|)\|(?!\|)|(?<=\w)\|(?=\|+\w)", unquoted)
    first, *others = sorted(set(delimiters)) or [None]
    if others:
        raise InvalidInputFile(
            f"both {_DELIMITER_NAMES[first]} and {_DELIMITER_NAMES[others[0]]} separate; quote a "
            "keyword that has either"
        )
    return first


def _reject_ambiguity(unquoted: str, cell_count: int, space_separates: bool) -> None:
    if re.match(r"[\[{] *[\"']", unquoted):
        raise InvalidInputFile(
            "JSON in a file whose other lines are text; use one form for all lines"
        )
    if cell_count > 1 and (label := re.match(r"\w[\w -]*:(?=\s)", unquoted)):
        raise InvalidInputFile(f"{label[0]!r} may be a label; delete it, or quote the keyword")
    for pattern, message in () if space_separates else _AMBIGUOUS_BANS.items():
        if re.search(pattern, unquoted):
            raise InvalidInputFile(f"{message}, or quote the text to ban it literally")
