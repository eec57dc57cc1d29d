"""Where settings come from, which values are secret, and where files go by default."""
