"""How quickly the web app and the exported page answer in Chromium, which must be on the PATH.

    python benchmarks/viewer.py session            a session of 1,000,000 events, served
    python benchmarks/viewer.py store              100,000 sessions, served
    python benchmarks/viewer.py file               50,000 events and 500 agents, exported
    python benchmarks/viewer.py search --projects DIR     beside agentsview, on Claude Code's logs

A step lasts from the action until no answer is awaited and the next frame is drawn.
"""

import argparse
import asyncio
import json
import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import auditing
import psutil
from measure import MODEL, RLMLOG, STORES, medians, process_seconds, report, scratch, texts, verdict
from playwright.sync_api import sync_playwright

from rlmlog import Session, ToolCall, Usage, open_store

EVENTS_PER_ROUND, TEAM, ROUNDS = 3, 64, 12
COUNTING = """
  window.awaited = 0;
  const plainFetch = fetch;
  window.fetch = async (address, options) => {
    const counts = !/known=|api.status/.test(address) && !(window.ignored && address.includes(window.ignored));
    awaited += counts;
    try {
      const reply = await plainFetch(address, options);
      await reply.clone().arrayBuffer();
      return reply;
    } finally {
      setTimeout(() => (awaited -= counts));
    }
  };
  window.$ = (selector) => document.querySelector(selector);
  window.press = (selector, key) => $(selector).dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  window.set = (selector, value, type) => (($(selector).value = value), $(selector).dispatchEvent(new Event(type)));
  window.somewhere = (n) => Math.ceil($("#slider").max * (((n + 1) * 0.618) % 1));
  window.timed = async (action, n) => {
    const began = performance.now();
    action(n);
    do await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    while (awaited);
    return performance.now() - began;
  };
"""
SESSION_STEPS = {
    "move the slider": "set('#slider', somewhere(n), 'input')",
    "go to an event": "set('#seq', somewhere(n), 'change')",
    "scroll the transcript": "$('#transcript').scrollTop += 800",
    "choose an agent": "press('#tree', 'ArrowDown')",
    "scroll the tree": "$('#tree').scrollTop += n % 2 ? -300 : 400",
    "zoom the timeline": "press('#tree', n % 4 < 2 ? '+' : '-')",
    "sort by cost": "$(`[data-sort='${n % 2 ? '' : 'total'}']`).click()",
    "step to the next match": "ignored = '/matches'; $('#search').value = 'finding 7:'; press('#search', 'Enter')",
}
# No two rounds ask the same, so nothing that was kept of one helps the next.
STORE_STEPS = {
    "overview of a month": "location.hash = `#/?since=2026-03-${10 + n}&until=2026-04-${10 + n}`",
    "overview of nine months": "location.hash = `#/?since=2026-01-${10 + n}`",
    "overview of a project": "location.hash = `#/?label=project=p${n}`",
    "overview by a label of 2,000 values": "location.hash = `#/?by=label:user&since=2026-01-${10 + n}`",
    "a bar's sessions": "location.hash = `#/sessions?spent=1&label=project=p${n}&since=2026-01-20&until=2026-01-20`",
    "a page of sessions": "location.hash = `#/sessions?offset=${50 + 5000 * n}`",
    "sessions by cost": "location.hash = `#/sessions?sort=cost&offset=${50 * n}`",
    "sessions of a user": "location.hash = `#/sessions?label=user=u${n}`",
    "sessions by id": "location.hash = `#/sessions?q=a${n}f`",
}
SEARCH_STEPS = {
    "search, with hits": "location.hash = `#/search?q=${'a small question'.slice(0, 4 + n)}`",
    "search, with none": "location.hash = `#/search?q=absent${n}`",
}


async def record(location, events, agents):
    """Teams of children make tool calls at once."""
    words = texts(600)

    async def work(session, number):
        child = await session.spawn("root", f"Review module {number}.", name=f"module-{number}")
        for step in range(events // agents // EVENTS_PER_ROUND):
            call = ToolCall(f"c{step}", "ipython", json.dumps({"code": f"print(inspect({number}, {step}))"}))
            usage = Usage(input=2000 + 9 * step, output=120)
            await session.record(child.id, "assistant", words[step % 64], usage=usage, tool_calls=[call])
            await session.tool_result(child.id, call.id, f"finding {step}: {words[number % 64]}")
        await session.finish(child.id, "Reviewed.")

    async with open_store(location) as store, Session.open(store, "large", model=MODEL) as session:
        await session.record("root", "assistant", "Delegating.", usage=Usage(input=900, output=40))
        for first in range(0, agents, TEAM):
            await asyncio.gather(*(work(session, number) for number in range(first, min(first + TEAM, agents))))


@contextmanager
def browser_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.add_init_script(COUNTING)
        page.set_default_timeout(90_000)
        yield page


@contextmanager
def serving(location):
    command = [RLMLOG, "serve", "--no-open", "--store", location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield server.stdout.readline().strip(), psutil.Process(server.pid)
            report("the server's memory", f"{psutil.Process(server.pid).memory_info().rss / 1e6:.0f} MB")
        finally:
            server.terminate()


def until_idle(server):
    began = time.perf_counter()
    while server.cpu_percent(2) > 50:
        pass
    report("then, until it has all text in memory", f"{time.perf_counter() - began:.0f} s")


def screen(page, what, address, *selectors, target=1):
    began = time.perf_counter()
    address and page.goto(address)
    page.wait_for_function("(all) => all.every((one) => document.querySelector(one))", arg=selectors)
    taken = time.perf_counter() - began
    report(what, f"{taken:.2f} s", f"target {target}: {verdict(taken < target)}" if target else "")


def steps(page, actions):
    for what, action in actions.items():
        taken = [page.evaluate(f"(n) => timed((n) => {{ {action} }}, n)", n) for n in range(ROUNDS)]
        middle = statistics.median(taken)
        report(what, f"{middle:.0f} ms", f"worst {max(taken):.0f} ms; target 100: {verdict(middle < 100)}")


def session(location, options):
    with browser_page() as page:
        with serving(location) as (address, _):
            screen(page, "the first screen", f"{address}session/large", ".entry", ".row .total")
        with serving(location) as (address, _):
            deep = f"{address}session/large#event={options.events * 9 // 10}"
            screen(page, "the first screen, at an event near the end", deep, ".entry.current", ".row .total")
            screen(page, "then, until it is verified", None, "#verdict.verified", target=None)
            steps(page, SESSION_STEPS)
            page.click("text=Costs and changes")
            screen(page, "costs and changes, the first time", None, "#findings table", target=None)


def store(location, options):
    with browser_page() as page, serving(location) as (address, server):
        screen(page, "the first screen", address, ".tile", "#spend .chart", "#dearest tr")
        steps(page, STORE_STEPS)
        until_idle(server)
        steps(page, SEARCH_STEPS)


def file(location, options):
    written = Path(location.partition(":")[2]).parent / "large.html"
    taken = process_seconds(RLMLOG, "view", "--store", location, "--no-open", "-o", written)
    report("rlmlog view", f"{taken:.2f} s", f"{written.stat().st_size / 1e6:.0f} MB")
    with browser_page() as page:
        screen(page, "the first screen", written.as_uri(), ".entry", ".row .total")
        steps(page, SESSION_STEPS)


def search(projects, directory):
    """Both servers are asked over HTTP, once they have read everything."""

    def seconds(address, **values):
        began = time.perf_counter()
        with build_opener(ProxyHandler({})).open(f"{address}?{urlencode(values | {'limit': 50})}") as reply:
            reply.read()
        return time.perf_counter() - began

    auditing.rlmlog(location := str(directory / "store"), "import", projects)
    auditing.point_agentsview_at(projects, directory / "home")
    (directory / "home").mkdir()
    everywhere = dict.fromkeys(("include_children", "include_automated", "include_one_shot"), "true")
    with serving(location) as (ours, server), auditing.agentsview_server(directory / "agentsview.log") as theirs:
        until_idle(server)
        print("rlmlog; agentsview's search for a fragment; its search for whole words")
        for query in (*auditing.QUERIES, "CheckpointID", "deadlock"):
            contenders = {
                "ours": partial(seconds, f"{ours}api/search", q=query),
                "fragment": partial(seconds, f"{theirs}/api/v1/search/content", pattern=query, **everywhere),
                "words": partial(seconds, f"{theirs}/api/v1/search", q=query),
            }
            own, *peers = medians(contenders, 15).values()
            notes = (
                f"{peer * 1000:.1f} ms ({peer / own:.1f}x, target 2: {verdict(peer / own >= 2)})" for peer in peers
            )
            report(query, f"{own * 1000:.1f} ms", "; ".join(notes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", default="session", choices=("session", "store", "file", "search"))
    parser.add_argument("--projects", type=Path)
    parser.add_argument("--events", type=int)
    parser.add_argument("--agents", type=int)
    parser.add_argument("--sessions", type=int, default=100_000)
    parser.add_argument("--store", help="one that an earlier run filled, in place of new ones")
    options = parser.parse_args()
    if options.what == "search":
        with scratch() as directory:
            return search(options.projects.absolute(), directory)
    events, agents = (50_000, 500) if options.what == "file" else (10**6, TEAM)
    options.events, options.agents = options.events or events, options.agents or agents
    measure = {"session": session, "store": store, "file": file}[options.what]
    if options.store:
        return measure(options.store, options)
    for kind in STORES[: 1 if options.what == "file" else None]:
        with scratch() as directory:
            print(kind, flush=True)
            location = f"{kind}:{directory}/store"
            if options.what == "store":
                asyncio.run(auditing.fill(location, options.sessions))
                auditing.rlmlog(location, "catalogue")
            else:
                asyncio.run(record(location, options.events, options.agents))
            measure(location, options)
    return None


if __name__ == "__main__":
    main()
