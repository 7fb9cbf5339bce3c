"""Reads `--input` and `--ban-file` files: lines of text, a table with a header, or JSON lines."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gelato.errors import InvalidInputFile
from gelato.inputs.keyword_lines import (
    DELIMITERS,
    KeywordSet,
    check_printable,
    clean_keywords,
    split_line,
)
from gelato.inputs.keyword_tables import (
    MARKDOWN_RULE,
    AmbiguousHeader,
    find_header,
    has_row_numbers,
    parse_row,
)
from gelato.inputs.text import (
    DELIMITER_HINT,
    TABLE_SUFFIXES,
    check_decoded,
    create_line_error,
    normalize_text,
    parse_json,
    read_lines,
)

type _Lines = list[tuple[int, str]]
type _Entries = list[tuple[int, KeywordSet | InvalidInputFile]]

_KEYWORD_FIELDS = "keywords", "concepts"
# Comments, Markdown headings and fences, and Excel's delimiter hint.
_COMMENT = re.compile(rf"\s*(#+ |#+\t(?!.*\t)|//|```|{DELIMITER_HINT.pattern})")
_JSON_START = re.compile(r"\s*(?:\{|\[(?![ xX]\] ))")


def read_words(path: Path) -> list[str]:
    """Read words and phrases, one per line or between delimiters.

    Raises:
        InvalidInputFile: if a line is malformed, or there are no words.
    """
    words: list[str] = []
    for line_number, entry in read_keyword_sets(path, space_separates=False):
        if isinstance(entry, InvalidInputFile):
            raise create_line_error(path, line_number, entry)
        words += entry.keywords
    if not words:
        raise InvalidInputFile(f"{path} has no words")
    return words


def read_keyword_sets(path: Path, space_separates: bool = True) -> _Entries:
    """Return (line number, keyword set or error) for each line that is not blank or a comment.

    The file is read as JSON lines if at least half of its lines begin with an array or an object.

    Args:
        space_separates: whether spaces separate the keywords of a line that has no delimiter.

    Raises:
        InvalidInputFile: if the file is empty, is UTF-16, or is one multi-line JSON document.
    """
    lines = [pair for pair in read_lines(path, strict=False) if not _COMMENT.match(pair[1])]
    if len(lines) > 1 and lines[0][1].strip() in ("[", "{") and lines[-1][1].strip() in ("]", "}"):
        raise create_line_error(path, lines[0][0], "JSON over several lines; give one set per line")
    if 2 * sum(bool(_JSON_START.match(line)) for _, line in lines) >= len(lines):
        return _parse_lines(lines, lambda line: _convert_json(parse_json(line)))
    return _parse_text(lines, path.suffix.lower() in TABLE_SUFFIXES, space_separates)


def _parse_text(lines: _Lines, is_csv: bool, space_separates: bool) -> _Entries:
    errors: _Entries = []
    try:
        header = find_header(lines, is_csv)
    except AmbiguousHeader as error:
        header = None
        errors.append((lines[0][0], error))
        lines = lines[1:]
    lines = [pair for pair in lines if not MARKDOWN_RULE.fullmatch(pair[1])]
    if header is None:
        return errors + _parse_headerless(lines, space_separates)
    for line_number, line in lines:
        if line_number < header.line_number and re.search(r"\w", line):
            message = f"text above the header in line {header.line_number}; delete one of the two"
            errors.append((line_number, InvalidInputFile(message)))
    rows = [pair for pair in lines if pair[0] > header.line_number]
    return errors + _parse_lines(
        rows, partial(parse_row, header=header, space_separates=space_separates)
    )


def _parse_headerless(lines: _Lines, space_separates: bool) -> _Entries:
    first_column = 1 if has_row_numbers(lines) else 0
    delimited = [line.strip() for _, line in lines if re.search(f"[{DELIMITERS}]", line.strip())]
    is_tab_separated = 2 * sum("\t" in line for line in delimited) > len(delimited)

    def parse_line(line: str) -> KeywordSet:
        if not is_tab_separated and re.search("[,;|]", line):
            line = line.replace("\t", " ")
        cells = split_line(line, space_separates).cells
        return KeywordSet(clean_keywords(cells[first_column:]))

    return _parse_lines(lines, parse_line)


def _parse_lines(lines: _Lines, parse: Callable[[str], KeywordSet]) -> _Entries:
    entries: _Entries = []
    for line_number, line in lines:
        try:
            check_decoded(line)
            entry = parse(line)
        except InvalidInputFile as error:
            entries.append((line_number, error))
        else:
            entries += [(line_number, entry)] if entry.keywords else []
    return entries


def _convert_json(value: Any) -> KeywordSet:
    fields = value if isinstance(value, dict) else {"keywords": value}
    keywords = next((fields[name] for name in _KEYWORD_FIELDS if name in fields), None)
    if not (isinstance(keywords, list) and keywords and all(isinstance(k, str) for k in keywords)):
        raise InvalidInputFile(
            'expected a list of strings, by itself or under "keywords" or "concepts"'
        )
    if not isinstance(fields.get("prompt"), str | None):
        raise InvalidInputFile('"prompt" must be a string')
    for keyword in keywords:
        check_printable(keyword)
    return KeywordSet(list(map(normalize_text, keywords)), fields.get("prompt"))
