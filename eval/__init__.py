"""Benchmarks, each run as `python -m eval.NAME`."""
