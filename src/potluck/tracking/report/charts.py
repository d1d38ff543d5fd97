"""The report's charts, drawn by pygal.

A chart has CSS classes but no styles of its own, so the page's style sheet colours it.
"""

import base64
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from potluck.tracking.report.blocks import ChartBlock
from potluck.tracking.report.run_results import Points
from potluck.tracking.summaries import round_ticks

MAX_LINES = 6
"""The most lines in a chart: the style sheet has colours and dashes for no more."""
MAX_POINTS = 300
MAX_POINTS_WITH_DOTS = 12
_SVG = "{http://www.w3.org/2000/svg}"
_UNUSED_TAGS = {_SVG + name for name in ("defs", "desc", "title")}


def line_chart(
    title: str, series: Mapping[str, Points], metric: str = "", note: str = ""
) -> ChartBlock:
    """Draw a line of values by round for each series. At least one series must have a point."""
    series = {name: points for name, points in series.items() if points}
    rounds, values = zip(*(point for points in series.values() for point in points), strict=True)
    x_ticks = round_ticks(min(rounds), max(rounds), min_step=1)
    y_ticks = round_ticks(min(values), max(values))
    chart = _empty_chart(
        "XY",
        x_ticks,
        y_ticks,
        _tick_formatter("", x_ticks),
        _tick_formatter(metric, y_ticks),
        "round",
    )
    for points in series.values():
        chart.add("", _downsample(points), show_dots=len(points) <= MAX_POINTS_WITH_DOTS)
    ends = [f"{name}: {p[0][1]:.4g} at first, {p[-1][1]:.4g} at last" for name, p in series.items()]
    return ChartBlock(title, _inline_svg(chart, f"{title}. {'; '.join(ends)}"), list(series), note)


def histogram(
    title: str, values: Sequence[float], metric: str, counted: str = "sites"
) -> ChartBlock:
    """Draw a histogram of `values`, whose x axis is titled `metric`.

    `counted` says what the bars count. Values that are not finite are not drawn, and the note under
    the chart says how many there were.
    """
    finite = [value for value in values if math.isfinite(value)]
    left_out = f" {len(values) - len(finite)} are not finite." if len(finite) < len(values) else ""
    values = finite
    if not values:
        return ChartBlock(title, Markup(), note=left_out)
    edges = round_ticks(min(values), max(values), max_intervals=24)
    counts, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
    x_ticks, y_ticks = (
        round_ticks(edges[0], edges[-1]),
        round_ticks(0, int(counts.max()), min_step=1),
    )
    format_tick = _tick_formatter(metric, x_ticks)
    chart = _empty_chart(
        "Histogram", x_ticks, y_ticks, format_tick, _tick_formatter("", y_ticks), metric
    )
    chart.add(
        "", [(int(n), *ends) for n, *ends in zip(counts, edges, edges[1:], strict=False) if n]
    )
    format_edge = _tick_formatter(metric, edges)
    low, high, median = map(format_edge, (min(values), max(values), np.median(values)))
    spread = f"From {low} to {high}; median {median}."
    note = f"Bars count {counted}. {spread}{left_out}"
    return ChartBlock(title, _inline_svg(chart, f"{title}. {spread}"), note=note)


def pixel_grid(title: str, shares: NDArray[np.float64], note: str) -> ChartBlock:
    """Draw the matrix `shares` with one pixel for each cell, from transparent (0) to solid (1)."""
    from PIL import Image  # a slow import

    pixels = np.empty((*shares.shape, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = (44, 132, 200), np.round(255 * shares)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return ChartBlock(
        title, Markup('<img class="grid" src="{}" alt="{}">').format(source, note), note=note
    )


def _tick_formatter(metric: str, ticks: list[float]) -> Callable[[Any], str]:
    """Return a function that formats a value with just enough digits to tell the ticks apart."""
    decimals = -math.floor(math.log10(ticks[1] - ticks[0]) + 1e-9)
    if metric.endswith("accuracy"):
        return lambda value: f"{value:.{max(0, decimals - 2)}%}"
    if decimals > 5 or max(map(abs, ticks)) >= 1e7:
        return lambda value: f"{value:.4g}"
    return lambda value: f"{value:,.{max(0, decimals)}f}"


def _downsample(points: Points) -> Points:
    """Reduce a long series to about `MAX_POINTS` points.

    The series is cut into short stretches. Each keeps its lowest and highest point, so that no
    spike is lost.
    """
    if len(points) <= MAX_POINTS:
        return points
    kept, size = {points[0], points[-1]}, math.ceil(2 * len(points) / MAX_POINTS)
    for start in range(0, len(points), size):
        bucket = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {bucket[0], bucket[-1]}
    return sorted(kept)


def _empty_chart(
    kind: str,
    x_ticks: list[float],
    y_ticks: list[float],
    format_x: Callable[[Any], str],
    format_y: Callable[[Any], str],
    x_title: str,
) -> Any:
    import pygal

    sizes = dict.fromkeys(("label_font_size", "major_label_font_size", "title_font_size"), 13)
    return getattr(pygal, kind)(
        js=[],
        css=[],
        style=pygal.style.Style(**sizes),
        show_legend=False,
        width=420,
        height=240,
        margin=8,
        margin_right=20,
        dots_size=3,
        xrange=(x_ticks[0], x_ticks[-1]),
        x_labels=x_ticks,
        x_value_formatter=format_x,
        range=(y_ticks[0], y_ticks[-1]),
        y_labels=y_ticks,
        value_formatter=format_y,
        x_title=re.sub(r"[^\w /-]", "", x_title)[:40],
        truncate_label=-1,
    )


def _inline_svg(chart: Any, description: str) -> Markup:
    """Render a chart without pygal's script, styles and tooltips.

    The pages' strict content security policy forbids those.
    """
    root = ElementTree.fromstring(chart.render())
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag in _UNUSED_TAGS or "tooltip-overlay" in child.get("class", ""):
                parent.remove(child)
    for element in root.iter():
        element.tag = element.tag.removeprefix(_SVG)
        element.attrib.pop("style", None)
        if path := element.get("d"):  # keep one decimal of each coordinate, for a smaller page
            element.set("d", re.sub(r"(\.\d)\d+(?![\de])", r"\1", path))
    inner = Markup("".join(ElementTree.tostring(child, "unicode") for child in root))
    frame = Markup('<svg viewBox="{}" role="img" aria-label="{}">{}</svg>')
    return frame.format(root.get("viewBox"), description, inner)
