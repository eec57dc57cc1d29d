"""The session's own Python environment, where cells install packages. It also sees those that rlmlog has.

Kernels make it themselves, inside the sandbox, since a cell may have left a link in its place.
"""

import fcntl
import importlib
import importlib.util
import os
import shutil
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

# Looked up once, in the fork server.
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_OUR_BIN, _OUR_PREFIX = os.path.dirname(sys.executable), sys.prefix
_OUR_PACKAGES = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
_PACKAGES = sysconfig.get_path("purelib", "venv", vars={"base": "."})
if importlib.util.find_spec("pip"):
    _PIP = 'exec "$python" -m pip "$@"'
elif shutil.which("uv"):
    _PIP = 'UV_PYTHON="$python" exec uv pip "$@"'
else:
    _PIP = '"$python" -m pip -V >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null\nexec "$python" -m pip "$@"'
_PIP_SCRIPT = f'#!/bin/sh\npython="${{0%/*}}/python"\n{_PIP}\n'
_SEE_OURS = "".join(f"import site; site.addsitedir({path!a})\n" for path in _OUR_PACKAGES)
# The comment makes it differ wherever the environment has to be made again.
_SETTINGS = os.fsencode(f"home = {os.path.dirname(_PYTHON)}\n# For {_OUR_PREFIX!a}, {_PACKAGES}, {_PIP!a}\n")


class Packages:
    def __init__(self, root: Path) -> None:
        self._root, self.pip = root, root / "bin" / "pip"

    def activate(self) -> None:
        """Wherever `python` or `pip` meant rlmlog's environment, they now mean this one."""
        self.ensure()
        first = next((at for at, path in enumerate(sys.path) if path in _OUR_PACKAGES), len(sys.path))
        sys.path.insert(first, str(self._root / _PACKAGES))
        self.refresh()
        sys.executable = str(self._root / "bin" / "python")
        if os.pathsep not in str(self._root):
            path = os.environ.get("PATH", os.defpath).split(os.pathsep)
            path.insert(path.index(_OUR_BIN) if _OUR_BIN in path else len(path), str(self._root / "bin"))
            os.environ["PATH"] = os.pathsep.join(path)
        if os.environ.get("VIRTUAL_ENV") == _OUR_PREFIX:
            os.environ["VIRTUAL_ENV"] = str(self._root)

    def refresh(self) -> None:
        """See what has been installed, also by another kernel."""
        with suppress(OSError):
            for name in sorted(os.listdir(self._root / _PACKAGES)):
                if name.endswith(".pth") and name != "rlmlog.pth":
                    site.addpackage(str(self._root / _PACKAGES), name, None)
        importlib.invalidate_caches()

    def ensure(self) -> None:
        """A cell may have tidied it away, and a copied session may have come from another machine."""
        if not self._is_ready():
            with suppress(OSError):  # On a full disk, cells can still do everything else.
                self._root.mkdir(parents=True, exist_ok=True)
                lock = os.open(self._root, os.O_RDONLY)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    if not self._is_ready():
                        self._make()
                finally:
                    os.close(lock)

    def _is_ready(self) -> bool:
        with suppress(OSError):
            return (self._root / "pyvenv.cfg").read_bytes() == _SETTINGS and self.pip.exists()
        return False

    def _make(self) -> None:
        for folder in (self._root / "bin", self._root / _PACKAGES):
            folder.mkdir(parents=True, exist_ok=True)
        (self._root / _PACKAGES / "rlmlog.pth").write_text(_SEE_OURS)
        for name in ("python", "python3"):
            (link := self._root / "bin" / name).unlink(missing_ok=True)
            link.symlink_to(_PYTHON)
        for script in (self.pip, self.pip.with_name("pip3")):
            script.write_text(_PIP_SCRIPT)
            script.chmod(0o700)
        (self._root / "pyvenv.cfg").write_bytes(_SETTINGS)
