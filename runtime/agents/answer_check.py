"""Holding the root's final answer to the type that the caller asked for."""

from collections.abc import Callable
from typing import Any

from rlmlog.core import prompts
from rlmlog.core.events import Rule
from rlmlog.core.rules import endings
from rlmlog.core.state import Agent, RuleState
from rlmlog.core.text import error_text

ATTEMPTS = 3


class AnswerCheck:
    """`parse` gives an answer's value, or raises `ValueError` with what the model should put right.

    It is also told whether the text is a `str` that code gave, and so no JSON.
    """

    def __init__(self, schema: Any, parse: Callable[[str, bool], Any]) -> None:
        self.instruction, self.parse = prompts.typed_answer(schema), parse
        self._run = self._misses = 0

    def problem_with(self, agent: Agent, text: str) -> str | None:
        """Each problem uses up one of the run's attempts."""
        if self._run != agent.run:
            self._run, self._misses = agent.run, 0
        try:
            self.parse(text, False)
        except Exception as error:  # The caller's validators run inside a rule, which must not raise.
            self._misses += 1
            return str(error) if isinstance(error, ValueError) else error_text(error)
        return None

    @property
    def is_spent(self) -> bool:
        return self._misses >= ATTEMPTS

    def give_up(self, state: RuleState, agent: Agent, problem: str) -> Rule:
        yield from endings.fail(
            state, agent, f"{ATTEMPTS} answers did not fit the type asked for: {problem}", "invalid"
        )
