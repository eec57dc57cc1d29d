"""rlmlog's own agents: the supervisor starts a loop for each, which calls the model and runs its cells."""
