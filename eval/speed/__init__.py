"""Speed and memory, against plain generation and against the peers that are on the Python path."""
