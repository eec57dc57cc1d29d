"""IPython kernels behind the kernels port. docs/kernel.md shows the processes involved.

Saved variables refer to `api`, `bridge` and `pickling` by module path, so those three must not move.
"""
