"""Every error that rlmlog raises on purpose."""

from rlmlog.core.errors import *  # noqa: F403
