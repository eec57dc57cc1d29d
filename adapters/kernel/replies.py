"""Reads a model's reply as a value of the type that a cell asked for."""

import json
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n|json)?(.*)```", re.DOTALL)
_BRACKETED = re.compile(r"^[\[{].*[\]}][ \t]*$", re.DOTALL | re.MULTILINE)
_PROBLEMS_SHOWN = 10


class ReplyType:
    def __init__(self, returns: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(returns)
        self.schema = self._adapter.json_schema()

    def parse(self, text: str, cut_off: bool) -> Any:
        """Raises `ValueError` with what the model should put right."""
        if cut_off:  # Even if it parses: 12 may be the start of 1234.
            raise ValueError("the reply was cut off at the output limit, so give a shorter one")
        try:
            return self._adapter.validate_json(self._json_in(text))
        except ValidationError as error:
            problems = error.errors(include_url=False)[:_PROBLEMS_SHOWN]
            raise ValueError(
                "; ".join(f"{'.'.join(map(str, each['loc'])) or 'reply'}: {each['msg']}" for each in problems)
            ) from None

    def _json_in(self, text: str) -> str:
        """It may stand in a code fence, or between a sentence before it and one after."""
        if is_json(text):
            return text
        if fenced := _FENCE.search(text):
            return fenced[1]
        return inner[0] if (inner := _BRACKETED.search(text)) and is_json(inner[0]) else text


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
