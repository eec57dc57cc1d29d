"""One function for each thing that a user can do. The doors (Python, the command line, ACP, workers) call these."""
