"""The workers that run queued sessions, on Procrastinate."""
