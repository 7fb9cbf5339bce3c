"""JSON schemas and regular expressions, against token masking."""
