"""The catalogue's tables, and the SQLite database that holds them for every store but PostgreSQL's."""
