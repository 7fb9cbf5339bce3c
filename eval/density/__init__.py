"""Density estimation on public benchmarks: `python -m eval.density`."""
