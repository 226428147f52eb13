"""The node in a home: starting it, asking it, borrowing its weights, and closing it."""
