"""Reads a page under `rubrium report --watch`, while its run begins, goes on and is cut back."""

import re
import shutil
import signal
import subprocess
import sys

from browsing import FOLDER, chromium, open_page
from playwright.sync_api import expect

RUBRIUM = sys.argv[2]
RUN = FOLDER / "run"
PAGE, BEACON = RUN / "report.html", RUN / "report.html.live.svg"


def train(steps, out="run"):
    command = [RUBRIUM, "run", "small.toml", "--out", out, "--resume", "--set", f"run.steps={steps}"]
    subprocess.run(command, cwd=FOLDER, check=True, capture_output=True, timeout=300)


def expect_steps(page, steps):
    expect(page.locator("main > .card tbody td").nth(1)).to_have_text(str(steps))


def cut_back(name, lines, then=b""):
    log = RUN / name
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:lines]) + then)


PLACE = """[
    Math.round(document.querySelector(".episode").getBoundingClientRect().top),
    document.querySelector(".answers").scrollTop,
    document.activeElement.ariaLabel,
    [...document.querySelectorAll("details[open] > summary")].map(summary => summary.textContent),
    [...document.querySelectorAll(".episode .reason, .episode h3")].map(part => part.textContent),
    document.querySelectorAll("#criteria tbody tr").length,
]"""


def check_the_reader_keeps_their_place(page):
    page.get_by_label("Follow").uncheck()
    page.get_by_label("Kind").select_option("Training")
    page.get_by_label("Horizontal axis").select_option("Tokens")
    page.locator(".entry").last.click()
    page.get_by_text("Every metric's last value").click()
    page.get_by_text("Proposals as written").click()
    page.locator("#criteria .more").click()
    page.locator(".verdict").first.click()
    page.get_by_label("Search the text").focus()
    page.locator(".answers").evaluate("answers => answers.scrollTo(0, 40)")
    page.locator(".episode").evaluate("episode => scrollBy(0, episode.getBoundingClientRect().top + 100)")
    before = page.evaluate(PLACE)
    assert before[:3] == [-100, 40, "Search the text"], before
    # Without taking the focus.
    page.get_by_label("Follow").evaluate("box => box.click()")

    train(4)
    # It pushes all the rest down.
    (RUN / "warnings.txt").write_text("warning: look\n")
    expect(page.locator(".health")).to_have_text("warning: look")
    expect_steps(page, 4)
    expect(page.locator(".entry")).to_have_count(8)
    expect(page.get_by_label("Horizontal axis")).to_have_value("Tokens")
    page.get_by_label("Follow").evaluate("box => box.click()")
    after = page.evaluate(PLACE)
    assert after == before, (after, before)


def check_a_cut_back_waits_for_the_reader(page):
    expect(page.get_by_label("Follow")).not_to_be_checked()
    cut_back("episodes.jsonl", 2, then=b'{"step":2,"task":"\xc3')
    cut_back("metrics.jsonl", 2, then=b'{"step":2,"step_sec')
    expect(page.get_by_role("status")).to_contain_text("there is more")
    expect_steps(page, 4)
    page.get_by_label("Follow").check()
    expect_steps(page, 1)
    expect(page.locator(".entry")).to_have_count(2)
    expect(page.locator(".episode .sample")).to_contain_text("has left the page")
    expect(page.locator(".episode h3")).to_contain_text("Step 2")


def check_a_copy_settles(browser):
    page, _ = open_page(browser, shutil.copy(PAGE, FOLDER / "sent.html"))
    expect(page.get_by_role("status")).to_contain_text("not being watched")
    expect_steps(page, 1)
    page.close()


def read(watcher, browser):
    assert watcher.stderr.readline() == "waiting: run is not a folder\n"
    assert not RUN.exists()
    # As a run's folder is until its first step ends.
    train(1, out="other")
    (FOLDER / "begun").mkdir()
    shutil.copy(FOLDER / "other/scenario.toml", FOLDER / "begun")
    (FOLDER / "begun/metrics.jsonl").touch()
    (FOLDER / "begun").rename(RUN)
    assert watcher.stdout.readline() == "run/report.html\n"
    assert "Ctrl-C" in watcher.stderr.readline()

    page, faults = open_page(browser, PAGE, may_request=[BEACON])
    expect(page.locator("#curves")).to_contain_text("No step has finished yet.")
    train(2)
    expect_steps(page, 2)
    expect(page.locator(".entry", has_text="held out 2")).to_have_count(3)
    check_the_reader_keeps_their_place(page)
    check_a_cut_back_waits_for_the_reader(page)
    check_a_copy_settles(browser)

    cut_back("metrics.jsonl", 2, then=b"damage\n")
    assert re.match(r"waiting: .*metrics.jsonl:3 is damaged", watcher.stderr.readline())
    cut_back("metrics.jsonl", 1)
    expect_steps(page, 0)
    assert not faults, faults

    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(timeout=60) == 0
    expect(page.locator(".live")).to_have_count(0)
    expect(page.get_by_label("Kind")).to_have_value("Training")
    assert not BEACON.exists() and not list(RUN.glob(".tmp*"))
    assert "img-src data:;" in PAGE.read_text()


# Reading the watcher's output would otherwise wait for ever.
signal.signal(signal.SIGALRM, lambda *_: sys.exit("the watcher said nothing"))
signal.alarm(900)
pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
with subprocess.Popen([RUBRIUM, "report", "run", "--watch"], cwd=FOLDER, **pipes) as watcher:
    try:
        with chromium() as browser:
            read(watcher, browser)
    finally:
        watcher.kill()
