"""Every error that rlmlog raises on purpose."""

from rlmlog.core.errors import *  # noqa: F403
from rlmlog.core.ports.kernels import KernelError as KernelError
from rlmlog.core.ports.kernels import OutcomeUnknown as OutcomeUnknown
from rlmlog.core.ports.provider import ProviderError as ProviderError
