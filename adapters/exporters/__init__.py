"""A session's timeline as CSV, ATIF, OTLP or a web page."""
