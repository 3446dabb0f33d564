#!/usr/bin/env python3
"""Draw docs/speed.svg and the tables of docs/performance.md from docs/benchmarks.jsonl.

A table stands between two comments that name it and its processor. The chart shows the first table's processor.
"""

import re
from collections.abc import Callable
from html import escape

import results
from results import Result

PAGE, CHART = results.FILE.with_name("performance.md"), results.FILE.with_name("speed.svg")
TABLE = re.compile(r"(<!-- table (\w+): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
FORMATS_MODEL = "llama-3.2-1b-4l-"
PEERS = ("llama.cpp", "ik_llama.cpp")
PHASES = ("prefill", "decode")
LEFT, UNIT, TOP, ROW, BAR = 150, 110, 46, 40, 15
COLOURS = {"prefill": "#2f6fb3", "decode": "#d9822b"}


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def draw(processor: str, rows: list[tuple[str, list[float]]]) -> str:
    width, bottom = LEFT + UNIT * max(max(ratios) for _, ratios in rows) + 130, TOP + ROW * len(rows)
    parts = [text(12, 24, f"Speed as a multiple of llama.cpp's (Q4_K_M, 2 cores of {processor})")]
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


Table = list[list[str]]


def find(data: list[Result], **wanted: str) -> list[Result]:
    return [result for result in data if wanted.items() <= result.items()]


def models(data: list[Result]) -> list[str]:
    return list(dict.fromkeys(result["model"] for result in data))


def ratio(result: Result) -> str:
    return "**{:.2f}** ({:.2f} to {:.2f})".format(result["ratio"], *result["range"])


def rates(result: Result) -> str:
    return "{:g} / {:g}".format(*result["rates"])


def of_shapes(data: list[Result]) -> list[Result]:
    return [result for result in find(data, flags="") if not result["model"].startswith(FORMATS_MODEL)]


def phase_table(data: list[Result], phase: str) -> Table:
    data = find(of_shapes(data), measure=phase)
    table = [["Shape", "Over llama.cpp", "Rates", "Over ik_llama.cpp", "Rates", "Over the best `PACKWISE_ISA`"]]
    for model in models(data):
        [llama], [ik], [own] = (find(data, model=model, against=against) for against in (*PEERS, "PACKWISE_ISA"))
        table.append([model, ratio(llama), rates(llama), ratio(ik), rates(ik), ratio(own)])
    return table


def phases_table(data: list[Result]) -> Table:
    """Both phases against one peer."""
    table = [["Shape", "Prefill", "Rates", "Decode", "Rates"]]
    for model in models(data := of_shapes(data)):
        [prefill], [decode] = (find(data, model=model, measure=phase) for phase in PHASES)
        table.append([model, ratio(prefill), rates(prefill), ratio(decode), rates(decode)])
    return table


def cases_table(data: list[Result]) -> Table:
    data = [each for each in find(data, against="llama.cpp") if each["flags"] and each["measure"] in PHASES]
    rows = [[each["model"], f"`{each['flags']}`", each["measure"], ratio(each), rates(each)] for each in data]
    return [["Shape", "Flags", "Phase", "Over llama.cpp", "Rates"], *rows]


def memory_table(data: list[Result]) -> Table:
    table = [["Shape", "File, MB", "KV cache in use, MB", "Peak RSS, MB", "Beyond those two, MB"]]
    for result in find(of_shapes(data), measure="memory"):
        file, cache, peak = (result["bytes"][part] for part in ("file", "cache", "peak_rss"))
        table.append([result["model"], *(f"{size / 1e6:,.0f}" for size in (file, cache, peak, peak - file - cache))])
    return table


def speculation_table(data: list[Result]) -> Table:
    data = find(data, against="--speculate off")
    rows = [[each["model"], f"`{each['flags']}`", each["measure"], ratio(each), rates(each)] for each in data]
    return [["Model", "Flags", "Task", "Over `off`", "Rates"], *rows]


def transformers_table(data: list[Result]) -> Table:
    data = [each for each in find(data, against="llama.cpp") if each["measure"].startswith("transformers ")]
    rows = [
        [each["model"], f"`{each['measure'].split()[1]}`", ratio(each), rates(each), str(each["pairs"])]
        for each in data
    ]
    return [["Shape", "Measure", "Over llama.cpp", "Rates", "Pairs"], *rows]


def embedding_table(data: list[Result]) -> Table:
    rows = [
        [each["model"], f"`{each['flags']}`", f"{each['against']}, {each['peer_settings']}", ratio(each), rates(each)]
        for each in find(data, measure="embedding")
    ]
    return [["Model", "Flags", "Peer", "Over the peer", "Rates"], *rows]


def image_table(data: list[Result]) -> Table:
    table = [
        ["Projector", "Flags", "Tokens", "Over llama.cpp", "Rates", "Peak RSS beyond both files and the cache, MB"]
    ]
    for each in find(data, measure="image"):
        beyond = each["bytes"]["peak_rss"] - each["bytes"]["file"] - each["bytes"]["cache"]
        case = [each["model"], f"`{each['flags']}`", str(each["tokens"])]
        table.append([*case, ratio(each), rates(each), f"{beyond / 1e6:,.0f}"])
    return table


def formats_table(data: list[Result]) -> Table:
    columns = [(phase, peer) for phase in PHASES for peer in PEERS if find(data, against=peer)]
    table = [["Format", *(f"{phase.title()} over {peer}" for phase, peer in columns)]]
    for model in models([result for result in data if result["model"].startswith(FORMATS_MODEL)]):
        cells = [find(data, model=model, measure=phase, against=peer) for phase, peer in columns]
        table.append(
            [model.removeprefix(FORMATS_MODEL), *(f"{cell[0]['ratio']:.2f}" if cell else "" for cell in cells)]
        )
    return table


TABLES: dict[str, Callable[[list[Result]], Table]] = {
    "prefill": lambda data: phase_table(data, "prefill"),
    "decode": lambda data: phase_table(data, "decode"),
    "phases": phases_table,
    "cases": cases_table,
    "memory": memory_table,
    "speculation": speculation_table,
    "transformers": transformers_table,
    "embedding": embedding_table,
    "image": image_table,
    "formats": formats_table,
}


def page_and_chart() -> tuple[str, str]:
    data, page = results.read(), PAGE.read_text("utf-8")

    def fill(place: re.Match[str]) -> str:
        head, *rows = TABLES[place[2]](find(data, processor=place[3]))
        return place[1] + "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows]) + place[4]

    processor = next(TABLE.finditer(page))[3]
    shapes = find(of_shapes(data), processor=processor, against="llama.cpp")
    bars = [
        (model, [find(shapes, model=model, measure=phase)[0]["ratio"] for phase in PHASES]) for model in models(shapes)
    ]
    return TABLE.sub(fill, page), draw(processor, bars)


if __name__ == "__main__":
    for path, content in zip((PAGE, CHART), page_and_chart(), strict=True):
        path.write_text(content, "utf-8")
