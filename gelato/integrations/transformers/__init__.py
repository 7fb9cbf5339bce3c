"""Loading, running and steering `transformers` models."""
