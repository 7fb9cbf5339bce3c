"""The options of a request, and their defaults."""
