"""The HTML report."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import mlirfuse
from mlirfuse.records import Fallback, GraphRecord, Interruption, RegionRecord
from mlirfuse.tools.explain.drawing import draw
from mlirfuse.tools.explain.figures import cells

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "</pre><em id=x>&amp;"

# Runs in the browser, and leaves what it saw as the page's only text.
PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
all("details").forEach(details => details.open = true);
const width = element => element.getBBox().width;
const target = a => document.getElementById(a.getAttribute("href").slice(1));
const frame = text => text.parentNode.querySelector("rect");
const colour = element => getComputedStyle(element).color;
document.documentElement.textContent = JSON.stringify({
  text: document.body.innerText,
  rows: all("tbody tr").map(row => [...row.cells].map(cell => cell.innerText)),
  tableTop: document.querySelector("table").getBoundingClientRect().top,
  injected: all("em").length,
  boxes: all("svg a:not(.end)").map(a => a.querySelector("text").textContent),
  overflowing: all("svg text").filter(t => width(t) > width(frame(t))).length,
  dangling: all("a[href]").filter(a => !target(a)).length,
  colours: new Set(all("pre span").map(colour)).size,
  scrollsSideways: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@pytest.fixture(scope="module")
def report():
    def fn(x, w):
        return (x.relu() @ w).softmax(-1)  # the user's <comment>

    report = mlirfuse.explain(fn, torch.ones(8, 16), torch.ones(16, 64), strict=True)
    region = report.regions[0]
    kernel = region.kernels[0]
    stages = tuple(replace(stage, text=stage.text + MARKUP) for stage in kernel.stages)
    region.kernels[0] = replace(kernel, lines=((MARKUP, 1),), code=(MARKUP,), stages=stages)
    region.refusals.append(f"because {MARKUP}")
    report.graph_breaks.append(Interruption(MARKUP, "/home/model.py", 7))
    return report.measure()


def test_the_page_needs_no_other_file_and_escapes_names(report):
    page = report.html()
    assert not re.search(r'<script|<link|<em|src=|url\(|href="[^#]', page)


def test_a_notebook_gets_the_same_page(report):
    framed = html.unescape(re.search(r'srcdoc="([^"]*)"', report._repr_html_())[1])
    assert framed.partition("<body>")[2] == report.html().partition("<body>")[2]


def seen_in_a_browser(report, tmp_path):
    if BROWSER is None:
        pytest.skip("needs Chromium")
    page = report.html().replace("default-src 'none'", "script-src 'unsafe-inline'") + PROBE
    (path := tmp_path / "report.html").write_text(page, encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags = ["--headless", "--disable-gpu", "--window-size=1200,900", *offline]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # or it refuses to start
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(dom[dom.index("{") : dom.rindex("}") + 1]))
    assert (seen["injected"], seen["overflowing"], seen["dangling"]) == (0, 0, 0)
    assert not seen["scrollsSideways"]
    assert seen["tableTop"] < 100
    assert seen["rows"] == list(map(cells, report.costs))
    return seen


def test_in_a_browser(report, tmp_path):
    seen = seen_in_a_browser(report, tmp_path)
    assert seen["boxes"] == [*(kernel.name for kernel in report.kernels), "aten.mm"]
    assert f"Graph break at model.py:7: {MARKUP}" in seen["text"]
    assert seen["colours"] >= 4
    kernel = report.kernels[1]
    expected = [kernel.plan, kernel.reason, "# the user's <comment>", f"because {MARKUP}"]
    for text in (*expected, "linalg.generic", "What changed", "saved by fusion", "times its floor"):
        assert text in seen["text"]


def test_24_layers_are_shown_as_one(tmp_path):
    def model(x, weights):
        for weight in weights:
            x = (x @ weight).relu()
        return x

    report = mlirfuse.explain(model, torch.ones(8, 8), list(torch.ones(24, 8, 8)))
    seen = seen_in_a_browser(report, tmp_path)
    assert sorted((row[6], row[3]) for row in seen["rows"]) == [
        ("aten.mm", "24"),
        ("fused_relu_0", "24"),
    ]
    assert seen["boxes"] == ["aten.mm", "fused_relu_0", "the last 2 steps, 23 more times"]
    assert len(str(report).splitlines()) < 20


def test_the_drawing_looks_through_views_and_flows_downwards():
    inputs_of = {"x": (), "w": (), "a": ("x",), "view": ("a",), "mm": ("view", "w")}
    graph = GraphRecord("g", inputs_of | {"b": ("mm", "a"), "output": ("b",)})
    graph.regions = [RegionRecord("first", [("a",)]), RegionRecord("second", [("b",)])]
    graph.fallbacks = [Fallback("aten.mm.default", "", "mm")]
    boxes = draw(graph).boxes
    sources = {box.labels[0]: {source.labels[0] for source in box.sources} for box in boxes}
    assert sources == {
        "x": set(),
        "w": set(),
        "first": {"x"},
        "aten.mm": {"first", "w"},
        "second": {"first", "aten.mm"},
        "results": {"second"},
    }
    assert all(source.y + source.height < box.y for box in boxes for source in box.sources)
