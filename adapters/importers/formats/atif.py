"""Imports ATIF 1.x: one JSON document for each agent, with children embedded or in files beside it."""

from typing import Any

from rlmlog.adapters.importers.formats.atif_document import (
    Document,
    DocumentStep,
    Reference,
    beside,
    file_name,
    read_document,
)
from rlmlog.adapters.importers.formats.atif_extras import has_failed, workplace_of
from rlmlog.adapters.importers.formats.atif_metrics import Metrics, charge, final_charge
from rlmlog.adapters.importers.stated_totals import dollars_beyond, paid_replies, spent
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    Content,
    EndStep,
    MessageStep,
    ReplyStep,
    ResultStep,
    Source,
    SourceAgent,
    Transcript,
)
from rlmlog.adapters.importers.values import content, label, model_name, moment, tool_call
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.usage import Usage, total


def read(source: Source) -> Transcript:
    reader, path = _Reader(), source.files[0].path
    reader.agent(SourceAgent(), document := read_document(path), path)
    home = workplace_of(document.agent.extra) or workplace_of(document.extra)
    return Transcript(list(reader.agents.values()), reader.remarks, reader.continuations, workplace=home)


class _Reader:
    def __init__(self) -> None:
        self.agents: dict[str, SourceAgent] = {}
        self.remarks: list[str] = []
        self.continuations: list[str] = []
        self._paths: set[str] = set()

    def agent(self, agent: SourceAgent, document: Document, path: str) -> Usage:
        """Read the agent with its continuations and descendants, and return what they all spent."""
        self.agents[agent.id] = agent
        agent.name, agent.model = document.agent.name, model_name(document.agent.model_name)
        agent.alone = document.session() if agent.parent else ""
        below, segment = [], 0
        while True:
            self._paths.add(path)
            embedded: dict[str, Document] = {}
            for number, child in enumerate(document.subagent_trajectories or ()):
                id = child.trajectory_id or str(number)
                while id in embedded:
                    id += f"+{number}"
                embedded[id] = child
            for step in document.steps:
                if not (segment and step.is_copied_context):
                    below += self._step(agent, step, f"{agent.id}/{segment}/{step.key}", embedded, path)
            for id in list(embedded):
                below += self._child(agent, Reference(id), embedded, path, SourceAgent())
            following = self._open(agent, path, document.continued_trajectory_ref)
            if following is None:
                status: Any = (document.extra or {}).get("status")
                # A deleted child's trajectory may be imported alone, and a root cannot be deleted.
                if status in ("done", "failed", "cancelled") or (status == "deleted" and agent.parent):
                    agent.steps.append(EndStep(f"{agent.id}/{len(agent.steps)}/{status}", "", status))
                return self._reconcile(agent, document.final_metrics, total(below), path)
            (document, path), segment = following, segment + 1
            self.continuations.append(document.session())

    def _open(self, agent: SourceAgent, path: str, reference: str | None) -> tuple[Document, str] | None:
        target = beside(path, reference)
        if reference is None or target in self._paths:
            return None
        try:
            if target is not None:
                return read_document(target), target
            problem = f"{path}: {reference} was not found in this file's folder"
        except InvalidInput as error:
            problem = str(error)
        if agent.steps:
            agent.gap("continuation", missing.UNREAD_FILE, problem)
        else:
            agent.missing = problem
        return None

    def _step(
        self, agent: SourceAgent, step: DocumentStep, key: str, embedded: dict[str, Document], path: str
    ) -> list[Usage]:
        at, said, steps = moment(step.timestamp), content(step.message), agent.steps
        management = (step.extra or {}).get("context_management")
        if step.source == "agent":
            said.thinking = step.reasoning_content or ""
            said.calls = tuple(tool_call(c.tool_call_id, c.function_name, c.arguments) for c in step.tool_calls or ())
            usage, terms, *_ = charge(step.metrics, step.llm_call_count)
            is_paid = not step.is_copied_context and (step.metrics is not None or step.llm_call_count != 0)
            model = model_name(step.model_name) or agent.model
            place = workplace_of(step.extra)
            steps.append(ReplyStep(key, at, [said], model, usage if is_paid else None, terms=terms, workplace=place))
            if is_paid and not usage.complete and "metrics" not in agent.gaps:
                problem = f"{path}: step {step.step_id} is a call whose usage is not fully on record"
                agent.gap("metrics", missing.IN_USAGE, problem)
        elif (step.extra or {}).get("event") == "gap":
            agent.gap(key, missing.UNSTATED, f"{path}: step {step.step_id}: {said.text}")
        elif isinstance(management, dict) and management.get("boundary") == "replace":
            summary = "\n".join(filter(None, (content(result.content).text for result in step.results)))
            steps += [MessageStep(key, at, "system", said), CompactionStep(f"{key}/summary", at, summary or said.text)]
        elif step.source == "user" and agent.parent and not steps and not said.blocks:
            steps.append(agent.task(at, said.text))
        else:
            steps.append(MessageStep(key, at, "user" if step.source == "user" else "system", said))
        below, after = [], steps[-1] if steps else MessageStep(key, at, "system", said)
        for number, result in enumerate(step.results):
            # Some agents leave the id out where there is only one call to answer.
            only = said.calls[0].id if len(said.calls) == 1 else None
            call = label(result.source_call_id) if result.source_call_id else only
            for reference in () if step.is_copied_context else result.subagent_trajectory_ref or ():
                below += self._child(agent, reference, embedded, path, SourceAgent(tool_call=call, after=after.key))
            if not isinstance(after, CompactionStep) and (call or content(result.content) != Content()):
                output = content(result.content)
                failed = has_failed(output.text, result.extra, step.extra if len(step.results) == 1 else None)
                steps.append(ResultStep(f"{key}/{number}", "", call or key, output, failed))
        return below

    def _child(
        self, parent: SourceAgent, to: Reference, embedded: dict[str, Document], path: str, child: SourceAgent
    ) -> list[Usage]:
        name = to.trajectory_path and file_name(to.trajectory_path)
        child.id, child.parent = label(to.trajectory_id or name or to.session_id or "child"), parent.id
        document = embedded.pop(to.trajectory_id or "", None)
        found = (document, path) if document else self._open(child, path, to.trajectory_path)
        if found is None and not child.missing and (to.trajectory_path or child.id in self.agents):
            return []  # A second reference to one child.
        if child.id in self.agents:
            child.id = parent.key(child.id)
        if found is not None:
            return [self.agent(child, *found)]
        child.missing = child.missing or f"{path}: the trajectory {child.id} is neither embedded nor given a path"
        self.agents[child.id] = child
        return []

    def _reconcile(self, agent: SourceAgent, totals: Metrics | None, below: Usage, path: str) -> Usage:
        """Check the steps' usage against `final_metrics`, and return what the agent and its descendants spent.

        `final_metrics` may or may not include the children, so it is billed only if no step has any usage.
        """
        own = spent(replies := paid_replies([agent]))
        (stated, terms, *_), known = final_charge(totals), own + below
        is_all = bool(stated.total_tokens and not known.total_tokens)
        # Without usage it takes back what an earlier import billed, before the steps had theirs.
        agent.steps.append(ReplyStep(f"{agent.id}/usage", "", [], agent.model, stated if is_all else None, terms=terms))
        if is_all:
            for reply in replies:
                reply.usage = None
            agent.gaps.pop("metrics", None)
            return stated
        family = [agent] if agent.parent else self.agents.values()
        if unknown := [one.reason for one in stated.missing if one.code == missing.UNKNOWN_FIELD]:
            agent.gap("final_metrics", unknown[0], f"{path}: final_metrics has a field that rlmlog does not know")
        if stated.total_tokens > known.total_tokens:
            output = stated.output - known.output
            problem = (
                f"{path}: final_metrics has {stated.total_tokens - known.total_tokens - output:,} input and {output:,} "
                "output tokens that no step accounts for. They are unattributed, and left out of the total"
            )
            agent.gap("unattributed", missing.STATED_TOTAL, problem)
        elif (agent.parent is None or not below.total_tokens) and (
            beyond := dollars_beyond(float(stated.cost_usd or 0), paid_replies(family))
        ):
            problem = f"{path}: final_metrics has ${beyond:,.4f} that no step accounts for"
            agent.gap("unattributed", missing.STATED_TOTAL, problem)
        elif stated.total_tokens and stated.total_tokens < known.total_tokens and agent.parent is None:
            why = (
                "it leaves out the children" if stated.total_tokens == own.total_tokens else "its steps add up to more"
            )
            short = known.total_tokens - stated.total_tokens
            self.remarks.append(
                f"The trajectory's own total is {short:,} tokens ({short / known.total_tokens:.1%}) short: {why}."
            )
        elif agent.parent is None and (
            beyond := dollars_beyond(float(stated.cost_usd or 0), paid_replies(family), sign=-1)
        ):
            self.remarks.append(f"The trajectory's own total is ${beyond:,.4f} below the cost of its steps.")
        return known
