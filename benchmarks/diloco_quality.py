"""DiLoCo against synchronising at every step, on examples/shakespeare.toml with equal tokens.

Usage: python benchmarks/diloco_quality.py INPUT.TXT --out FOLDER [--arm NAME]... [--seed 0]

The last tenth of the text validates. A finished arm is not trained again, so arms can run side by
side, and a last command without --arm prints the table and draws FOLDER/diloco.svg.
"""

import argparse
import json
import math
import runpy
from itertools import accumulate
from pathlib import Path

import potluck
from potluck.engine.rounds.journal import read_journal

EXAMPLES = Path(__file__).parents[1] / "examples"
SITES, BATCH, STEPS = 4, 8, 32
SYNCHRONOUS = "every step"
ARMS = {
    # Averaging four sites' gradients at every step is one AdamW on four times the batch.
    SYNCHRONOUS: {
        "data": {"partition": {"sites": 1}},
        "local": {"batch_size": SITES * BATCH},
        "strategy": {"lr": 1, "momentum": 0},
        "compression": None,
    },
    "the paper's outer step": {"strategy": {"lr": 0.7, "momentum": 0.9}},
    "diloco, int2": {},
}
COLOURS = ["#8c96a0", "#2b6cb0", "#d9622b"]


def prepare(text, folder):
    folder.mkdir(parents=True)
    cut = len(text) * 9 // 10
    (folder / "input.txt").write_text(text[:cut])
    (folder / "validation.txt").write_text(text[cut:])
    runpy.run_path(str(EXAMPLES / "tiny_gpt.py"))["write"](folder / "tiny-gpt")


def train(folder, out, settings):
    data = {"root": str(folder), "validation": "validation.txt"} | settings.get("data", {})
    settings = {"device": "cpu", "precision": "fp32", "workers": 1} | settings | {"data": data}
    return potluck.run(EXAMPLES / "shakespeare.toml", out=out, **settings).summary


def curve(out, bytes_a_round=None):
    """The bytes sent so far, up and down, and the validation loss, at each evaluation."""
    rounds = [line["record"] for line in read_journal(out / "checkpoints" / "rounds.jsonl")[0]]
    each = (bytes_a_round or r["bytes_up"] + r["bytes_down"] for r in rounds if r["round"])
    sent = list(accumulate(each, initial=0))
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    wanted = {"site": None, "split": "validation", "metric": "loss"}.items()
    return [(sent[r["round"]], r["value"]) for r in records if wanted <= r.items() and r["round"]]


def draw(curves):
    sizes, losses = zip(*(point for points in curves.values() for point in points), strict=True)
    first, last = math.floor(math.log10(min(sizes))), math.ceil(math.log10(max(sizes)))
    low, high = math.floor(10 * min(losses)), math.ceil(10 * max(losses))

    def x(size):
        return round(60 + 560 * (math.log10(size) - first) / (last - first))

    def y(loss):
        return round(270 - 220 * (10 * loss - low) / (high - low))

    def label(x, y, words, anchor="middle", colour="black"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    shapes = [label(10, 20, "Validation loss against bytes sent, up and down", "start")]
    for power in range(first, last + 1):
        unit = ["B", "kB", "MB", "GB", "TB"][power // 3]
        shapes.append(label(x(10**power), 290, f"{10 ** (power % 3)} {unit}"))
    for tenth in range(low, high + 1):
        shapes.append(f'<path d="M60 {y(tenth / 10)}h560" stroke="#e4e7ea"/>')
        shapes.append(label(52, y(tenth / 10) + 4, tenth / 10, "end"))
    for line, ((name, points), colour) in enumerate(zip(curves.items(), COLOURS, strict=True)):
        path = " ".join(f"{x(size)},{y(loss)}" for size, loss in points)
        shapes.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(label(620, 72 + 31 * line, name, "end", colour))
    start = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="660" height="305" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([start, *shapes, "</svg>\n"])


def compare(data, folders, out):
    one_step = {"rounds": 1, "local": {"steps": 1}, "compression": None}
    exchange = train(data, out / "one step", one_step)
    every_step = STEPS * (exchange["bytes_up"] + exchange["bytes_down"])
    curves = {arm: curve(folders[arm], every_step * (arm == SYNCHRONOUS)) for arm in ARMS}
    most, best = curves[SYNCHRONOUS][-1]
    for arm, (*_, (size, loss)) in curves.items():
        sent = f"{size / 1e6:,.1f} MB ({most / size:.0f} times fewer)"
        print(f"{arm}: loss {loss:.4f} ({loss / best - 1:+.1%}), {sent}")
    (out / "diloco.svg").write_text(draw(curves))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--arm", action="append", choices=ARMS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--change", type=json.loads, default={}, help="other settings, as JSON")
    options = parser.parse_args()
    if not (data := options.out / "data").exists():
        prepare(options.text.read_text(), data)
    folders = {arm: options.out / arm for arm in ARMS}
    for arm in options.arm or ARMS:
        settings = ARMS[arm] | {"seed": options.seed}
        for name, value in options.change.items():
            settings[name] = (
                (settings.get(name) or {}) | value if isinstance(value, dict) else value
            )
        print(f"{arm}: {train(data, folders[arm], settings)['metrics']}", flush=True)
    if not options.arm:
        compare(data, folders, options.out)


if __name__ == "__main__":
    main()
