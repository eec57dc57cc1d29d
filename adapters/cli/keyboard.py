"""Keeping what is typed or pasted during a turn as it is, for the next prompt."""

import contextlib
import os
import termios
from collections.abc import Iterator
from typing import Any

_LOCAL_MODES, _INPUT_MODES, _CHARACTERS = 3, 0, 6


class Keyboard:
    """In its usual mode a terminal cuts a line at 4,095 characters, and hands a paste over line by line."""

    def __init__(self, *, is_held: bool) -> None:
        self._usual: list[Any] | None = termios.tcgetattr(0) if is_held else None

    def __enter__(self) -> None:
        if self._usual is not None:
            mode = termios.tcgetattr(0)
            mode[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO)
            mode[_INPUT_MODES] &= ~termios.ICRNL
            mode[_CHARACTERS][termios.VMIN], mode[_CHARACTERS][termios.VTIME] = 1, 0
            termios.tcsetattr(0, termios.TCSANOW, mode)

    def __exit__(self, *_: object) -> None:
        if self._usual is not None:
            with contextlib.suppress(OSError, termios.error):  # The terminal may have gone.
                os.write(2, b"\x1b[?2004l")
                termios.tcsetattr(0, termios.TCSANOW, self._usual)

    def mark_pastes(self) -> None:
        """The prompt asks the terminal for that too, and takes it back when it ends."""
        if self._usual is not None:
            with contextlib.suppress(OSError):
                os.write(2, b"\x1b[?2004h")

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):
                self.__enter__()
            self.mark_pastes()
