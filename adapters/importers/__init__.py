"""Other agents' transcripts. Each format's module translates into `steps`, and `builder` writes the session."""
