"""Products of automata that are too large to build, evaluated on the host state by state."""
