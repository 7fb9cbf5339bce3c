"""Reads a `--prompts` file: lines of text, JSON, JSON lines or a table."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from gelato.errors import InvalidInputFile
from gelato.inputs.keyword_lines import DELIMITERS, split_cells
from gelato.inputs.keyword_tables import INDEX_NAME, MAX_HEADER_INDEX, normalize_names
from gelato.inputs.text import (
    DELIMITER_HINT,
    TABLE_SUFFIXES,
    create_line_error,
    normalize_keys,
    normalize_text,
    parse_json,
    read_json_lines,
    read_lines,
    read_text,
)

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_UNSUPPORTED_SUFFIXES = ".yaml", ".yml", ".toml", ".xml", ".html", ".rtf"
# In order of preference.
_COLUMN_NAMES = "prompt", "prompts", "text", "question", "instruction", "input"
_EXPECTED_RECORD = 'expected a string or {"prompt": "..."}'


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    column_count: int
    prompt_index: int


def read_prompts(path: Path) -> list[str]:
    """Return the prompts in `path`, whose extension selects the format.

    Raises:
        InvalidInputFile: naming the line or array item, if the file is malformed.
    """
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InvalidInputFile(
            f"{path}: {suffix} is not supported; use .txt, .csv, .json or .jsonl"
        )
    lines = read_lines(path)
    if suffix in TABLE_SUFFIXES:
        return _read_table(path, lines)
    if suffix in _JSON_SUFFIXES:
        return _read_json(path, lines)
    if _is_prompt_json(lines[0][1]) or _is_prompt_json(read_text(path)):
        raise create_line_error(
            path, lines[0][0], "the file contains JSON; name it *.json or *.jsonl"
        )
    # A trailing space is invisible, and makes a model continue with a word fragment.
    return [line.strip() for _, line in lines]


def _is_prompt_json(text: str) -> bool:
    with suppress(InvalidInputFile):
        value = parse_json(text)
        if isinstance(value, dict):
            return "prompt" in value or "prompts" in value
        return isinstance(value, list) and value != [] and None not in map(_get_prompt, value)
    return False


def _read_json(path: Path, lines: list[tuple[int, str]]) -> list[str]:
    """Read JSON lines, or one document: an array, by itself or under "prompts"."""
    try:
        document = normalize_keys(json.loads(normalize_text(read_text(path))))
    except RecursionError:
        raise create_line_error(path, lines[0][0], "the JSON is nested too deeply") from None
    except ValueError as error:
        is_document = path.suffix.lower() == ".json"
        if is_document and isinstance(error, json.JSONDecodeError) and error.msg != "Extra data":
            raise create_line_error(path, error.lineno, f"not valid JSON ({error.msg})") from error
        records = [(f"line {number}", value) for number, value in read_json_lines(path)]
    else:
        items = document.get("prompts") if isinstance(document, dict) else document
        records = [(f"line {lines[0][0]}", document)]
        if isinstance(items, list):
            records = [(f"array item {number}", item) for number, item in enumerate(items, 1)]
    prompts = []
    for location, record in records:
        prompt = _get_prompt(record)
        if prompt is None:
            raise InvalidInputFile(f"{path}, {location}: {_EXPECTED_RECORD}")
        prompts.append(prompt)
    return prompts


def _get_prompt(record: Any) -> str | None:
    prompt = normalize_keys(record).get("prompt") if isinstance(record, dict) else record
    return prompt if isinstance(prompt, str) else None


def _read_table(path: Path, lines: list[tuple[int, str]]) -> list[str]:
    """Read the column that the header names, or the only column of a table without a header."""
    header = _find_header(lines)
    if header is None:
        if INDEX_NAME.fullmatch(lines[0][1].strip().lower()):
            raise create_line_error(path, lines[0][0], "the header has no column named 'prompt'")
        delimiter = "\t" if "\t" in lines[0][1] or path.suffix.lower() == ".tsv" else ","
        if len(lines) > 1 and all(";" in line for _, line in lines):
            delimiter = ";"
        header = _Header(0, delimiter, 1, 0)
    prompts = []
    for line_number, cells in _read_records(path, header.delimiter):
        if line_number <= header.line_number or not any(cells):
            continue
        if any(cells[header.column_count :]) or len(cells) <= header.prompt_index:
            raise create_line_error(
                path,
                line_number,
                f"expected {header.column_count} column(s) and found {len(cells)}; name the column "
                f"of prompts 'prompt' in a header, and quote cells that have {header.delimiter!r}",
            )
        prompts.append(cells[header.prompt_index])
    return list(filter(None, prompts))


def _find_header(lines: list[tuple[int, str]]) -> _Header | None:
    """Lines above a header of one column would be prompts, so it must be the first line."""
    lines = [pair for pair in lines[:MAX_HEADER_INDEX] if not DELIMITER_HINT.match(pair[1])]
    for (index, (line_number, line)), delimiter in product(enumerate(lines), "," + DELIMITERS):
        with suppress(InvalidInputFile):
            names = normalize_names(split_cells(line, delimiter))
            if index == 0 and names in (["0"], ["", "0"]):  # pandas's name for an unnamed column
                return _Header(line_number, delimiter, len(names), len(names) - 1)
            for name in _COLUMN_NAMES if index == 0 else ["prompt"] * (len(names) > 1):
                if name in names:
                    return _Header(line_number, delimiter, len(names), names.index(name))
    return None


def _read_records(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each record's first line, and its stripped cells."""
    text = re.sub(rf"\A{DELIMITER_HINT.pattern}", "", normalize_text(read_text(path)), flags=re.M)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise create_line_error(path, line_number, f"not valid CSV ({error})") from error
