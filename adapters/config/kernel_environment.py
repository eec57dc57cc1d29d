"""The environment variables that kernels and MCP servers get."""

import re
from collections.abc import Iterable
from fnmatch import translate

from rlmlog.adapters.config.secrets import in_variables
from rlmlog.adapters.config.sources import Config
from rlmlog.core.masking import is_guessable

# What tells programs where things are and how to behave. docs/sandbox.md lists the same.
ALLOWED = """
    PATH HOME USER LOGNAME SHELL TERM TZ TMPDIR LANG LANGUAGE LC_* NO_COLOR CI XDG_*_HOME XDG_*_DIRS
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_* *_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CA*
    GIT_AUTHOR_* GIT_COMMITTER_* GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM GIT_CONFIG_NOSYSTEM
    PYTHON* VIRTUAL_ENV CONDA_* MAMBA_* PYENV_* PIP_* UV_* MPLBACKEND HF_HOME HF_ENDPOINT HF_HUB_*
    NODE_PATH NODE_OPTIONS NVM_* NPM_CONFIG_* CARGO_* RUSTUP_* RUSTFLAGS GOROOT GOPATH GOPROXY GOFLAGS GOSUMDB GOPRIVATE
    JAVA_HOME GEM_* CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH *LIBRARY_PATH PKG_CONFIG_PATH CMAKE_* SDKROOT
    DEVELOPER_DIR NIX_* CUDA_* *_VISIBLE_DEVICES *_NUM_THREADS
""".split()  # noqa: SIM905
_ALLOWED = re.compile("|".join(map(translate, ALLOWED)), re.IGNORECASE)
_USER_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
# No cell works without these, even if a password happens to be part of one.
_ESSENTIAL = re.compile(r"\w*PATH|HOME|USER|LOGNAME|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX")


def kernel_environment(config: Config, secrets: Iterable[str]) -> dict[str, str]:
    """Those that are allowed and hold no secret, and those that `pass_env` names."""
    keys = [secret for secret in secrets if not is_guessable(secret)]

    def is_harmless(name: str, value: str) -> bool:
        holds_secret = any(in_variables({name: value})) or any(key in value for key in keys)
        return bool(_ESSENTIAL.fullmatch(name)) or not holds_secret

    # Without its address, a tool would turn to the public index. Without only the password, it is refused and says so.
    allowed = {name: _USER_IN_URL.sub("", value) for name, value in config.environ.items() if _ALLOWED.match(name)}
    passed = {name: value for name, value in config.environ.items() if name in config.pass_env}
    return {name: value for name, value in allowed.items() if is_harmless(name, value)} | passed | config.kernel_env
