"""A session as one self-contained web page."""
