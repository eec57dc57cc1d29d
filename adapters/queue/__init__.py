"""The PostgreSQL job queue that `submit` fills and workers empty."""
