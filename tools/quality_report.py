#!/usr/bin/env python3
"""Draw docs/quality.svg and the tables of docs/calibration.md from docs/benchmarks.jsonl."""

import math
import re

import results
from results import Result
from speed_report import find, models, text

PAGE, CHART = results.FILE.with_name("calibration.md"), results.FILE.with_name("quality.svg")
TABLE = re.compile(r"(<!-- table (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
PEER = "llama-quantize"
METHODS = {
    PEER: (PEER, "#777"),
    "nearest": ("--type", "#2f6fb3"),
    "gptq": ("--type, gptq", "#1a8f4c"),
    "size": ("--size", "#c864a0"),
    "size gptq": ("--size, gptq", "#d9622b"),
}
PANEL_WIDTH, LEFT, RIGHT, TOP, BOTTOM = 400, 56, 370, 40, 290


def table(data: list[Result]) -> str:
    methods = [method for method in METHODS if find(data, flags=method)]
    rows = [["Model", "Size of", "MB", *(f"`{METHODS[method][0]}`" for method in methods)]]
    rows.append(["---"] * len(rows[0]))
    for peer in find(data, flags=PEER):
        cells = [f"{peer['kl']:.3g} ± {peer['kl_error']:.1g}"]
        for method in methods[1:]:
            found = find(data, model=peer["model"], against=peer["against"], flags=method)
            cells.append(f"{found[0]['kl']:.3g} (**{found[0]['kl'] / peer['kl']:.2f}**)" if found else "")
        rows.append([peer["model"], peer["against"], f"{peer['bytes'] / 1e6:,.0f}", *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def panel(model: str, data: list[Result], offset: int) -> list[str]:
    """Mean KL, on a logarithmic axis, against size."""
    sizes, logs = [each["bytes"] for each in data], [math.log10(each["kl"]) for each in data]
    low, high = min(logs) - 0.1, max(logs) + 0.1

    def x(size: float) -> float:
        return offset + LEFT + 20 + (size - min(sizes)) / (max(sizes) - min(sizes)) * (RIGHT - LEFT - 40)

    def y(divergence: float) -> int:
        return round(BOTTOM - (math.log10(divergence) - low) / (high - low) * (BOTTOM - TOP))

    parts = [text(offset + LEFT, 24, f"{model}: mean KL against size")]
    for tick in (step * 10.0**power for power in range(-4, 2) for step in (1, 2, 5)):
        if low <= math.log10(tick) <= high:
            parts.append(f'<path d="M{offset + LEFT} {y(tick)}H{offset + RIGHT}" stroke="#ddd"/>')
            parts.append(text(offset + LEFT - 6, y(tick) + 4, f"{tick:g}", "end"))
    for peer in find(data, flags=PEER):
        parts.append(text(x(peer["bytes"]), BOTTOM + 18, f"{peer['bytes'] / 1e6:,.0f} MB", "middle"))
        parts.append(text(x(peer["bytes"]), BOTTOM + 34, peer["against"], "middle"))
    for method, (_, colour) in METHODS.items():
        points = sorted((round(x(each["bytes"])), y(each["kl"])) for each in find(data, flags=method))
        corners = " ".join(f"{across},{down}" for across, down in points)
        parts.append(f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{across}" cy="{down}" r="4" fill="{colour}"/>' for across, down in points]
    return parts


def chart(data: list[Result]) -> str:
    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for index, model in enumerate(models(data)):
        parts += panel(model, find(data, model=model), index * PANEL_WIDTH)
    for index, (label, colour) in enumerate(METHODS[method] for method in METHODS if find(data, flags=method)):
        parts.append(text(LEFT + 140 * index, BOTTOM + 62, f"● {label}", colour=colour))
    size = f'width="{PANEL_WIDTH * len(models(data))}" height="{BOTTOM + 76}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def page_and_chart() -> tuple[str, str]:
    def of(measure: str) -> list[Result]:
        return sorted(find(results.read(), measure=measure), key=lambda each: (each["model"].lower(), -each["bytes"]))

    page = TABLE.sub(lambda place: place[1] + table(of(place[2])) + place[3], PAGE.read_text("utf-8"))
    return page, chart(of("kl"))


if __name__ == "__main__":
    for path, content in zip((PAGE, CHART), page_and_chart(), strict=True):
        path.write_text(content, "utf-8")
