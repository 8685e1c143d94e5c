"""Checks of addresses and of the view side by side, on the page of two eventful runs."""

import re
from urllib.parse import urlencode

from browsing import HOSTILE
from playwright.sync_api import expect


def open_afresh(page, address):
    """As a colleague would, with no history."""
    page.goto("about:blank")
    page.goto(address)


def choices(page):
    return page.locator("select, input").evaluate_all("all => all.map(one => [one.value, one.checked])")


def check_addresses(page):
    heading, untouched = page.locator(".episode h3"), choices(page)
    page.get_by_label("Run", exact=True).select_option("other")
    page.get_by_label("Metric").first.select_option("memory/retired")
    page.get_by_label("Shade by").select_option("Tokens")
    page.get_by_label("Task", exact=True).select_option(index=2)
    page.get_by_label("Where to search").select_option("in answers")
    page.get_by_label("Search the text").press_sequentially("answer 2")
    expect(page.get_by_label("Search the text")).to_be_focused()
    page.locator(".entry").last.click()
    assert heading.text_content() == f"Step 2 · task {HOSTILE}"
    sent, chosen = page.url, choices(page)

    page.go_back()
    expect(heading).to_contain_text("Step 1")
    # All the typing was one step.
    page.go_back()
    expect(page.get_by_label("Search the text")).to_have_value("")
    for _ in range(5):
        page.go_back()
    expect(page.get_by_label("Run", exact=True)).to_have_value("run")
    assert choices(page) == untouched
    for _ in range(7):
        page.go_forward()
    expect(heading).to_contain_text("Step 2")
    assert (page.url, choices(page)) == (sent, chosen)

    open_afresh(page, sent)
    expect(heading).to_be_in_viewport()
    assert (heading.text_content(), choices(page)) == (f"Step 2 · task {HOSTILE}", chosen)
    expect(page.locator(".entry[aria-current=true]")).to_contain_text("step 2")

    page.locator("nav").get_by_text("Curves").click()
    expect(page.locator("#curves h2")).to_be_in_viewport()
    assert choices(page) == chosen
    plot = page.locator(".u-over").first
    whole = page.locator(".chart canvas").first.evaluate("canvas => canvas.toDataURL()")
    plot.drag_to(plot, source_position={"x": 60, "y": 50}, target_position={"x": 200, "y": 50}, steps=4)
    expect(page).to_have_url(re.compile(r"zoom1=1\.\d+_1\.\d+"))
    assert page.locator(".chart canvas").first.evaluate("canvas => canvas.toDataURL()") != whole
    plot.dblclick()
    expect(page).not_to_have_url(re.compile("zoom1"))

    # The episode's own link leaves out the filters.
    own = page.get_by_text("Link to this episode").evaluate("link => link.href")
    open_afresh(page, own)
    expect(heading).to_contain_text("Step 2 · task </script>")
    expect(page.get_by_label("Run", exact=True)).to_have_value("other")
    expect(page.get_by_label("Search the text")).to_have_value("")

    open_afresh(page, own.split("#")[0] + "#criteria")
    expect(page.locator("#criteria h2")).to_be_in_viewport()


def check_strange_addresses(page):
    file = page.url
    keys = "kind step task search in compare answers columns fate criterion axis seeds smoothing hide chart1 zoom1"
    for value in [HOSTILE, "__proto__", "javascript:alert(1)", "-1e999_1e999"]:
        values = dict.fromkeys([*keys.split(), "totals", "shade", "timeline"], value)
        open_afresh(page, f"{file}#data?{urlencode(values)}")
        expect(page.locator(".episode")).to_have_text("No episode matches.")
        expect(page.locator(".across")).to_have_text("This page lacks that task.")
        expect(page.locator(".chart canvas")).to_have_count(6)
        expect(page.locator("img, a:not([href^='#'])")).to_have_count(0)
    page.goto(f"{file}#%E0%A4?episode=9.9.train.constructor&%")
    expect(page.locator(".episode")).to_contain_text("This page lacks that episode.")
    # Another run's episode must not pass for the one that was meant.
    page.goto(f"{file}#episodes?{urlencode({'run': HOSTILE})}")
    assert page.locator("#episodes .empty").text_content() == f"This page has no details of the run “{HOSTILE}”."
    page.get_by_label("Run", exact=True).select_option("run")
    expect(page.locator(".episode h3")).to_contain_text("Step 1")


def check_side_by_side(page):
    page.get_by_label("Task", exact=True).select_option("__proto__")
    page.get_by_text("This task side by side").click()
    grid = page.locator(".across")
    expect(grid.locator(".asked")).to_be_in_viewport()
    assert grid.locator(".asked").text_content() == HOSTILE
    expect(grid.locator("thead th")).to_have_text(["run", "other"])
    expect(grid.locator("tbody th")).to_have_text(["Step 1", "Step 2"])
    expect(grid.locator("td .text")).to_have_text(["answer 0"] * 4)

    cell = grid.locator("tbody td").first
    page.get_by_label("Answers shown").select_option("Every answer")
    expect(cell.locator(".text")).to_have_text([f"answer {n}" for n in range(4)])
    rewards = cell.locator(".figures > :first-child b").all_text_contents()
    rewards = [float(reward.replace("−", "-")) for reward in rewards]
    assert max(rewards) > min(rewards)
    for which, reward in [("worst", min(rewards)), ("best", max(rewards))]:
        page.get_by_label("Answers shown").select_option(f"The {which} answer")
        expect(cell.locator(".text")).to_have_text(f"answer {rewards.index(reward)}")

    page.get_by_label("Layout").select_option("Steps across, runs down")
    open_afresh(page, page.url)
    expect(grid.locator("thead th")).to_have_text(["Step 1", "Step 2"])
    grid.locator("tbody td a").last.click()
    expect(page.locator(".episode h3")).to_have_text("Step 2 · task __proto__")
    expect(page.get_by_label("Run", exact=True)).to_have_value("other")
    page.go_back()
    expect(grid.locator("tbody td a").last).to_be_in_viewport()
