"""A database is created, backed up, branched, restored and deleted."""

import psycopg
from playwright.sync_api import expect
from tab import MARKUP, Console, given, run


def creates(ui: Console, button: str, name: str) -> str:
    ui.click(button)
    ui.field("Name").fill(name)
    ui.confirm("Create")
    expect(ui.find("heading", name)).to_be_visible()
    expect(ui.page.locator(".heading .badge")).to_have_text("running")
    return ui.copy("the URL")


def use(ui: Console) -> None:
    ui.open("databases")
    ui.sign_in(given.key)
    ui.shows("No databases")
    url = creates(ui, "New database", "shop")
    assert ui.api("/databases/shop")["password"] not in ui.page.content()
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE notes AS SELECT 'kept' AS note")
        connection.execute(f"DO $$ BEGIN RAISE LOG '{MARKUP}'; END $$")
    ui.shows(MARKUP, within="Log")

    ui.click("Back up now")
    ui.shows("on the host", within="Backups")
    restored = creates(ui, "Restore", "restored")
    branch = creates(ui, "Branch", "branch")
    for copy in [restored, branch]:
        with psycopg.connect(copy) as connection:
            assert connection.execute("TABLE notes").fetchall() == [("kept",)]

    ui.click("Hibernate")
    ui.confirm("Hibernate")
    expect(ui.page.locator(".heading .badge")).to_have_text("hibernated")
    ui.click("Change")
    ui.field("Expires").select_option("In a week")
    ui.confirm("Save")
    ui.until("it has an expiry", lambda: ui.api("/databases/branch")["expires_at"])
    ui.api("/databases/branch", "PATCH", label=MARKUP)
    ui.visit("Databases", "shop", "restored", "hibernated", MARKUP)
    ui.visit("Kept", "shop", "backup")

    ui.click("shop", "link")
    ui.click("Delete")
    ui.shows("1 backup", "Branches that are kept: 1", within=ui.dialog)
    ui.confirm("Delete")
    expect(ui.find("heading", "Databases")).to_be_visible()
    assert [database["name"] for database in ui.api("/databases")] == ["restored", "branch"]


if __name__ == "__main__":
    run(use)
