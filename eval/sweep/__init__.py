"""How the time of each feature grows with its input."""
