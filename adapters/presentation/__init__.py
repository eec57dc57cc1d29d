"""The one way that an event, a sum or a table is put in words, for terminals, pages and editors alike."""
