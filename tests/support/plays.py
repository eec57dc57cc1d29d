"""Scripts for the model, and a way to run real sessions against them."""

import json
from contextlib import contextmanager

from rlmlog import events, open_store
from rlmlog.adapters.operations import running
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.core.prompts import SUMMARISE
from rlmlog.runtime.audit.verification import verify

MODEL = "openai/gpt-5"


def task_of(seen):
    """An agent's task. It survives compaction, since a play's summaries start with it."""
    text = seen.messages[0].text
    return text.partition("\n\n")[2].partition("\n")[0] if text.startswith("[") else text


def is_summary(seen):
    return seen.messages[-1].text.startswith(SUMMARISE)


def heard(seen):
    return "\n".join(message.text for message in seen.messages if message.role != "assistant")


def cell(code, **options):
    return Answer(code=code, **options)


def play(parts, otherwise="fine"):
    """Each task has its steps: an answer, a text, or a function of the request. The last one repeats."""

    def script(seen):
        if is_summary(seen) and "summary" not in parts:
            return Answer(task_of(seen))
        steps = parts["summary"] if is_summary(seen) else parts.get(task_of(seen), otherwise)
        steps = steps if isinstance(steps, list) else [steps]
        step = steps[min(sum(message.role == "assistant" for message in seen.messages), len(steps) - 1)]
        step = step(seen) if callable(step) else step
        return Answer(step) if isinstance(step, str) else step

    return script


class Stage:
    """One session, "s", in a real store, with a scripted model behind HTTP."""

    def __init__(self, model, directory, store):
        self.model, self.directory, self.store = model, directory, store
        self.flags = ["--store", store, "--base-url", model.base_url]

    async def run(self, task="main", **settings):
        settings = {"model": MODEL, "base_url": self.model.base_url, "cwd": str(self.directory), **settings}
        return await running.run(task, store=self.store, session="s", **settings)

    async def resume(self, message=None, **settings):
        return await running.resume("s", message, store=self.store, **{"base_url": self.model.base_url, **settings})

    async def events(self, kind=None):
        async with open_store(self.store) as store:
            return [event async for event in events(store, "s") if kind in (None, event.type)]

    async def state(self):
        async with open_store(self.store) as store:
            return (await verify(store, "s")).state

    async def results(self):
        return [event.text for event in await self.events("tool_result")]

    def requests(self, task):
        return [seen for seen in self.model.requests if task_of(seen) == task]

    def assert_exact_bill(self, total):
        bill = self.model.bill()
        assert (total.input, total.output, total.cache_read, total.cache_write) == (
            bill.input,
            bill.output,
            bill.cache_read,
            bill.cache_write,
        )


@contextmanager
def staged(script, directory, kind="jsonl"):
    with ScriptedModel(play(script) if isinstance(script, dict) else script) as model:
        yield Stage(model, directory, f"{kind}:{directory}/store")
    assert model.invalid == []


def wire_text(seen):
    return json.dumps(seen.body, ensure_ascii=False)
