"""Tokens as bytes and characters."""
