"""The session's own Python environment, where cells install packages. It also sees those that rlmlog has.

It is made at the first use of pip, inside the sandbox, since a cell may have left a link in its place. Until then,
`pip` is a script that runs this module: `python -m rlmlog.adapters.kernel.packages ROOT ARGUMENT...`.
"""

import fcntl
import importlib
import importlib.util
import os
import shlex
import shutil
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

# Looked up once, in the fork server.
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_OUR_PYTHON, _OUR_PREFIX = sys.executable, sys.prefix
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
        self._root, self._bin = root, root / "bin"
        self.pip_command = shlex.join([_OUR_PYTHON, "-P", "-m", "rlmlog.adapters.kernel.packages", str(root)])
        self._path_files = {"rlmlog.pth"}

    def activate(self, scripts: Path) -> None:
        """Wherever `python` or `pip` meant rlmlog's environment, they now mean this one. `scripts` is a new folder."""
        first = next((at for at, path in enumerate(sys.path) if path in _OUR_PACKAGES), len(sys.path))
        sys.path.insert(first, str(self._root / _PACKAGES))
        with suppress(OSError):  # On a full disk, cells can still do everything else.
            scripts.mkdir()
            _write_pip_scripts(scripts, f'#!/bin/sh\nexec {self.pip_command} "$@"\n')
        path, ours = os.environ.get("PATH", os.defpath).split(os.pathsep), os.path.dirname(_OUR_PYTHON)
        place = path.index(ours) if ours in path else len(path)
        path[place:place] = [folder for folder in map(str, (self._bin, scripts)) if os.pathsep not in folder]
        os.environ["PATH"] = os.pathsep.join(path)
        self.refresh()

    def refresh(self) -> None:
        """See what has been installed, also by another kernel, or tidied away."""
        sys.executable = _OUR_PYTHON
        if not os.path.isdir(self._root):
            return
        with suppress(OSError):
            self.ensure()  # A copied session may have come from another machine.
            sys.executable = str(self._bin / "python")
            if os.environ.get("VIRTUAL_ENV") == _OUR_PREFIX:
                os.environ["VIRTUAL_ENV"] = str(self._root)
            for file in sorted((self._root / _PACKAGES).glob("*.pth")):
                if file.name not in self._path_files:
                    self._path_files.add(file.name)
                    site.addpackage(str(file.parent), file.name, None)
        importlib.invalidate_caches()

    def ensure(self) -> None:
        if not self._is_ready():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            lock = os.open(self._root, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self._is_ready():
                    self._make()
            finally:
                os.close(lock)

    def _is_ready(self) -> bool:
        with suppress(OSError):
            return (self._root / "pyvenv.cfg").read_bytes() == _SETTINGS and (self._bin / "pip").exists()
        return False

    def _make(self) -> None:
        for folder in (self._bin, self._root / _PACKAGES):
            folder.mkdir(parents=True, exist_ok=True)
        (self._root / _PACKAGES / "rlmlog.pth").write_text(_SEE_OURS)
        for name in ("python", "python3"):
            (link := self._bin / name).unlink(missing_ok=True)
            link.symlink_to(_PYTHON)
        _write_pip_scripts(self._bin, _PIP_SCRIPT)
        (self._root / "pyvenv.cfg").write_bytes(_SETTINGS)


def _write_pip_scripts(folder: Path, content: str) -> None:
    for name in ("pip", "pip3"):
        (folder / name).write_bytes(os.fsencode(content))
        (folder / name).chmod(0o700)


if __name__ == "__main__":
    Packages(root := Path(sys.argv[1])).ensure()
    os.execv(pip := str(root / "bin" / "pip"), [pip, *sys.argv[2:]])
