#!/usr/bin/env python3
"""Time `packwise run` with and without speculation, in turns, and print the median ratio of their rates.

    speculation_bench.py MODEL [--speculate ngram] [-n 256] [--pairs 5] [--temp 0] [--record PROCESSOR]

MODEL must be a trained chat model: random weights say nothing about the acceptance rate. The rates leave out
the prompt. Each line of output is a JSON object, which --record also writes to docs/benchmarks.jsonl.
"""

import argparse
import re
import subprocess
from pathlib import Path

import results

REWRITE = '''Rename the variable `total` to `amount` in this function, and show the whole function.

```python
def summarize_orders(orders, tax_rate):
    """Return the number of paid orders, their value with tax, and the largest one."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order["status"] != "paid":
            continue
        value = order["price"] * order["quantity"]
        if order.get("discount"):
            value -= value * order["discount"] / 100
        count += 1
        total += value
        if largest is None or value > largest[1]:
            largest = (order["id"], value)
    total = round(total * (1 + tax_rate), 2)
    return {"count": count, "value": total, "largest": largest}
```'''
TASKS = {
    "rewrite code": REWRITE,
    "rewrite prose": "Repeat this text with the spelling mistakes corrected:\n\n"
    "The harbour at the north end of the island was built in a single summer by fourty men and two horses. It has "
    "sheltered the fishing fleet ever since, although the outer wall had to be rebuilt after the great storm. Visitors "
    "can walk along the wall at low tide, and those who recieve a permit from the harbour master may climb the old "
    "light tower. From the top you can see the mainland, the two smaller islands, and on a clear day the mountains.",
    "story": "Tell a story about a lighthouse keeper who finds a map.",
    "explain": "Explain how vaccines work.",
}


def run(prompt: str, how: str, seed: int, args: argparse.Namespace) -> tuple[str, float, str]:
    """The answer, its rate, and the counts of tokens."""
    flags = ["--speculate", how, "-n", args.n, "--temp", args.temp, "--seed", seed, "-v", "--device=cpu"]
    command = [str(part) for part in [args.binary, "run", args.model, prompt, *flags]]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    report = re.search(r"wrote (\d+) at ([\d.]+) tokens/s(.*)\]", done.stderr)
    assert report, done.stderr
    return done.stdout, float(report[2]), f"{report[1]} tokens{report[3]}"


def measure(prompt: str, args: argparse.Namespace) -> results.Result:
    plain_rates, rates = [], []
    for seed in range(args.pairs):
        plain_text, plain_rate, _ = run(prompt, "off", seed, args)
        text, rate, counts = run(prompt, args.speculate, seed, args)
        assert text == plain_text, "speculation changed the answer"
        plain_rates.append(plain_rate)
        rates.append(rate)
    return results.compare(rates, plain_rates) | {"last_run": counts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("-n", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--binary", default=Path(__file__).resolve().parents[1] / "target" / "release" / "packwise")
    parser.add_argument("--record", metavar="PROCESSOR")
    arguments = parser.parse_args()
    flags = f"--speculate {Path(arguments.speculate).stem} --temp {arguments.temp:g}"
    for name, task in TASKS.items():
        case = {"model": Path(arguments.model).stem, "flags": flags, "measure": name, "against": "--speculate off"}
        results.report(case | measure(task, arguments), arguments.record)
