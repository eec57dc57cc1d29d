"""Showing a page in the user's browser."""

import os
import shutil
import subprocess
import sys


def open_on_desktop(page: str) -> bool:
    """Not `webbrowser`, which falls back to a text browser and waits for it."""
    on_mac = sys.platform == "darwin"
    opener = shutil.which("open" if on_mac else "xdg-open")
    if not opener or not (on_mac or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return False
    nowhere = subprocess.DEVNULL
    subprocess.Popen([opener, page], stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    return True
