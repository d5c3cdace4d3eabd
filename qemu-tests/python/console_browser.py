"""Uses the web console in headless Chromium. The variable GIVEN describes what the test has set up, in JSON."""

import json
import os
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse

from playwright.sync_api import expect, sync_playwright

TIMEOUT = 120
given = SimpleNamespace(**json.loads(os.environ["GIVEN"]))
MARKUP = given.markup
assert given.url.startswith("http://127.0.0.1:")
expect.set_options(timeout=TIMEOUT * 1000)


class Console:
    """A tab, and all that has gone wrong in it."""

    def __init__(self, context):
        self.page = page = context.new_page()
        self.keys = page.keyboard
        self.faults, self.refusals = [], set()
        page.on("pageerror", self.fault)
        page.on("dialog", self.fault)
        page.on("request", lambda request: request.url.startswith(given.url + "/") or self.fault(request.url))
        page.on("response", lambda reply: reply.status < 400 or self.refusals.add((reply.status, path_of(reply))))
        # Chromium logs each refusal too, and those are checked apart.
        page.on("console", lambda line: "the server responded with a status" in line.text or self.fault(line.text))

    def fault(self, what):
        self.faults.append(what)

    def api(self, path, method="GET", **body):
        headers = {"Authorization": f"Bearer {given.key}"}
        reply = self.page.request.fetch(f"{given.url}/v1{path}", method=method, headers=headers, data=body or None)
        assert reply.ok, reply.text()
        return reply.json()

    def until(self, what, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting until {what}"
            self.page.wait_for_timeout(100)

    def find(self, role, name):
        return self.page.get_by_role(role, name=name, exact=True)

    def click(self, name, role="button"):
        self.find(role, name).first.click()

    def confirm(self, verb):
        self.page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()

    def tab_to(self, target):
        """Reaches it by the Tab key alone."""
        expect(target).to_be_visible()
        for _ in range(60):
            if target.evaluate("element => element === document.activeElement"):
                return
            self.keys.press("Tab")
        raise AssertionError(f"Tab never reaches {target}")

    def enter(self, name, role="button"):
        self.tab_to(self.find(role, name).last)
        self.keys.press("Enter")

    def shows(self, *texts, within=None):
        """Waits for the texts, and sees that no markup has become an element."""
        place = self.find("region", within) if within else self.page.get_by_role("main")
        for text in texts:
            expect(place).to_contain_text(text, use_inner_text=True)
        assert self.page.locator("b, img[src=x]").count() == 0
        if given.screenshots:
            self.page.screenshot(path=f"{given.screenshots}/{time.time():.2f}.png", full_page=True)

    def visit(self, section, *texts):
        self.page.get_by_role("navigation").get_by_text(section).click()
        expect(self.find("heading", section)).to_be_visible()
        self.shows(*texts)

    def sign_in(self, key):
        expect(self.page.get_by_label("API key")).to_be_focused()
        self.keys.insert_text(key)
        self.keys.press("Enter")

    def type_line(self, line):
        self.keys.type(line + "\n")

    def download(self, name):
        with self.page.expect_download() as pending:
            self.click(name)
        return Path(pending.value.path()).read_text()


def path_of(reply):
    return urlparse(reply.url).path


def signs_in(ui):
    policy = ui.page.goto(given.url).headers["content-security-policy"]
    assert ui.page.url == given.url + "/console/"
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    ui.sign_in("mf_wrong")
    expect(ui.page.get_by_role("alert")).to_contain_text("key")
    ui.sign_in(given.key)
    ui.shows(given.hibernated, "hibernated")
    assert ui.page.context.cookies() == [] and ui.page.evaluate("localStorage.length") == 0


def settles_what_is_draining(ui):
    ui.shows(given.stuck, MARKUP, "answered 500", within="Draining")
    ui.shows(MARKUP, within="Audit")
    ui.click(given.stuck, "link")
    ui.shows("Not confirmed gone: 1 resource", MARKUP)
    ui.click("Abandon")
    ui.confirm("Abandon")
    ui.shows("Abandoned, and perhaps still there: 1 resource")
    ui.visit("Sandboxes", "Clean")


def creates_by_keyboard(ui):
    ui.enter("New sandbox")
    ui.tab_to(ui.page.get_by_label("Metadata"))
    ui.keys.type("note")
    ui.enter("Create")
    expect(ui.page.get_by_role("alert")).to_contain_text("KEY=VALUE")
    ui.page.get_by_label("Metadata").fill(f"note=={MARKUP}")
    ui.enter("Create")
    ui.shows(f"note=={MARKUP}", within="Settings")
    return ui.page.url.rsplit("/", 1)[1]


def types_in_a_terminal(ui, sandbox):
    def shells():
        return [one["exit"] and one["exit"]["signal"] for one in ui.api(f"/sandboxes/{sandbox}/processes")]

    def open_terminal():
        ui.tab_to(ui.find("tab", "Details"))
        ui.keys.press("ArrowRight")
        ui.keys.press("Enter")
        ui.enter("Open terminal")
        ui.shows("root@", within="Terminal")

    ui.until(
        "it idles although its page is polling", lambda: ui.api(f"/sandboxes/{sandbox}/lifecycle")["idle_seconds"] > 3
    )
    open_terminal()
    ui.type_line(f"m='{MARKUP}'; echo \"$m\" | tee \"/$m\"; printf '\\e[38;2;1;200;3m%sñ\\e[m\\n' $((6*7))")
    ui.shows("42ñ", re.compile(f"^{re.escape(MARKUP)}", re.MULTILINE), within="Terminal")
    expect(ui.page.get_by_text("42ñ")).to_have_css("color", "rgb(1, 200, 3)")
    ui.keys.press("Control+Shift+X")
    expect(ui.find("button", "Close terminal")).to_be_focused()
    assert shells() == [None]
    ui.keys.press("Enter")
    ui.until("closing the terminal has killed its shell", lambda: shells() == [9])

    ui.enter("Open terminal")
    ui.shows("root@", within="Terminal")
    ui.page.reload()
    ui.until("leaving the page has killed its shell", lambda: shells() == [9, 9])


def browses_files(ui):
    ui.click("Files", "tab")
    ui.click(MARKUP)
    expect(ui.find("group", "Contents")).to_have_text(MARKUP)
    assert ui.download("Download") == MARKUP + "\n"
    for path, text in [("/usr/bin/true", "not text"), ("/dev/zero", "not a regular file"), ("/absent", "No such file")]:
        ui.page.get_by_label("Path").fill(path)
        ui.click("Open")
        ui.shows(text)


def destroys_by_keyboard(ui, sandbox):
    ui.enter("Destroy")
    expect(ui.find("button", "Cancel")).to_be_focused()
    ui.keys.press("Escape")
    expect(ui.find("button", "Destroy")).to_be_focused()
    assert ui.api(f"/sandboxes/{sandbox}")["status"] == "running"
    ui.keys.press("Enter")
    expect(ui.page.get_by_role("dialog")).to_be_visible()
    ui.enter("Destroy")
    ui.shows(f"Receipt for {sandbox}", "Everything is confirmed gone", "requested", MARKUP)
    resources = ui.api(f"/sandboxes/{sandbox}/receipt")["resources"]
    assert len(resources) > 3
    ui.shows(*[resource["name"] for resource in resources], within="Resources")
    ui.visit("Receipts", sandbox, given.stuck, MARKUP)
    expect(ui.page.get_by_role("row").nth(1)).to_contain_text(sandbox)


def shows_what_is_kept_and_used(ui):
    ui.visit("Kept", given.hibernated, "cache", MARKUP)
    ui.click("Change")
    ui.page.get_by_label("Expires").select_option("In a week")
    ui.confirm("Save")
    ui.shows("in 7 days")

    ui.visit("Usage", given.hibernated)
    assert ui.find("list", "CPU over time").locator(".bar").last.bounding_box()["height"] > 0
    ui.page.get_by_label("Grouping").select_option("By metadata")
    ui.page.get_by_label("Metadata key").fill("note")
    ui.keys.press("Enter")
    ui.shows(f"={MARKUP}", within="Who used it")
    assert f"\n'={MARKUP}," in ui.download("Save as CSV")


def schedules_and_follows_a_run(ui):
    ui.visit("Schedules", "No schedules")
    ui.click("New schedule")
    ui.page.get_by_role("textbox", name="Name").fill("yearly")
    ui.page.get_by_label("Cron pattern").fill("@yearly")
    ui.confirm("Create")
    ui.click("Pause")
    ui.shows("paused")
    ui.click("Run now")
    ui.confirm("Start")
    ui.shows("Calls shell", MARKUP, "Ended: succeeded", within="Events")
    for card in ["Output", "Prompt", "Files"]:
        ui.shows(MARKUP, within=card)
    run = ui.api("/runs")[0]
    ui.shows(f"{run['cost_micros'] / 1e6:.6f}".rstrip("0") + " of 0.10", within="Spending")

    # Looking at a zero-retention run does not use up its output.
    ui.visit("Runs", run["id"])
    ui.click(given.secret_run, "link")
    ui.shows("succeeded", "only once")
    ui.click("Read the output")
    ui.confirm("Read it")
    ui.shows("for one reader", within="Output")


def describes_the_host(ui):
    ui.visit("Host", "ready", "not a Mayfly appliance", *[check["name"] for check in ui.api("/doctor")])


def holds_a_lesser_key_to_its_role(ui):
    ui.visit("Keys", "(yours)")
    ui.click("New key")
    ui.page.get_by_role("textbox", name="Name").fill(MARKUP)
    ui.page.get_by_label("Role").select_option("read_only")
    ui.confirm("Create")
    secret = ui.page.get_by_label("Secret").input_value()
    ui.confirm("Done")
    ui.shows(MARKUP, "read only")
    ui.click("Sign out")
    assert "mf_" not in ui.page.evaluate("JSON.stringify(sessionStorage)")

    ui.sign_in(secret)
    ui.shows("needs an admin's key")
    ui.visit("Sandboxes", given.hibernated)
    assert ui.find("button", "New sandbox").count() == 0
    ui.click(given.hibernated, "link")
    ui.click("Terminal", "tab")
    ui.shows("needs a member's or an admin's key")
    ui.api(f"/keys/{ui.api('/keys')[-1]['id']}", "DELETE")
    ui.shows("Sign in to Mayfly")
    ui.sign_in(given.key)


def wakes_a_sandbox_only_when_asked(ui):
    ui.shows("hibernated", "Usage so far")
    for tab, text in [("Terminal", "No terminal"), ("Files", "when you ask"), ("Logs", MARKUP), ("Previews", "Ports")]:
        ui.click(tab, "tab")
        ui.shows(text)
    assert "sandbox.woke" not in [event["action"] for event in ui.api(f"/events?subject={given.hibernated}")]
    ui.click("Look for ports")
    ui.click("Make a link")
    with ui.page.context.expect_page() as opened:
        ui.click(f"http://3000-{given.hibernated}.mayfly.test:7878", "link")
    expect(opened.value).to_have_title("ONE TWO")
    assert opened.value.evaluate("[opener, document.referrer]") == [None, ""]
    opened.value.close()
    ui.click("Destroy")
    ui.confirm("Destroy")
    ui.shows("Everything is confirmed gone")
    ui.visit("Sandboxes", "No sandboxes", "Clean")


def use(ui):
    signs_in(ui)
    settles_what_is_draining(ui)
    sandbox = creates_by_keyboard(ui)
    types_in_a_terminal(ui, sandbox)
    browses_files(ui)
    destroys_by_keyboard(ui, sandbox)
    shows_what_is_kept_and_used(ui)
    schedules_and_follows_a_run(ui)
    describes_the_host(ui)
    holds_a_lesser_key_to_its_role(ui)
    wakes_a_sandbox_only_when_asked(ui)

    assert ui.faults == [], ui.faults
    assert ui.page.locator(".toast.bad").all_inner_texts() == []
    # Besides the wrong key and the revoked one, these are what is gone, a host that is no appliance, and a device.
    for status, path in ui.refusals:
        is_gone = status in (404, 410) and path.startswith("/v1/sandboxes/")
        assert (
            status == 401 or is_gone or (status, path) in [(400, "/v1/host"), (400, f"/v1/sandboxes/{sandbox}/fs")]
        ), (status, path)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP *.mayfly.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = shutil.which("chromium")
        assert chromium, "chromium is not on the PATH"
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[rules, "--no-proxy-server"], timeout=TIMEOUT * 1000
        )
        context = browser.new_context(locale="en-US", timezone_id="UTC")
        context.set_default_timeout(TIMEOUT * 1000)
        use(Console(context))
