"""The session view in Chromium, both as the exported file and as the app serves it."""

import re
import shlex
from hashlib import sha256

import pytest
from playwright.sync_api import expect

import rlmlog
from rlmlog.adapters.cli.tree_table import walk
from rlmlog.adapters.presentation.amounts import dollars
from support import commands, pages
from support.pages import LONG_NAME, press, run

site, browser, page = pages.site, pages.browser, pages.page
PIXELS_OF_COLOUR = """(name) => {
  const canvas = document.getElementById("timeline");
  canvas.style.color = `var(--${name})`;
  const wanted = getComputedStyle(canvas).color.match(/\\d+/g).map(Number);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((_, at) => at % 4 === 0 && wanted.every((value, band) => data[at + band] === value)).length;
}"""
TOP_ENTRY = """() => {
  const top = document.getElementById("transcript").getBoundingClientRect().top;
  const entry = [...document.querySelectorAll(".entry")].find((one) => one.getBoundingClientRect().bottom > top + 1);
  return `${entry?.dataset.seq} ${Math.round(entry?.getBoundingClientRect().top - top)}`;
}"""


@pytest.fixture(params=["file", "served"])
def show(request, site, page):
    def load(session, address=""):
        page.goto(site.session(session, request.param) + address)
        page.wait_for_selector(".entry")
        page.wait_for_selector(".row .total")
        return page

    load.way = request.param
    return load


def chosen(page):
    return page.locator(".row[aria-selected=true] .name")


def until(page, script, wanted):
    page.wait_for_function(f"(wanted) => ({script})() === wanted", arg=wanted, timeout=5000)


def test_the_tree_at_every_event_is_the_replayed_one(show, site):
    page, store = show("crashed"), rlmlog.open_store(site.store)
    for seq in range(run(rlmlog.replay(store, "crashed")).seq, 0, -1):
        nodes = [node for _, node in walk(run(rlmlog.replay(store, "crashed", at=seq)).tree)]
        page.fill("#slider", str(seq))
        wanted = [text for node in nodes for text in (node.status, dollars(node.own), dollars(node.total))]
        expect(page.locator(".row :is(.status, .own, .total)")).to_have_text(wanted)
        expect(page.locator("#details dd").last).to_contain_text(f"{nodes[0].context_tokens:,} token")


def test_compacted_entries_stay_and_later_ones_are_marked(show):
    page = show("review")
    expect(compacted := page.locator(".entry.compacted")).to_have_count(5)
    assert "await rlm('Check logins', name='auth')" in compacted.nth(1).inner_text()
    assert "Two findings." not in "".join(compacted.all_inner_texts())
    page.fill("#slider", "11")
    expect(compacted).to_have_count(0)
    expect(page.locator(".entry.later").last).to_be_attached()


def test_each_result_names_and_links_its_call_and_its_child(show):
    page = show("parallel")
    results, calls = page.locator(".entry.tool .heading"), page.locator(".tool-call .caption")
    expect(results).to_have_text(
        [
            "Result of Readcall 2 of 3 at #3: /app/README",
            "Result of Read: failedcall 1 of 3 at #3: /app/.env",
            f"Result of Taskcall 3 of 3 at #3: {{}}child {LONG_NAME}eastchild {LONG_NAME}west",
        ]
    )
    expect(calls).to_contain_text(["failed at #5", "returned at #4", "returned at"])
    results.nth(1).get_by_role("link").click()
    expect(page.locator(".tool-call.current")).to_contain_text("/app/.env")
    results.nth(2).get_by_role("link").last.click()
    expect(chosen(page)).to_have_text(f"{LONG_NAME}west")
    page.go_back()
    expect(page.locator(".tool-call.current")).to_contain_text("/app/.env")
    until(page, "() => document.querySelector('.part.image img')?.naturalWidth", 1)


def test_a_crash_and_a_gap_lead_to_their_events_and_only_a_crash_is_drawn_as_one(show):
    page = show("crashed")
    until(page, f"() => ({PIXELS_OF_COLOUR})('bad') > 100", True)
    page.locator("#notes span", has_text="1 gap").get_by_role("link").click()
    expect(page.locator(".entry.gap.current")).to_be_in_viewport()
    page.locator("#notes span", has_text="1 crash").get_by_role("link").click()
    page.locator(".entry.crash.current").get_by_role("link", name="cut off a call of root").click()
    expect(page.locator(".entry.current")).to_contain_text(re.compile("interrupted.*cut off by the crash"))

    page = show("parallel")
    until(page, f"() => ({PIXELS_OF_COLOUR})('bad') > 10", True)
    assert page.evaluate(PIXELS_OF_COLOUR, "bad") < 80
    lane, titles = page.locator("#timeline").bounding_box(), set()
    for row in (1.5, 2.5):
        for x in range(int(lane["x"] + lane["width"] * 0.7), int(lane["x"] + lane["width"]), 11):
            page.mouse.move(x, lane["y"] + 26 * row)
            titles.add((row, page.get_attribute("#rows", "title").partition(" ")[2]))
    assert {(1.5, "failed"), (2.5, "cancelled")} == {one for one in titles if one[1]}


def test_search_steps_through_every_match_in_clipped_text_and_in_names(show):
    page = show("parallel")
    press(page, "/")
    page.keyboard.type("NEEDLE")
    expect(page.locator("#count")).to_have_text("4 matches in 1 agent")
    expect(page.locator(".more .matches")).to_have_text("2 matches")
    expect(page.locator(".entry.tool .text").first).to_have_text("needle in colour")
    for number, place in [(1, "2 0"), (2, "2 0"), (3, "2 21007"), (4, "2 21015"), (1, "2 0")]:
        press(page, "Enter")
        expect(page.locator("#count")).to_contain_text(f"{number} of 4")
        expect(page.locator("mark.active")).to_have_attribute("data-match", place)
        expect(page.locator("mark.active")).to_be_in_viewport()
    press(page, "Shift+Enter")
    page.wait_for_function("() => history.state?.match?.includes('21015')")
    page.reload()
    expect(page.locator("#count")).to_contain_text("4 of 4")
    expect(page.locator("mark.active")).to_be_in_viewport()
    page.fill("#search", "region-west")
    press(page, "Enter")
    expect(page.locator(".title mark.active")).to_have_text("region-west")
    expect(page.locator(".row mark")).to_be_in_viewport(ratio=0.99)
    press(page, "Escape")
    expect(page.locator("mark")).to_have_count(0)
    expect(page.locator("#transcript")).to_be_focused()


def test_the_reading_position_opened_text_and_focus_outlast_everything_else(show):
    page = show("long")
    page.get_by_role("button", name="more characters").click()
    expect(page.locator("#transcript :focus")).to_have_count(1)
    page.mouse.wheel(0, 3000)
    expect(page.get_by_text("line 30", exact=True)).to_be_attached()
    page.wait_for_timeout(300)
    position = page.evaluate(TOP_ENTRY)
    page.fill("#search", "line 9")
    expect(page.locator("#count")).to_contain_text("111 matches")
    press(page, "Escape", "s", "Home", "]")
    expect(page.locator("#seq")).to_have_value("2")
    press(page, "a", "ArrowDown")
    expect(page.locator("#transcript")).to_contain_text("Task from parent")
    press(page, "ArrowUp", "e")
    expect(page.locator("#findings")).to_contain_text("101 agents")
    press(page, "r")
    until(page, TOP_ENTRY, position)
    for _ in range(40):
        press(page, "Tab")
        if not page.locator("#transcript :focus").count():
            break
    else:
        raise AssertionError("Tab does not leave the transcript")
    assert page.evaluate(TOP_ENTRY) == position
    page.focus("#transcript")
    press(page, "Home")
    expect(page.locator(".entry .text").first).to_have_text("first\n" * 100)


def test_every_view_has_an_address_and_back_and_reload_return_to_it(show):
    page = show("review", "#event=13")
    expect(chosen(page)).to_have_text("tokens")
    press(page, "g")
    page.keyboard.type("11")
    press(page, "Enter")
    expect(chosen(page)).to_have_text("auth")
    expect(page.locator(".entry.current")).to_contain_text("Looking.")
    page.click("text=Costs and changes")
    page.wait_for_url(re.compile("tab=explain"))
    page.reload()
    expect(page.locator("#findings")).to_contain_text("2 calls of auth")
    expect(page.locator("#seq")).to_have_value("11")
    page.go_back()
    expect(page.locator(".entry.current")).to_contain_text("Looking.")
    page.go_back()
    expect(chosen(page)).to_have_text("tokens")

    page = show("review", "#event=9999")
    expect(page.get_by_role("alert")).to_contain_text("no event 9999")
    page = show("long", "#event=500")
    page.locator("#transcript").hover()
    page.mouse.wheel(0, 700)
    page.wait_for_function("() => history.state?.position?.seq > 505")
    page.wait_for_timeout(300)
    position = page.evaluate(TOP_ENTRY)
    page.reload()
    until(page, TOP_ENTRY, position)
    page.click("#to-end")
    expect(page.locator(".entry").last).to_contain_text("w99")


def test_the_tree_sorts_by_cost_and_long_names_keep_what_tells_them_apart(show):
    page = show("parallel")
    page.set_viewport_size({"width": 800, "height": 700})
    page.get_by_role("button", name="Total cost").click()
    expect(ends := page.locator(".name .end")).to_have_text(["root", "west", "east"])
    assert ends.evaluate_all("(all) => all.every((one) => one.scrollWidth <= one.clientWidth)")


def test_bookkeeping_is_left_out_until_it_is_asked_for(show):
    page = show("run")
    expect(page.locator("#transcript")).not_to_contain_text("Cell started")
    press(page, "b")
    expect(page.locator("#transcript")).to_contain_text("Cell started")


def test_the_chart_of_calls_leads_to_each_call_and_a_call_to_its_request(show, site):
    page = show("run")
    press(page, "e")
    page.wait_for_selector("#findings .chart")
    press(page, "Tab", "Home")
    expect(page.locator("#findings .chart")).to_be_focused()
    seq = int(page.inner_text(".readout").split()[0][1:])
    press(page, "Enter")
    page.locator(f".entry.current[data-seq='{seq}']").get_by_role("link", name="request").click()
    body = run(rlmlog.request(rlmlog.open_store(site.store), "run", seq))
    if show.way == "file":
        assert commands.rlmlog(*shlex.split(page.inner_text("dialog code"))[1:]).stdout.strip() == body.decode()
    else:
        expect(page.locator("dialog")).to_contain_text(sha256(body).hexdigest())
        with page.expect_download() as download:
            page.click("text=Save the exact bytes")
        assert download.value.path().read_bytes() == body
    press(page, "Escape")
    expect(page.locator(".entry.current a:focus")).to_have_text("request")
    page.click("#verdict")
    commands.rlmlog(*shlex.split(page.inner_text("#recheck"))[1:])


def test_transcript_text_is_never_markup(show):
    page = show("hostile")
    shown = '</script><img src=x onerror="document.title=1"><!-- <script> $data \\x1b[2J \\x00 \\u202e \\ud800 end'
    assert page.inner_text(".entry.user .text") == shown
    page.fill("#search", "<img src=x")
    press(page, "Shift+Enter")
    expect(page.locator(".hit mark").first).to_have_text("<img src=x")
    page.click("text=Costs and changes")
    expect(page.locator("#findings")).to_contain_text("@<i>")
    assert (page.locator("img, i, u, script[src]").count(), page.title()) == (0, "hostile · rlmlog")


def test_a_long_session_keeps_a_small_page_and_every_entry_can_be_reached(show):
    page = show("long")
    seen = page.evaluate("""async () => {
      const pane = document.getElementById("transcript");
      const seen = new Set();
      for (const step of [400, -400]) {
        while (step > 0 ? seen.size < 200 : pane.scrollTop || pane.firstChild.dataset.seq !== "2") {
          pane.scrollTop += step;
          await new Promise(requestAnimationFrame);
          for (const text of pane.querySelectorAll(".text")) seen.add(text.textContent);
        }
      }
      return [...seen].slice(1);
    }""")
    assert seen == [f"line {n}" for n in range(len(seen))]
    press(page, "r", "End")
    expect(page.locator(".entry").last).to_contain_text("w99")
    expect(page.locator(".entry").last).to_be_in_viewport()
    assert page.locator("*").count() < 2000
    press(page, "a", "End")
    expect(chosen(page)).to_have_text("w99")
