"""Uses the pages that tests/end_to_end/report.rs wrote to a folder."""

import json
import re

from addresses import check_addresses, check_side_by_side, check_strange_addresses
from browsing import FOLDER, HOSTILE, chromium, open_page
from playwright.sync_api import expect


def drawn(page):
    return page.locator(".chart canvas").first.evaluate("canvas => canvas.toDataURL()")


def check_curves(page):
    expect(page.locator(".chart canvas")).to_have_count(6)
    expect(page.locator("main > .card tbody tr").first).to_contain_text("run and other seeds")
    before = drawn(page)
    page.get_by_label("Metric").first.select_option("memory/retired")
    page.locator(".u-over").first.hover(position={"x": 300, "y": 50})
    expect(page.locator(".tip").first).to_have_text("step 21 run and other seeds")
    assert drawn(page) != before
    page.get_by_label("Seeds", exact=True).select_option("A line each")
    page.get_by_label("Horizontal axis").select_option("Tokens")
    page.locator(".u-over").first.hover()
    expect(page.locator(".tip").first.locator(".swatch")).to_have_count(2)


def check_wiring_and_timeline(page):
    expect(page.locator(".node")).to_have_count(16)
    expect(page.locator(".node", has_text="foreign")).to_contain_text("peers")
    # 2 steps of 3 episodes, each with one prompt token and 4 answers of 3 tokens.
    expect(page.locator(".node", has_text="reasoner · policy")).to_contain_text("tokens 6 in, 72 out")
    expect(page.locator(".bottleneck")).to_contain_text("verifier: 60% of the 10 s")
    critical = page.locator("i.critical").evaluate_all("bars => bars.map(bar => bar.title)")
    expected = ["reasoner, episode 1: 1 s", "generator, episode 1: 1 s", "verifier, episode 1: 6 s", "(update): 2 s"]
    assert critical == expected, critical


def check_episode(page):
    page.get_by_label("Task", exact=True).select_option("__proto__")
    expect(page.locator(".entry")).to_have_count(2)
    assert page.locator(".question").text_content() == HOSTILE
    expect(page.locator(".answers .text")).to_have_text([f"answer {n}" for n in range(4)])
    split = page.locator(".beside tr", has_text="split 1100").first
    expect(split.locator(".verdict")).to_have_text(["✓", "✓", "·", "·"])
    rejected = page.locator(".beside .rejected").first
    assert rejected.text_content() == f"+1bogus {HOSTILE} 1010Rejected: the model found it invalid"
    expect(page.locator(".beside .rubric", has_text="P3")).to_contain_text("malformed")
    expect(page.locator(".beside .rubric", has_text="peers.eligible")).to_have_count(2)

    base = page.locator(".beside tr", has_text="base 1000")
    base.locator(".verdict").nth(1).click()
    expect(base.locator(".reason")).to_have_text("A2: not met, p = 0.25. As scripted.")
    expect(page.locator(".picked")).to_contain_text("answer 1")

    logged = map(json.loads, (FOLDER / "run/episodes.jsonl").read_bytes().splitlines())
    episode = next(episode for episode in logged if episode["task"] == "__proto__")
    for node, port, letter in [("answer_reward", "answers", "A"), ("rubric_reward", "rubrics", "P")]:
        table = page.locator(".reward", has_text=node)
        expect(table.locator("thead th")).to_have_text([node, *(f"{letter}{n}" for n in range(1, 5))])
        group = episode["rewards"][node]
        rows = [*group["terms"].values(), group["rewards"], episode["advantages"]["learner"][port]]
        shown = [float(cell.replace("−", "-")) for cell in table.locator("td").all_text_contents()]
        assert all(abs(a - b) < 1e-3 for a, b in zip(shown, sum(rows, []), strict=True)), (shown, rows)
    expect(page.locator(".reward .total").first).to_contain_text("= base + 0.5*history + 0.5*current")


def check_filters(page):
    page.get_by_label("Task", exact=True).select_option("Any task")
    page.get_by_label("Search the text").fill("LATER 1100")
    expect(page.locator(".entry")).to_have_count(1)
    page.locator("#episodes").get_by_label("Step").select_option("Step 1")
    expect(page.locator(".episode")).to_have_text("No episode matches.")
    page.get_by_label("Search the text").fill("")
    page.get_by_label("Kind").select_option("Dropped")
    expect(page.locator(".episode .warning")).to_contain_text("the scripted skip")


def check_tasks_of_one_name(page):
    page.get_by_label("Kind").select_option("All episodes")
    page.locator("#episodes").get_by_label("Step").select_option("Any step")
    for task, question in [("constructor", "Question constructor"), ("constructor (held out)", "Held out")]:
        page.get_by_label("Task", exact=True).select_option(label=task)
        expect(page.locator(".entry")).to_contain_text([question] * 2)
        expect(page.locator(".entry")).to_have_count(2)


def check_criteria(page):
    page.get_by_label("Fate").select_option("Ended up retired")
    life = page.locator("#criteria tbody tr")
    expect(life.locator(".badge")).to_have_text(["proposed", "verified", "pooled", "retired"])
    life.get_by_text("step 2").click()
    expect(page.locator(".episode h3")).to_have_text("Step 2 · task __proto__")
    expect(page.locator(".changes")).to_contain_text("retired+1 easy 1111")


def search(page, scope, text, episodes):
    page.get_by_label("Where to search").select_option(f"in {scope}")
    page.get_by_label("Search the text").fill(text)
    expect(page.locator(".entry")).to_have_count(episodes)


def check_search(page):
    for scope, text, episodes in [
        ("everything", "later 1100", 1),
        ("answers", "later 1100", 0),
        ("answers", "question constructor", 0),
        ("questions", "question constructor", 2),
        ("questions", "answer 3", 0),
        ("answers", "ANSWER 3", 6),
    ]:
        search(page, scope, text, episodes)


def check_legibility(page):
    faults = page.locator(".graph svg").evaluate("""svg => {
        const faults = [], nodes = [...svg.querySelectorAll(".node")], scale = svg.getScreenCTM().a;
        const box = node => node.querySelector("rect").getBoundingClientRect();
        if (svg.parentElement.scrollWidth > svg.parentElement.clientWidth) faults.push("it scrolls");
        for (const text of svg.querySelectorAll(".node text")) {
            const isSmall = scale * parseFloat(getComputedStyle(text).fontSize) < 11.9;
            const spills = text.getBoundingClientRect().right > box(text.parentNode).right;
            if (isSmall || spills || text.textContent.includes("…")) faults.push(text.textContent);
        }
        const boxes = nodes.map(box);
        for (const edge of svg.querySelectorAll(".edge"))
            for (let along = 2; along < edge.getTotalLength() - 2; along += 4) {
                const {x, y} = edge.getPointAtLength(along).matrixTransform(svg.getScreenCTM());
                if (boxes.some(b => b.left < x && x < b.right && b.top < y && y < b.bottom))
                    faults.push(`behind a node: ${edge.textContent}`);
            }
        return faults;
    }""")
    assert not faults, faults
    page.locator(".node", has_text="learner · policy").hover()
    assert sorted(page.locator(".port:visible").all_text_contents()) == ["answers", "rubrics"]

    page.get_by_label("Task", exact=True).select_option("__proto__")
    for where, meanings in [
        (".beside", ["✓met", "·not met", "A1, A2the answers", "struck outrejected", "pthe judge's probability"]),
        (".episode", ["advantagethe reward against", "pooledkept for"]),
    ]:
        for meaning in meanings:
            expect(page.locator(f"{where} .glossary > div", has_text=re.compile(f"^{meaning}"))).to_be_visible()
    expect(page.locator(".stages .card").last).to_have_text("1evictedpushed out of a full pool")


def check_equal_steps_and_tokens(page):
    """Against what `rubrium sweep` printed with each --at."""
    table = page.locator(".comparison").first
    expect(table.locator(".basis")).to_have_text(["Equal steps: step 8", re.compile(r"Equal tokens: [\d,]+ tokens")])
    for n, at in enumerate(["steps", "tokens"]):
        lines = (FOLDER / f"at-{at}.txt").read_text().splitlines()[2:4]
        for line, row in zip(lines, table.locator("tbody tr").all(), strict=True):
            cells = row.locator("td").all_text_contents()[1 + 3 * n : 3 + 3 * n]
            printed = re.findall(r"\S+ ± \S+", line.replace("-", "−"))
            assert printed and [cell for cell in cells if cell != "–"] == printed, (cells, line)
    expect(table.locator(".glossary")).to_contain_text("Student's interval")


def trained(page):
    for check in [check_curves, check_wiring_and_timeline, check_episode, check_filters]:
        check(page)
    check_tasks_of_one_name(page)
    check_criteria(page)
    expect(page.locator("img, .sample, .unequal, .health")).to_have_count(0)
    page.get_by_label("Run", exact=True).select_option("other")
    expect(page.locator(".episode h3")).to_contain_text("Step 1")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def scored(page):
    expect(page.locator("#curves tr", has_text="eval/score")).to_have_text("eval/score1")
    expect(page.locator(".node:not(.idle) .name")).to_have_text(["base", "reasoner", "grade_base", "base_score"])
    expect(page.locator(".answers")).to_contain_text("score 1")


def begun(page):
    expect(page.locator("#curves")).to_contain_text("No step has finished yet.")
    expect(page.locator(".node")).to_have_count(16)


def swept(page):
    expect(page.locator(".warning").first).to_contain_text("simulated")
    expect(page.locator(".legend label")).to_have_text(["run.batch=2", "run.batch=9"])
    expect(page.locator(".comparison").first.locator(".whisker")).to_have_count(4)
    expect(page.locator(".bottleneck")).to_contain_text("The bottleneck is")
    page.get_by_label("Run", exact=True).select_option("run.batch=9, seed 0")
    expect(page.locator("#episodes .sample")).to_contain_text("A sample")
    page.get_by_label("Run", exact=True).select_option("run.batch=9, seed 1")
    for section in ["#episodes", "#criteria"]:
        expect(page.locator(section)).to_contain_text("episodes were deleted")


def known(page):
    assert page.locator(".health").text_content() == f"warning: {HOSTILE} (quick)"
    expect(page.locator("main > .card tbody tr").first).to_contain_text("2 to 3")
    expect(page.locator(".unequal")).to_contain_text(["long and other seeds took from 2 to 3 steps"])

    def tip_at(tokens):
        over = page.locator(".u-over").first
        across = min(max((tokens - 300) / 600, 0.02), 0.98)
        over.hover(position={"x": across * over.bounding_box()["width"], "y": 50})
        expect(page.locator(".tip").first).to_contain_text(f"tokens {tokens}")
        return page.locator(".tip").first.locator("div").all_text_contents()[1:]

    page.get_by_label("Metric").first.select_option("a/mean")
    page.get_by_label("Horizontal axis").select_option("Tokens")
    assert tip_at(300) == ["0 long and other seeds"]
    assert tip_at(400) == ["0.5 quick", "≈0.333 long and other seeds"]
    assert tip_at(600) == ["1 long and other seeds", "≈0.375 quick"]
    assert tip_at(900) == ["0 long and other seeds (1 of 2 seeds)"]
    page.get_by_label("Smoothing").fill("0.5")
    assert tip_at(600)[0] == "0.667 (unsmoothed 1) long and other seeds"


def nesting(page):
    expect(page.locator(".node")).to_have_count(6)
    within = page.locator(".episode details.nested")
    expect(within.locator("> summary")).to_have_text(["challenger/0 Two <b>?", "challenger/1 No truth?"])
    expect(within.first.locator(".reward")).to_be_hidden()
    within.first.locator("> summary").click()
    expect(within.first.locator(".answers .text")).to_have_text(["2", "3"])
    expect(within.first.locator(".reward tr", has_text="advantage")).to_have_text(re.compile(r"advantage\+1.1$"))
    expect(within.last.locator(".warning")).to_contain_text("unfit_task")


def conversing(page):
    turns = page.locator(".answers .sample-card").first.locator(".turn")
    expect(turns).to_have_count(3)
    expect(turns.first.locator("summary")).to_contain_text('search {"query":"</script><img')
    assert turns.first.locator(".text").text_content() == HOSTILE
    expect(turns.nth(1).locator("summary")).to_have_text("browse {} failed")
    expect(turns.last.locator(".text")).to_have_text("Found.")
    # A tool's reply is no part of an answer, but what the model asked of it is.
    for scope, text, episodes in [("everything", "browse", 1), ("answers", "found.", 1), ("answers", "onerror", 1)]:
        search(page, scope, text, episodes)
    reply = turns.nth(1).locator(".call .text").text_content()
    search(page, "everything", reply, 1)
    search(page, "answers", reply, 0)


def visit(browser, name, use):
    page, faults = open_page(browser, FOLDER / f"{name}.html")
    assert not faults, faults
    use(page)
    assert not faults, faults
    # Were a script to get in, the policy would stop it, and its requests.
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
    assert page.evaluate("fetch('data:,').then(() => 'fetched', () => 'refused')") == "refused"
    page.close()


with chromium() as browser:
    for use in [trained, scored, begun, swept, known, nesting, conversing]:
        visit(browser, use.__name__, use)
    for check in [check_legibility, check_search, check_addresses, check_strange_addresses, check_side_by_side]:
        visit(browser, "trained", check)
    visit(browser, "swept", check_equal_steps_and_tokens)
