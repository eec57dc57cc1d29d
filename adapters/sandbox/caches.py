"""Caches for the package managers and compilers that cells run.

They are not the user's own: what a cell put there would later run outside the sandbox, and uv links its cache's files
into environments, rlmlog's among them.
"""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

_FOLDERS = {
    "XDG_CACHE_HOME": "",
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "npm_config_cache": "npm",
    "YARN_CACHE_FOLDER": "yarn",
    "CARGO_HOME": "cargo",
    "GOPATH": "go",
    "GOCACHE": "go-build",
    "GRADLE_USER_HOME": "gradle",
    "CONDA_PKGS_DIRS": "conda",
    "CCACHE_DIR": "ccache",
    "HF_HOME": "huggingface",
    "HF_HUB_CACHE": "huggingface/hub",
    "MPLCONFIGDIR": "matplotlib",
}


def redirected(environment: Mapping[str, str], caches: Path, kept: Collection[str]) -> dict[str, str]:
    """The environment with every cache in `caches`, except where the user named the variable in `kept`."""
    ours = {name: str(caches / folder) for name, folder in _FOLDERS.items()}
    if " " not in str(caches):  # Maven would split it.
        ours["MAVEN_OPTS"] = f"-Dmaven.repo.local={caches / 'maven'}"
    home = environment.get("HOME", "")
    if os.path.isdir(browsers := f"{home}/.cache/ms-playwright"):  # Programs that are installed there, not cached.
        ours["PLAYWRIGHT_BROWSERS_PATH"] = browsers
    # Cargo keeps its settings, such as a mirror, in the same folder as its cache.
    if os.path.isfile(settings := f"{environment.get('CARGO_HOME', f'{home}/.cargo')}/config.toml"):
        with contextlib.suppress(OSError):
            (caches / "cargo").mkdir(exist_ok=True)
            # A cell can put a link in the folder's place.
            folder = os.open(caches / "cargo", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.symlink(settings, "config.toml", dir_fd=folder)
            finally:
                os.close(folder)
    named = {name.upper() for name in kept}
    if "HF_HOME" in named:
        named.add("HF_HUB_CACHE")  # Ours would come first, and hide the models in that home.
    replaced = {name.upper() for name in ours} - named
    inherited = {name: value for name, value in environment.items() if name.upper() not in replaced}
    return inherited | {name: value for name, value in ours.items() if name.upper() in replaced}
