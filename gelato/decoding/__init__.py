"""The decoding algorithms. Each drives a `BatchState`."""
