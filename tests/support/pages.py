"""A real `rlmlog serve`, a real Chromium, and a store with something of everything. Take the fixtures by assignment."""

import asyncio
import atexit
import functools
import json
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

import rlmlog
from rlmlog import Session, ToolCall, open_store
from support.audited import Clock, hostile, opened, review, spent
from support.commands import COMMAND, clean_environment
from support.postgres import find_program

FROZEN = Path(__file__).parents[1] / "format/frozen/format-1/jsonl"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
LONG_NAME = "review-the-module-for-payments-and-refunds-in-the-region-"
fetch = build_opener(ProxyHandler({})).open


def run(coroutine):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as thread:
        return thread.submit(asyncio.run, coroutine).result()


def call(id, name, **arguments):
    return ToolCall(id, name, json.dumps(arguments))


async def parallel(store):
    """Tool calls whose results come out of order, children that end in each way, a long output and images."""
    labels = {"project": "shop", "user": "u1"}
    async with Session.open(store, "parallel", clock=Clock("2027-03-03T10:00:00"), model="m", labels=labels) as session:
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
        await session.record("root", "user", "Read both files.", data={"blocks": [picture]})
        calls = [
            call("a", "Read", file_path="/app/.env"),
            call("b", "Read", file_path="/app/README"),
            call("c", "Task"),
        ]
        await session.record("root", "assistant", "", usage=spent(100, 10, "2", cache_read=300), tool_calls=calls)
        await session.tool_result("root", "b", "\x1b[1;31mneed\x1b[0mle in colour")
        await session.tool_result("root", "a", "Permission denied", error=True)
        children = [
            await session.spawn("root", "Work.", name=LONG_NAME + end, tool_call="c") for end in ("east", "west")
        ]
        await session.tool_result("root", "c", "needle\n" + "filler\n" * 3000 + "needle, needle" + "\nfiller" * 30_000)
        for child, cost in zip(children, ("1", "3"), strict=True):
            await session.record(child.id, "assistant", "Trying.", usage=spent(10, 1, cost))
        await session.fail(children[0].id, "It broke.")
        await session.cancel(children[1].id)


async def long(store):
    async with opened(store, "long", Clock("2027-03-05T10:00:00")) as session:
        await session.record("root", "user", "first\n" * 100)
        await asyncio.gather(*(session.record("root", "user", f"line {n}") for n in range(1000)))
        await asyncio.gather(*(session.spawn("root", "Work.", name=f"w{n}") for n in range(100)))


async def fill(location):
    await review(location)
    await review(location, "crashed", crash=True)
    await hostile(location)
    async with open_store(location) as store:
        await parallel(store)
        await long(store)
        await rlmlog.copy(open_store(FROZEN), "run", store)


@contextmanager
def serving(location, *options, env=None):
    """Gives the app's address."""
    command = [*COMMAND, "serve", "--store", str(location), *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_environment(**env or {}), **pipes) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGTERM)
            errors = server.communicate()[1]
    assert len(errors.splitlines()) == 1, errors


def api(address, path, **values):
    with fetch(f"{address}api/{path}?{urlencode(values, doseq=True)}") as reply:
        return json.load(reply)


class Site:
    """One for each process of the tests. They leave its store unchanged."""

    def __init__(self):
        stack = ExitStack()
        atexit.register(stack.close)
        self.folder = Path(tempfile.mkdtemp())
        stack.callback(shutil.rmtree, self.folder)
        self.store = self.folder / "a store"
        run(fill(self.store))
        self.address = stack.enter_context(serving(self.store, "--no-open"))

    def session(self, name, way):
        if way == "served":
            return f"{self.address}session/{name}"
        if not (file := self.folder / f"{name}.html").exists():
            run(rlmlog.export(open_store(self.store), name, "html", output=file))
        return file.as_uri()


_site = functools.cache(Site)


@pytest.fixture
def site():
    return _site()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium", "Chromium"))


@pytest.fixture
def page(browser):
    """Any error in a script, any refusal by the page's policy, and any request to another host fails the test."""
    page, problems = browser.new_page(viewport={"width": 1400, "height": 900}, timezone_id="UTC"), []
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on(
        "console", lambda line: line.type == "error" and "Failed to load" not in line.text and problems.append(line)
    )
    page.on("request", lambda one: one.url.startswith(("file:", "http://127.0.0.1:")) or problems.append(one.url))
    yield page
    page.close()
    assert problems == []


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def serious_findings(page):
    found = Axe().run(page).response["violations"]
    return [(one["id"], one["nodes"][0]["html"]) for one in found if one["impact"] in ("serious", "critical")]
