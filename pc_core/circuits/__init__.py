"""Probabilistic circuits: nodes, folded into layers, and the passes over them."""
