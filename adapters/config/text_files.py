"""Reading the text files that users name: settings, skills and context."""

import os

from rlmlog.core.errors import InvalidInput


def read_text(source: str | os.PathLike[str] | int, what: str, limit: int) -> str:
    """UTF-8, with or without a BOM, and with any line ends. An int is the descriptor of standard input."""
    path = "on stdin" if isinstance(source, int) else source
    try:
        with open(source, encoding="utf-8-sig", closefd=not isinstance(source, int)) as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {what} {path}: {error.strerror}. Check the path") from None
    except UnicodeError:
        raise InvalidInput(f"{what} {path} is not UTF-8 text: save it again with the UTF-8 encoding") from None
    if "\0" in text[:1000]:
        raise InvalidInput(f"{what} {path} is binary or UTF-16: save it as text with the UTF-8 encoding")
    if len(text) > limit:
        raise InvalidInput(
            f"{what} {path} is over the limit of {limit:,} characters: name its path in the task instead"
        )
    return text
