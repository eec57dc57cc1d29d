"""A run's final answer, and the type that its caller wants it to have."""

import contextlib
import json
from typing import Any, Self

from rlmlog.core.errors import InvalidInput, RunFailed
from rlmlog.core.events import StatusChanged
from rlmlog.projections.state import State
from rlmlog.runtime.agents.answer_check import AnswerCheck
from rlmlog.runtime.agents.supervisor import outcome
from rlmlog.runtime.log.journal import Journal


class FinalAnswer(str):
    """The root's final answer, with the id and the state of its session."""

    session: str
    state: State
    value: Any
    """Of the type `returns`. Without one, what was given to `final_answer`, or else the text."""

    @classmethod
    async def of(cls, journal: Journal, check: AnswerCheck | None) -> Self:
        """Raises `RunFailed` if the root failed."""
        seq, answer = journal.state.root.answer, cls(text := await outcome(journal))
        answer.session, answer.state, answer.value = journal.session, journal.state, text
        if seq and check:
            try:
                ending = await journal.fetch(seq)
                is_a_str = isinstance(ending, StatusChanged) and ending.body.data != "json"
                answer.value = check.parse(text, is_a_str)
            except ValueError as problem:  # It was given when no type, or another, was asked for.
                raise RunFailed(journal.session, f"its answer does not fit returns: {problem}", "invalid") from None
        elif seq and (await journal.fetch(seq)).body.data == "json":
            with contextlib.suppress(ValueError):  # Masking or an erasure may have broken it.
                answer.value = json.loads(text)
        return answer


def answer_check(returns: Any) -> AnswerCheck | None:
    if returns is None:
        return None
    from rlmlog.adapters.kernel.replies import ReplyType, is_json

    try:
        expected = ReplyType(returns)
    except Exception as error:
        problem = str(error).partition("\n")[0]
        raise InvalidInput(f"returns must be a type that pydantic can read from JSON: {problem:.300}") from None

    def parse(text: str, is_a_str: bool) -> Any:
        """Where text is a valid answer, it is one as it stands: a word needs no quotes, and prose is not searched."""
        if is_a_str or not is_json(text):
            with contextlib.suppress(ValueError):
                return expected.parse(json.dumps(text if is_a_str else text.strip()), False)
        try:
            return expected.parse(text, False)
        except ValueError:
            with contextlib.suppress(ValueError):
                return expected.parse(json.dumps(text.strip()), False)
            raise

    return AnswerCheck(expected.schema, parse)
