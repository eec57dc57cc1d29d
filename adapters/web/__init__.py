"""`rlmlog serve`: a local, read-only web app over a store. It parses, calls an operation, and answers in JSON."""
