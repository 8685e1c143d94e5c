"""Drives the Chromium on PATH or in $CHROMIUM. A script's first argument is the folder that its test prepared."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>\u2028&amp;"
FOLDER = Path(sys.argv[1])
# Only a failure waits this long.
PATIENCE = 60_000


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "the report's test needs Chromium: install it, or name a Chrome in $CHROMIUM"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def open_page(browser, file, may_request=()):
    """Returns the page, and a list that gathers its errors and its requests for other files."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.set_default_timeout(PATIENCE)
    allowed = [path.as_uri() for path in [file, *may_request]]
    page.on("request", lambda request: request.url.split("?")[0] in allowed or faults.append(request.url))
    for event in ["pageerror", "console", "dialog"]:
        page.on(event, lambda fault: faults.append(fault))
    page.goto(file.as_uri())
    return page, faults
