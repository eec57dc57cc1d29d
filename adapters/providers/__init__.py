"""Model APIs over HTTP, behind the provider port."""
