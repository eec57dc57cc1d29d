"""One function for each thing that a user can do. Python, the command line and the other doors call these."""
