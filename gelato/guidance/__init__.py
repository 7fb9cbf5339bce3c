"""The look-ahead: its backward tables, and the batch state that scores next tokens with them."""
