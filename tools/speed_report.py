#!/usr/bin/env python3
"""Draw docs/speed.svg from the first table of docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LEFT, UNIT, TOP, ROW, BAR = 150, 140, 46, 40, 15
COLOURS = {"prefill": "#2f6fb3", "decode": "#d9822b"}


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def draw(rows: list[tuple[str, list[float]]]) -> str:
    width, bottom = LEFT + UNIT * max(max(ratios) for _, ratios in rows) + 130, TOP + ROW * len(rows)
    parts = [text(12, 24, "Speed as a multiple of llama.cpp's (Q4_K_M, 2 cores of AMD Zen 3)")]
    for index, (name, ratios) in enumerate(rows):
        parts.append(text(LEFT - 10, TOP + ROW * index + BAR + 4, name, "end"))
        for place, ((phase, colour), ratio) in enumerate(zip(COLOURS.items(), ratios, strict=True)):
            y = TOP + ROW * index + BAR * place
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{UNIT * ratio:.0f}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(text(LEFT + UNIT * ratio + 6, y + BAR - 3, f"{ratio:.2f} {phase}", colour=colour))
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(text(LEFT + UNIT, bottom + 14, "llama.cpp", "middle"))
    size = f'width="{width:.0f}" height="{bottom + 26}" font-family="sans-serif" font-size="13"'
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', background, *parts, "</svg>\n"])


if __name__ == "__main__":
    table = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE)[0]
    lines = table.splitlines()[2:]
    ratios = [
        (line.split("|")[1].strip(), [float(bold) for bold in re.findall(r"\*\*(.+?)\*\*", line)]) for line in lines
    ]
    (DOCS / "speed.svg").write_text(draw(ratios), "utf-8")
