r"""Parses a schema's `pattern`, which has ECMA-262 syntax, by translating it for `re`.

Syntax that ECMA-262 rejects and Python accepts, such as `(?i)` or `\Z`, is read as Python reads it.
"""

import re
import sys

from gelato.constraints.regex_parser import parse_regex
from gelato.constraints.regex_syntax import Terms
from gelato.errors import UnsupportedConstraint
from gelato.limits import check_pattern_length

_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = (
    rf"{_SURROGATE_PAIR}|\\(?:u\{{{_HEX}+\}}|u{_HEX}{{4}}"
    rf"|U{_HEX}{{8}}|x{_HEX}{{2}}|c[A-Za-z]|[bN]\{{[A-Za-z][^}}]{{0,99}}\}}|[0-7]{{1,3}}|.)"
)
# The first alternative is Python's `[^]a]`, which is a syntax error in ECMA-262.
_CLASS = r"\[\^?+(?:\](?:\\.|[^\[\]\\])*|(?:\\.|[^\]\\])*)\]"
# An unterminated class consumes the remainder, so that the scan takes linear time.
_TOKEN = re.compile(rf"{_CLASS}|{_ESCAPE}|(?P<unterminated>\[.*)", re.DOTALL)
_CLASS_MEMBER = re.compile(f"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CATEGORY_ESCAPES = {rf"\{letter}" for letter in "dDsSwW"}
_EMPTY_CLASSES = {"[]": r"[^\s\S]", "[^]": r"[\s\S]"}


def parse_ecma_pattern(pattern: str) -> Terms:
    """Return the syntax tree of `pattern`.

    Raises:
        InvalidConstraint, UnsupportedConstraint, TooLarge: as `parse_regex` does.
    """
    check_pattern_length(len(pattern))
    return parse_regex(_TOKEN.sub(_translate_token, pattern))


def find_rust_syntax(pattern: str) -> str | None:
    """Return the first token of `pattern` that has another meaning in Rust's regex crate."""
    for match in _TOKEN.finditer(pattern):
        token = match[0]
        if token.startswith("["):
            unescaped = re.sub(_ESCAPE, "a", token[1:], flags=re.DOTALL)
            if token in _EMPTY_CLASSES or re.search(r"\[|&&|--(?!\])|~~", unescaped):
                return token
        elif token.startswith((r"\<", r"\>", r"\b{")):
            return token
    return None


def _translate_token(match: re.Match[str]) -> str:
    token = match[0]
    if match["unterminated"]:
        return token
    if not token.startswith("["):
        return _translate_atom(token)
    if token in _EMPTY_CLASSES:
        return _EMPTY_CLASSES[token]
    if posix_class := re.search(r"\[:\^?[a-z]+:\]", token[1:]):
        raise UnsupportedConstraint(
            f"the pattern has the POSIX class {posix_class[0]}, which ECMA-262 does not define; "
            "use a range such as [A-Za-z]"
        )
    opening = "[^" if token.startswith("[^") else "["
    return opening + _CLASS_MEMBER.sub(_translate_member, token[len(opening) : -1]) + "]"


def _translate_member(match: re.Match[str]) -> str:
    r"""Translate one character or range of a class. In `[\w-.]` the hyphen is a literal."""
    atoms = list(filter(None, match.groups()))
    hyphen = r"\-" if _CATEGORY_ESCAPES.intersection(atoms) else "-"
    return hyphen.join(map(_translate_atom, atoms))


def _translate_atom(atom: str) -> str:
    if not atom.startswith("\\"):
        return re.escape(atom)
    if atom.startswith(r"\u{"):
        code_point = int(atom[3:-1], 16)
        return re.escape(chr(code_point)) if code_point <= sys.maxunicode else atom
    if re.fullmatch(_SURROGATE_PAIR, atom):
        return bytes.fromhex(atom[2:6] + atom[8:]).decode("utf-16-be")
    if atom.startswith(r"\c") and len(atom) == 3:
        return rf"\x{ord(atom[2]) % 32:02x}"
    return atom
