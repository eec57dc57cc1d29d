"""The main path in Firefox, which Playwright cannot drive as Debian builds it."""

import subprocess

import pytest
from marionette_driver import Wait, errors
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from support import pages
from support.postgres import find_program, free_port

site = pages.site


@pytest.fixture
def firefox(tmp_path):
    (tmp_path / "user.js").write_text(f'user_pref("marionette.port", {(port := free_port())});')
    command = [find_program("firefox", "Firefox"), "--headless", "--marionette", "--no-remote", "--profile", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            (driver := Marionette(port=port)).start_session()
            yield driver
            driver.delete_session()
        finally:
            process.terminate()


def test_from_the_overview_to_a_match_and_back_by_mouse_and_keyboard(firefox, site):
    def find(selector, text=""):
        def found(_):
            return next((one for one in firefox.find_elements("css selector", selector) if text in one.text), None)

        return Wait(firefox, timeout=20, ignored_exceptions=errors.MarionetteException).until(found, message=selector)

    def press(keys):
        firefox.actions.sequence("key", "keyboard").send_keys(keys).perform()

    def background():
        return firefox.execute_script("return getComputedStyle(document.body).backgroundColor")

    for width in (800, 1400):
        firefox.set_window_rect(width=width, height=900)
        firefox.navigate(site.address)
        find("#first-ranking a", "shop").click()
        find("#session-rows .title", "Read both files").click()
        find(".row .total", "$6.0000")
        find(".entry.tool a", "/app/.env").click()
        find(".tool-call.current", "/app/.env")
        before = background()
        press("te")
        find("#findings h2", "Dearest calls")
        assert background() != before
        firefox.navigate(site.address + "#/search")
        find("#hits", "Type in the box")
        press("/needle, n")
        find(".hit", "needle, needle")
        press(Keys.ARROW_DOWN + Keys.ENTER)
        find(".entry.current mark", "needle, n")
        firefox.go_back()
        find(".hit", "needle, needle")
    firefox.navigate(site.session("review", "file") + "#event=11")
    find(".entry.current", "Looking.")
    press("a" + Keys.ARROW_DOWN)
    find("#transcript", "Tokens never expire.")
