"""The interfaces that the runtime needs from outside: a store, a model provider and kernels."""
