"""Compiles regular expressions, in the syntax of Python's `re`, to automata over characters."""
