"""IPython kernels behind the kernels port. docs/kernel.md shows the processes involved.

Users' saved variables name `api`, `bridge` and `pickling` by module path, so those three must not move.
"""
