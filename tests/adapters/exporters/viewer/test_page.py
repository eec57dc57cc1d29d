import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from rlmlog import open_store
from rlmlog.adapters.exporters.viewer.page import export_html
from rlmlog.runtime.audit.timelines import read_timeline
from support.audited import alter, hostile, opened, review

PIXELS_OF_COLOUR = """(name) => {
  const canvas = document.getElementById("timeline");
  canvas.style.color = `var(--${name})`;
  const wanted = getComputedStyle(canvas).color.match(/\\d+/g).map(Number);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((_, at) => at % 4 === 0 && wanted.every((value, band) => data[at + band] === value)).length;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of the record that a coroutine returns. Any error, or any request but its own, fails the test."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    file, problems = tmp_path / "page.html", []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url != file.as_uri() and problems.append(request.url))

    def load(recording):
        # Playwright has this thread's event loop.
        with ThreadPoolExecutor() as thread:
            file.write_bytes(export_html(thread.submit(asyncio.run, recording).result()))
        page.goto(file.as_uri())
        return page

    yield load
    page.close()
    assert problems == []


def rows(page):
    return [row.split() for row in page.locator(".row").all_inner_texts()]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_slider_moves_the_tree_and_the_transcript_through_time(show):
    page = show(review("memory:"))
    assert rows(page) == [
        ["root", "done", "11.7K", "$0.3500", "$0.6100"],
        ["auth", "deleted", "9.5K", "$0.2100", "$0.2600"],
        ["tokens", "done", "330", "$0.0500", "$0.0500"],
    ]
    expect(page.locator("#verdict")).to_contain_text("Verified")
    compacted = page.locator(".entry.compacted")
    assert compacted.count() == 5
    assert "await rlm('Check logins', name='auth')" in compacted.nth(1).inner_text()
    assert "Two findings." not in "".join(compacted.all_inner_texts())

    page.fill("#slider", "11")
    assert rows(page) == [
        ["root", "running", "10K", "$0.1000", "$0.3000"],
        ["auth", "running", "9.1K", "$0.2000", "$0.2000"],
        ["tokens"],
    ]
    assert compacted.count() == 0
    expect(page.locator(".entry.later").last).to_be_attached()


def test_the_timeline_draws_mail_compactions_passivation_and_crashes_in_both_themes(show):
    page = show(review("memory:", crash=True))
    backgrounds = set()
    for keys in (["c"], ["c", "t"]):
        press(page, *keys)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for name in ("running", "accent", "mail", "compaction", "faint", "bad"):
            assert page.evaluate(PIXELS_OF_COLOUR, name) > 10, name
    assert len(backgrounds) == 2
    expect(page.locator("#notes")).to_contain_text("lower bounds")
    press(page, "s", "Home", "+", "+")
    assert page.evaluate(PIXELS_OF_COLOUR, "bad") == 0


def test_the_keyboard_reaches_agents_time_and_search(show):
    page = show(review("memory:"))
    chosen = page.locator(".row[aria-selected=true] .name")
    press(page, "a", "ArrowDown", "ArrowLeft")
    assert (chosen.inner_text(), len(rows(page))) == ("auth", 2)
    expect(page.locator("#transcript")).to_contain_text("NameError: dig")
    press(page, "s", "Home", "]", "]", "[")
    assert page.input_value("#seq") == "2"

    press(page, "/")
    page.keyboard.type("NEVER expire.")
    press(page, "Enter")
    assert (page.inner_text("#count"), chosen.inner_text()) == ("2 results in 2 agents", "tokens")
    assert page.inner_text(".entry.current mark") == "never expire."
    press(page, "Enter")
    assert chosen.inner_text() == "auth"
    press(page, "Escape")
    assert page.locator("mark").count() == 0
    expect(page.locator("#transcript")).to_be_focused()


def test_transcript_text_is_never_markup(show):
    page = show(hostile("memory:"))
    shown = '</script><img src=x onerror="document.title=1"><!-- <script> $data \\x1b[2J \\x00 \\u202e \\ud800 end'
    assert page.inner_text(".entry.user .text") == shown
    page.fill("#search", "<img src=x")
    press(page, "Shift+Enter")
    expect(page.locator(".hit mark").first).to_have_text("<img src=x")
    assert (page.locator("img, b, i, u").count(), page.title()) == (0, "hostile · rlmlog")
    assert page.get_attribute("meta[http-equiv]", "content").startswith("default-src 'none'; script-src 'sha256-")


def test_a_damaged_log_shows_its_good_prefix_and_the_failure(show, tmp_path):
    async def damaged():
        await review(tmp_path)
        assert alter(tmp_path / "review/events.jsonl", "Looking.", "Cooking.") == 11
        async with open_store(tmp_path) as store:
            return await read_timeline(store, "review")

    page = show(damaged())
    assert page.inner_text("#verdict") == "✕ Damaged at event 11"
    expect(page.get_by_role("alert")).to_contain_text("only events 1 to 10")
    assert [row[0] for row in rows(page)] == ["root", "auth"]
    page.fill("#search", "Cooking")
    expect(page.locator("#count")).to_have_text("Nothing matches")


def test_a_large_session_keeps_a_small_page_and_every_entry_can_be_reached(show):
    async def large():
        async with open_store("memory:") as store:
            async with opened(store, "large") as session:
                await session.record("root", "user", "filler\n" * 40_000 + "needle" + "\nfiller" * 40_000)
                await asyncio.gather(*(session.record("root", "user", f"line {n}") for n in range(5000)))
                await asyncio.gather(*(session.spawn("root", "Work.", name=f"w{n}") for n in range(500)))
            return await read_timeline(store, "large")

    page = show(large())
    seen = page.evaluate("""async () => {
      const pane = document.getElementById("transcript");
      const seen = new Set();
      for (const step of [...Array(30).fill(400), ...Array(35).fill(-400)]) {
        pane.scrollTop += step;
        await new Promise(requestAnimationFrame);
        for (const text of pane.querySelectorAll(".text")) seen.add(text.textContent);
      }
      return [...seen].filter((text) => text.startsWith("line"));
    }""")
    assert len(seen) > 150
    assert seen == [f"line {n}" for n in range(len(seen))]
    expect(page.locator(".entry").first).to_be_in_viewport()
    press(page, "r", "End")
    expect(page.locator(".entry").last).to_contain_text("w499")
    assert page.locator("*").count() < 2000
    press(page, "a", "End")
    assert rows(page)[-1][0] == "w499"

    page.fill("#search", "needle")
    press(page, "Enter")
    expect(page.locator(".entry mark")).to_be_in_viewport()
    before = len(page.inner_text(".entry.current .text"))
    page.get_by_text("100,000 more characters").click()
    assert len(page.inner_text(".entry.current .text")) == before + 100_000
