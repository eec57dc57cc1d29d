"""Recording the model calls of any SDK at the wire, and giving their replies again."""
