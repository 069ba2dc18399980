"""Renders a report as one HTML page, with no script and no other file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jinja2
from markupsafe import Markup

from mlirfuse.records import GraphRecord, Stage
from mlirfuse.tools.explain import drawing, figures
from mlirfuse.tools.explain.costs import shapes_text
from mlirfuse.tools.explain.listings import difference, highlighted, highlighting_styles, readable
from mlirfuse.tools.explain.report import Report

# Colours take some five times a text's size. After this many characters of a large model's
# stages the rest stay plain, so that its page still opens.
_HIGHLIGHTED_CHARACTERS = 1_000_000
# Longer texts stay plain and are not compared: nobody reads them through, and difflib's time
# grows with the square of the length.
_LONGEST_STUDIED = 40_000


@dataclass(frozen=True)
class _Listing:
    """`change` is the difference from the stage before, or None if there is none to compare."""

    stage: Stage
    share: float  # of the time that its group of stages took
    text: Markup
    change: Markup | None


class _Lister:
    def __init__(self) -> None:
        self._characters = 0

    def __call__(self, stages: Sequence[Stage]) -> Iterator[_Listing]:
        total = sum(stage.seconds for stage in stages) or 1
        for before, stage in zip((None, *stages), stages, strict=False):
            change = None
            if before and before.suffix == stage.suffix and len(stage.text) <= _LONGEST_STUDIED:
                change = self._html(difference(before, stage), "diff")
            text = self._html(readable(stage), stage.suffix)
            yield _Listing(stage, stage.seconds / total, text, change)

    def _html(self, text: str, suffix: str) -> Markup:
        if not 0 < len(text) <= _LONGEST_STUDIED or self._characters > _HIGHLIGHTED_CHARACTERS:
            return highlighted(text, None)
        self._characters += len(text)
        return highlighted(text, suffix)


def _calls(graph: GraphRecord) -> Counter[tuple[str, str]]:
    return Counter((fallback.op, fallback.reason) for fallback in graph.fallbacks)


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlirfuse.tools.explain"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "calls": _calls,
        "drawn": drawing.draw,
        "cells": figures.cells,
        "shapes": shapes_text,
        "highlighted": highlighted,
        "listings": _Lister(),
        "timing": figures.timing_text,
        "traffic": figures.traffic_text,
    }
    page = environment.get_template("report.html")
    return page.render(
        report=report,
        costs=report.costs,
        timings=report.timings,
        colours=highlighting_styles(),
        drawing=drawing,
        figures=figures,
        zip=zip,
    )
