"""Reads UTF-8 files as text, numbered lines or JSON lines."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gelato.errors import InvalidInputFile

# The code points to which the `surrogateescape` error handler maps invalid bytes.
_UNDECODED = "\udc80-\udcff"
_NOT_UTF_8 = "not UTF-8; save the file as UTF-8"
# Byte order marks, zero-width spaces, soft hyphens and bidirectional controls. The zero-width
# joiners are not among them, since they are part of Persian words and of emoji.
_INVISIBLE = re.compile("[\ufeff\u200b\u2060-\u2069\u00ad\u200e\u200f\u061c\u202a-\u202e]")
# The line by which Excel names a CSV file's delimiter.
DELIMITER_HINT = re.compile("sep=.$")
TABLE_SUFFIXES = ".csv", ".tsv"


def normalize_nfc(text: str) -> str:
    """Return `text` in NFC, the form that models generate; some systems save accents decomposed."""
    return unicodedata.normalize("NFC", text)


def normalize_text(text: str) -> str:
    """Remove invisible characters and convert to NFC."""
    return normalize_nfc(_INVISIBLE.sub("", text))


def read_text(path: Path, strict: bool = True) -> str:
    """Return the text of `path`, without a byte order mark.

    Args:
        strict: if False, invalid bytes are decoded as surrogates, for `check_decoded` to report.

    Raises:
        InvalidInputFile: if the file is not UTF-8.
    """
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if match := re.search(f"[\0{_UNDECODED * strict}]", text):
        raise create_line_error(path, text.count("\n", 0, match.start()) + 1, _NOT_UTF_8)
    return text


def check_decoded(line: str) -> None:
    """Raise InvalidInputFile if `line` came from bytes that are not UTF-8."""
    if re.search(f"[{_UNDECODED}]", line):
        raise InvalidInputFile(_NOT_UTF_8)


def read_lines(path: Path, strict: bool = True) -> list[tuple[int, str]]:
    """Return (line number, normalized text) for each non-blank line; see `read_text` for `strict`.

    Raises:
        InvalidInputFile: if the file is empty or not UTF-8.
    """
    lines = enumerate(normalize_text(read_text(path, strict)).split("\n"), 1)
    nonblank = [(line_number, line) for line_number, line in lines if line.strip()]
    if not nonblank:
        raise InvalidInputFile(f"{path} is empty")
    return nonblank


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value.

    Raises:
        InvalidInputFile: at the first line that is not JSON.
    """
    for line_number, line in read_lines(path):
        try:
            value = parse_json(line)
        except InvalidInputFile as error:
            raise create_line_error(path, line_number, error) from error
        yield line_number, value


def parse_json(line: str) -> Any:
    """Parse one JSON value. If it is an object, its keys are converted to lower case.

    Raises:
        InvalidInputFile: if `line` is not exactly one JSON value.
    """
    try:
        return normalize_keys(json.loads(line))
    except RecursionError as error:
        raise InvalidInputFile("the JSON is nested too deeply") from error
    except json.JSONDecodeError as error:
        raise InvalidInputFile(
            f"not one whole JSON value ({error.msg}, column {error.colno})"
        ) from error
    except ValueError as error:  # an integer past Python's limit on digits
        raise InvalidInputFile(f"not a supported JSON value ({error})") from error


def normalize_keys(value: Any) -> Any:
    """Return a dict with its keys stripped and in lower case, and any other value unchanged."""
    if not isinstance(value, dict):
        return value
    return {key.strip().lower(): item for key, item in value.items()}


def create_line_error(path: Path, line_number: int, cause: object) -> InvalidInputFile:
    """Return an error whose message is `cause`, prefixed with the file and the line."""
    return InvalidInputFile(f"{path}, line {line_number}: {cause}")
