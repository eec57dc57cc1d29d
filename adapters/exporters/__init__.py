"""A session as CSV, ATIF, OTLP or a web page."""
