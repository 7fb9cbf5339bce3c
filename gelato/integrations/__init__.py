"""Adapters to the libraries that run language models."""
