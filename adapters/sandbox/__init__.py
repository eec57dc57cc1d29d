"""Confining cells. docs/sandbox.md says what that does and does not stop.

The host works out a `Policy` (`planning`). The fork server applies it to itself before it loads any kernel code
(`confinement`), by the first mechanism that the machine has, and every kernel inherits it.
"""
