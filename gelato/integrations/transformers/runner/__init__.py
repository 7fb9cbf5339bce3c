"""Calls a causal language model so that each row gets the logits of its own forward pass."""
