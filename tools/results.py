"""docs/benchmarks.jsonl: the current benchmark results, one on each line. speed_report.py draws the docs from it."""

import json
import statistics
from pathlib import Path
from typing import Any

FILE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.jsonl"
# A new result replaces the one that agrees with it in these fields.
IDENTITY = ("processor", "model", "measure", "flags", "against")

Result = dict[str, Any]


def compare(ours: list[float], theirs: list[float]) -> Result:
    """Summarizes rates that were measured in pairs."""
    ratios = sorted(mine / other for mine, other in zip(ours, theirs, strict=True))
    return {
        "ratio": round(statistics.median(ratios), 2),
        "range": [round(ratios[0], 2), round(ratios[-1], 2)],
        "rates": [round(statistics.median(rates), 1) for rates in (ours, theirs)],
        "pairs": len(ratios),
    }


def read() -> list[Result]:
    return [json.loads(line) for line in FILE.read_text("utf-8").splitlines()]


def report(result: Result, processor: str | None) -> None:
    """Prints a result, and with a processor's name also records it."""
    print(json.dumps(result), flush=True)
    if processor is None:
        return
    results = {tuple(map(each.get, IDENTITY)): each for each in [*read(), {"processor": processor} | result]}
    partial = FILE.with_suffix(".partial")
    partial.write_text("".join(json.dumps(each) + "\n" for each in results.values()), "utf-8")
    partial.replace(FILE)
