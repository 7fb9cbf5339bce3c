"""From a constraint to automata over tokens."""
