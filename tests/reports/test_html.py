"""report.html, as markup and in a real browser."""

import datetime
import re
import shlex
import shutil
from html.parser import HTMLParser
from itertools import cycle

import pytest

from kernelproof.operators.registry import load_registry
from kernelproof.reports.html import render_html
from kernelproof.reports.plot import END_X, LIMIT_X, NON_FINITE_X, ZERO_X, build_plot, format_ratio_label
from kernelproof.runner.grouping import create_finding
from kernelproof.schema.case import DTYPES, Case
from kernelproof.schema.case_result import make_failure
from kernelproof.schema.clause import Clause
from kernelproof.schema.report import OUTCOMES, CheckResult, MemoryUse, Report, Verdict, WaiverUse, get_worst_outcome
from kernelproof.schema.waiver import Waiver
from support import fakes
from support.fakes import build_report

PASSING_REPORT = build_report()
PAST_DATE = datetime.date(2000, 1, 1)
MARKUP = "\"'></title></pre><script>alert(1)</script><img src=x onerror=alert(1)>&lt;"


def make_check(cases, clause=Clause.VALUES, operator="l1_loss", dtype="float32", **fields):
    key_fields = {"operator": operator, "dtype": dtype, "clause": clause}
    return CheckResult(**key_fields, outcome=get_worst_outcome(cases), cases=cases, cases_digest="0", **fields)


def make_finding(message="off", clause=Clause.VALUES, operator="l1_loss", dtype="float32"):
    case = Case(operator=operator, dtype=dtype, sizes={})
    return create_finding(case, "values", clause, [make_failure("wrong", message)])


def make_verdict(operator="l1_loss", **changes):
    return Verdict(**dict(PASSING_REPORT.verdicts[0]) | {"operator": operator} | changes)


def make_waiver(reason="known", *, bundled=False, expires=None, cases=1):
    scope = Waiver(reason=reason, operators=["l1_loss"], symptoms=["wrong"], expires=expires)
    return WaiverUse(waiver=scope, bundled=bundled, expired=scope.expired, cases=cases)


def make_report(text="plain", **changes):
    names = {"device_name": text, "driver": text, "system": text, "versions": {text: text}, "tf32": {text: text}}
    fields = {"implementation": text, "platforms": [fakes.PLATFORM.model_copy(update=names)]}
    fields |= {"verdicts": [make_verdict()], "checks": [make_check({"passed": 1}, share=0.5)]}
    return Report(**dict(PASSING_REPORT) | fields | changes)


def build_full_report(text):
    """Returns a report with every operator, clause and outcome, and with `text` in every free-text field."""
    checks, outcomes, ratios = [], cycle(OUTCOMES), cycle([0, 0.5, 1, 1.01, 1e6, 1e30, None, 30])
    for operator in load_registry():
        for dtype in DTYPES:
            for clause in Clause:
                memory = [MemoryUse(case=text, used=3, allowed=2)] if clause.marker == "memory" else []
                fields = {"share": next(ratios), "memory": memory, "notes": {text: 1}}
                checks.append(make_check({"not_run": 1, next(outcomes): 1}, clause, operator, dtype, **fields))
    return make_report(
        text,
        verdicts=[
            make_verdict(name, verdict="fails", reasons=[text] * 5, unsupported=[text]) for name in load_registry()
        ],
        checks=checks,
        findings=[make_finding(text, operator=name) for name in load_registry()],
        waivers=[make_waiver(text), make_waiver(text, bundled=True), make_waiver(text, expires=PAST_DATE, cases=0)],
        errors=[text],
        finished=False,
    )


class ParsedPage(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.text_nodes = [], []
        self.feed(render_html(report))
        self.text = " ".join("".join(self.text_nodes).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text_nodes.append(data)

    def find_by_class(self, name):
        return [attributes for _, attributes in self.elements if name in attributes.get("class", "").split()]

    @property
    def cells(self):
        return [tile for tile in self.find_by_class("tile") if "title" in tile]


def test_markup_stays_text():
    plain, marked = ParsedPage(build_full_report("plain")), ParsedPage(build_full_report(MARKUP))
    assert [(tag, *names) for tag, names in marked.elements] == [(tag, *names) for tag, names in plain.elements]
    assert MARKUP in marked.text


def test_nothing_is_loaded_from_outside():
    parsed = ParsedPage(build_full_report("plain"))
    assert not {tag for tag, _ in parsed.elements} & {"script", "img", "image", "iframe", "object", "embed"}
    addresses = [
        value for _, attributes in parsed.elements for name, value in attributes.items() if name in ("href", "src")
    ]
    assert all(address.startswith(("#", "data:")) for address in addresses)
    assert not re.search(r"url\(|@import", parsed.text)


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"finished": False}, "The run did not finish"),
        ({"interpreter": True}, "interpreter did the work"),
        ({"stock_tolerances": False}, "The tolerances were changed"),
        ({"verdicts": [make_verdict(sampled=True)]}, "compared on a sample"),
        ({"waivers": [make_waiver(expires=PAST_DATE)]}, "1 waiver expired"),
        ({"errors": ["lost"]}, "The run itself had 1 error"),
    ],
)
def test_each_caveat_has_a_banner(changes, expected_text):
    parsed = ParsedPage(make_report(**changes))
    assert len(parsed.find_by_class("banner")) == 1
    assert expected_text in parsed.text
    assert not ParsedPage(make_report()).find_by_class("banner")


def test_operators_left_out_are_named():
    assert re.search("Not part of this run: [^.]*swiglu", ParsedPage(make_report()).text)


def test_initial_report_shows_no_results():
    verdict = make_verdict(verdict="incomplete", cases={"float32": {}}, covers={}, meets_strict=None, repeatable=None)
    parsed = ParsedPage(make_report(finished=False, verdicts=[verdict], checks=[make_check({})]))
    assert [cell["class"] for cell in parsed.cells] == ["tile not_run"]
    for expected_text in ("nothing was checked", "Nothing was measured", "the test did not run", "None so far"):
        assert expected_text in parsed.text


def test_each_outcome_has_a_shape_of_its_own():
    shapes = {
        attributes["id"]: attributes["d"] for tag, attributes in ParsedPage(make_report()).elements if tag == "path"
    }
    assert len({shapes[f"shape-{outcome}"] for outcome in OUTCOMES}) == len(OUTCOMES)


@pytest.mark.parametrize("outcome", ["unsupported", "not_run"])
def test_a_partial_pass_is_marked_and_explained(outcome):
    checks = [make_check({"passed": 2}), make_check({"passed": 1, outcome: 1}, Clause.SIZES, notes={"needs 9 GiB": 1})]
    parsed = ParsedPage(make_report(checks=checks))
    assert [cell["class"] for cell in parsed.cells] == ["tile passed", "tile passed partial"]
    assert "needs 9 GiB" in parsed.text


def test_a_failing_cell_links_to_its_own_finding():
    findings = [make_finding(dtype="float16"), make_finding(clause=Clause.SIZES), make_finding(operator="mse_loss")]
    findings.append(make_finding())
    [cell] = ParsedPage(make_report(checks=[make_check({"failed": 1})], findings=findings)).cells
    assert cell["href"] == "#finding-4"


def test_replay_command_is_shell_quoted():
    name, finding = "my kernels/it's $HOME.py", make_finding()
    page = ParsedPage(make_report(name, findings=[finding]))
    [command] = [text for text in page.text_nodes if text.startswith("kernelproof rep")]
    assert shlex.split(command)[2:] == [f"cases/{finding.file_name}", "--impl", name, "--device", "cuda"]


@pytest.mark.parametrize("bundled", [False, True])
def test_bundled_waiver_is_labelled(bundled):
    assert ("comes with the adapter" in ParsedPage(make_report(waivers=[make_waiver(bundled=bundled)])).text) == bundled


def test_the_axis_keeps_its_order_and_its_ends():
    plot = build_plot(make_report(checks=[make_check({"failed": 1}, share=1e30)]), memory=False)
    positions = [plot.get_position(ratio) for ratio in (0, 0.1, 1, 2, 1e3, 1e6, None)]
    assert positions == sorted(set(positions))
    assert [plot.get_position(ratio) for ratio in (0, 1, 1e30, None)] == [ZERO_X, LIMIT_X, END_X, NON_FINITE_X]


def test_failing_ratio_is_never_shown_as_100_percent():
    assert [format_ratio_label(ratio) for ratio in (1, 1.0001, 1234)] == ["100%", "1.01x", "1,234x"]


def test_failure_without_a_ratio_is_plotted():
    leak = make_check({"failed": 1}, Clause.LEAK, memory=[MemoryUse(case="", used=8, allowed=0)])
    failing = make_report(checks=[make_check({"crashed": 1, "passed": 1}, share=0.5), leak])
    for plot in (build_plot(failing, memory=False), build_plot(failing, memory=True)):
        mark = plot.rows["l1_loss"]["float32"][-1]
        assert (mark.ratio, mark.outcome) == (None, "failed")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("there is no chromium on PATH: install it, as with `apt-get install chromium`")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is missing: install kernelproof[test]")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (900, "light"), (360, "dark")])
def test_in_a_browser(browser, tmp_path, width, scheme):
    path = tmp_path / "report.html"
    path.write_text(render_html(build_full_report(MARKUP + "x" * 60)), encoding="utf-8")
    tab = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    requests, console_messages = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: console_messages.append(message.text))  # a load that the page's policy blocks
    tab.goto(path.as_uri())

    assert tab.locator("section").first.get_attribute("id") == "verdict"
    headline = tab.locator("#verdict h2")
    assert f"{len(load_registry())} fail" in headline.inner_text()
    box = headline.bounding_box()
    assert box["y"] + box["height"] < 800

    targets = tab.eval_on_selector_all("a, use", "nodes => nodes.map(node => node.getAttribute('href'))")
    ids = tab.eval_on_selector_all("[id]", "nodes => nodes.map(node => '#' + node.id)")
    assert set(targets) <= set(ids)
    assert len(ids) == len(set(ids))
    tab.locator(".matrix a[href^='#finding-']").first.click()
    assert 0 <= tab.locator(".finding:target").bounding_box()["y"] < 800

    tab.eval_on_selector_all("details", "nodes => nodes.forEach(node => node.open = true)")
    overflows = "node => node.scrollWidth > node.clientWidth"
    assert not tab.eval_on_selector("html", overflows)
    if width == 1280:  # a failing column must not hide behind a scroll bar
        assert not tab.eval_on_selector(".scroll", overflows)
    assert requests == [path.as_uri()]
    assert not console_messages
