"""Distilling a guide from a language model."""
