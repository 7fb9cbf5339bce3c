"""Translates a JSON schema to a regular expression for a subset of its valid texts."""
