"""The overview, the list of sessions and search, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

import rlmlog
from rlmlog import blocking
from support import commands, pages
from support.audited import alter, review, spent
from support.pages import press, run, serious_findings, serving

site, browser, page = pages.site, pages.browser, pages.page


def listed(page):
    return page.locator("#session-rows code")


def test_the_overview_has_the_bill_and_every_figure_leads_to_its_sessions(site, page):
    page.goto(site.address + "#/?since=2027-03-01")
    bill = run(rlmlog.usage(rlmlog.open_store(site.store), since="2027-03-01", tz="UTC")).total
    expect(page.locator(".tile b").first).to_have_text(f"≥${bill.cost_usd:.2f}")
    expect(page.locator(".tile b").nth(3)).to_have_text(f"{bill.cache_read / (bill.total_tokens - bill.output):.0%}")
    expect(page.locator("#dearest tr").first).to_have_text(re.compile(r"Read both files.*\$6.00"))
    expect(page.locator("#missing")).to_contain_text("cut off")
    page.get_by_role("link", name="2027-03-03 · shop").click()
    expect(listed(page)).to_have_text(["parallel"])
    page.go_back()
    page.locator("#first-ranking").get_by_role("link", name="no project").click()
    expect(listed(page)).to_have_text(["hostile", "review", "crashed"])
    page.go_back()
    page.get_by_role("link", name="Incomplete bills").click()
    expect(listed(page)).to_have_text(["crashed"])
    page.go_back()
    page.get_by_label("Group by a label").select_option("user")
    expect(page.locator("#first-ranking")).to_contain_text("u1")
    page.reload()
    expect(page.locator("#spend-title")).to_have_text("Spend by day and user")
    page.focus("#spend [tabindex='0']")
    press(page, "Home", "ArrowRight", "ArrowUp")
    expect(page.locator("#readout")).to_contain_text("2027-03-03 · u1 · $6.00")
    press(page, "Enter")
    expect(listed(page)).to_have_text(["parallel"])


def test_sessions_are_filtered_sorted_and_paged(tmp_path, page):
    with blocking.open_store(location := tmp_path / "store.db") as store:
        for number in range(60):
            with blocking.Session.open(store, f"s{number:02}", labels={"team": f"<b>{number % 2}=&"}) as session:
                session.record("root", "user", f"Task {number}")
                session.spend("root", spent(1, 1, 60 - number))
    with serving(location, "--no-open") as address:
        page.goto(address + "#/sessions")
        expect(page.locator("#session-count")).to_have_text("1 to 50 of 60 sessions")
        page.get_by_role("link", name="Cost").click()
        expect(listed(page).first).to_have_text("s00")
        page.get_by_role("link", name="Next").click()
        expect(listed(page)).to_have_text([f"s{number}" for number in range(50, 60)])
        page.locator("#session-rows .chip").first.click()
        expect(page.locator("#session-count")).to_have_text("30 sessions")
        page.fill("#title", "task 1")
        expect(listed(page)).to_have_text(["s10", "s12", "s14", "s16", "s18"])
        page.reload()
        expect(listed(page)).to_have_count(5)
        page.get_by_role("link", name="Remove the filter team: <b>0=&").click()
        expect(listed(page)).to_have_count(11)


def test_a_hit_opens_at_its_match_by_keyboard_alone(site, page):
    page.goto(site.address)
    page.wait_for_selector(".tile")
    press(page, "/")
    page.keyboard.type("Needle, n")
    expect(page.locator(".hit")).to_have_text(re.compile("result · Task.*needle, needle"))
    press(page, "ArrowDown", "Enter")
    expect(page.locator(".entry.current mark")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#text")).to_have_value("Needle, n")
    expect(page.locator(".hit")).to_be_focused()
    page.check("#regex")
    page.fill("#text", "(<img")
    expect(page.get_by_role("alert")).to_contain_text("no regular expression")
    page.fill("#text", "<img.src")
    expect(page.locator(".hit mark").first).to_have_text("<img src")
    assert (page.locator("img").count(), page.title()) == (0, "Search · rlmlog")


def test_a_live_run_is_followed_and_erased_text_leaves_every_open_page(tmp_path, page, browser):
    location = tmp_path / "store"
    with blocking.open_store(location) as store, serving(location, "--no-open") as address:
        others = [browser.new_page() for _ in range(3)]
        for other, view in zip(others, ("", "#/sessions", "#/search?q=card"), strict=True):
            other.goto(address + view)
        expect(others[0].locator("#spend")).to_contain_text("No model call")
        with blocking.Session.open(store, "chat") as session:
            session.record("root", "user", "My card is 4111.")
            page.goto(f"{address}session/chat")
            expect(page.locator("#live")).to_be_visible()
            expect(others[0].locator("#live")).to_contain_text("4111")
            session.record("root", "assistant", "", usage=spent(1, 1, "2"), tool_calls=[pages.call("a", "pay")])
            expect(page.locator(".tool-call")).to_contain_text("no result")
            session.tool_result("root", "a", "paid")
            expect(page.locator(".tool-call")).to_contain_text("returned")
            session.spawn("root", "Check.", name="card-4111")
            for number in range(60):
                session.record("root", "user", f"line {number}")
            expect(page.get_by_text("line 59")).to_be_in_viewport()
            expect(page.locator(".row")).to_contain_text(["$2.0000", "card-4111"])
            session.spawn("root", "The tree takes room from the transcript.")
            with session.call(model="m") as call:
                expect(page.locator("#notes")).to_contain_text("in flight")
                call.reply("The last word.", usage=spent(1, 1, "0"))
            expect(page.get_by_text("The last word.")).to_be_in_viewport()
            assert page.get_by_role("link", name="request").count() == 0
            with pytest.raises(rlmlog.errors.InvalidInput, match="not on record"):
                blocking.request(store, "chat", blocking.replay(store, "chat").seq)
        expect(page.locator("#live")).to_be_hidden()
        for one in (page, *others):
            expect(one.locator("body")).to_contain_text("4111")
        blocking.redact(store, "chat", text="4111")
        for one in (page, *others):
            expect(one.locator("body")).to_contain_text("[redacted]")
            expect(one.locator("body")).not_to_contain_text("4111")
            assert "4111" not in one.inner_html("main")
        expect(page.get_by_text("The last word.")).to_be_in_viewport()
        blocking.remove(store, "chat")
        expect(page.get_by_role("alert")).to_contain_text("no session chat")
        expect(listed(others[1])).to_have_count(0)
        for other in others:
            other.close()


@pytest.mark.parametrize(("old", "seq", "shown"), [("Looking.", 11, "only events 1 to 10"), ("gpt-5", 1, "no event")])
def test_damage_replaces_a_verdict_in_the_file_and_in_an_open_page(tmp_path, page, old, seq, shown):
    run(review(store := tmp_path / "store"))
    view = ("view", "--store", store, "--no-open", "-o", file := tmp_path / "page.html")
    commands.rlmlog(*view)
    with serving(store, "--no-open") as address:
        page.goto(f"{address}session/review")
        expect(page.locator("#verdict")).to_contain_text("Verified")
        assert alter(store / "review/events.jsonl", old, old.upper()) == seq
        commands.rlmlog(*view, status=1)
        for elsewhere in (None, file.as_uri()):
            elsewhere and page.goto(elsewhere)
            expect(page.locator("#verdict")).to_have_text(f"✕ Damaged at event {seq}", timeout=10_000)
            expect(page.get_by_role("alert")).to_contain_text(shown)
            expect(page.locator(".row .total")).to_have_text(["≥$0.1000", "unknown"] if seq > 1 else [])
        page.goto(address)
        expect(page.locator("#missing li")).to_contain_text(f"damaged at event {seq}")
    commands.rlmlog("copy", "review", "--salvage", "--as", "saved", "--store", store, status=int(seq == 1))


def test_a_log_that_has_lost_its_end_is_damaged_on_every_page(tmp_path, page):
    run(review(tmp_path))
    lines = (log := tmp_path / "review/events.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:4]))
    with serving(tmp_path, "--no-open") as address:
        page.goto(address)
        page.get_by_role("link", name="Damaged 1").click()
        expect(page.locator("#session-rows .status")).to_have_text("damaged")
        page.locator("#session-rows .title").click()
        expect(page.get_by_role("alert")).to_contain_text(f"--store jsonl:{tmp_path} --salvage")


@pytest.mark.parametrize(("width", "scheme"), [(800, "light"), (800, "dark"), (1400, "light"), (1400, "dark")])
def test_no_screen_has_a_serious_accessibility_finding_or_scrolls_sideways(site, page, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    screens = {
        "": "#dearest tr",
        "#/sessions?label=project=shop": "#session-rows tr",
        "#/search?q=review": ".hit",
        "session/crashed#event=30&at=25": ".entry.later",
        "session/parallel#event=5&q=needle": ".hit",
        "session/review#tab=explain": "#findings table",
        "session/run#request=9": "dialog pre",
    }
    for address, ready in screens.items():
        page.goto(site.address + address)
        page.wait_for_selector(ready)
        assert serious_findings(page) == [], address
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), address
    press(page, "Escape")
    background = "getComputedStyle(document.body).backgroundColor"
    before = page.evaluate(background)
    page.click("#theme")
    page.reload()
    assert page.evaluate(background) != before
