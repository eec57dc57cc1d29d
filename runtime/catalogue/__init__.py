"""Keeping the catalogue up to date, and listing sessions from it."""
