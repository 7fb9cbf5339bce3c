"""Deterministic automata over the pieces of a vocabulary."""
