"""What do a quantised base and lower ranks cost a chat model? On Dolly, by category.

    python benchmarks/large_bases.py dolly.jsonl OUT plain|nf4|int8|ranks [--rounds N] [--lr RATE]

The data is databricks-dolly-15k (CC BY-SA 3.0, Databricks, Inc.). Three sites train rank-8 LoRA on
SmolLM2-135M-Instruct. In the form "ranks" they have ranks 2, 4 and 8, and each also trains alone.
The script prints the perplexity on rows that no site has, and the memory of the process.
"""

import argparse
import json
import math
import resource
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.rounds.coordinator import no_progress
from potluck.simulation.baselines.training import BaselineTrainer
from potluck.simulation.placement import ResourceRequest
from potluck.simulation.population import read_population
from potluck.simulation.run import prepare_simulation, simulate

SITES = {
    "questions": ["open_qa", "general_qa"],
    "reading": ["closed_qa", "information_extraction", "summarization"],
    "lists": ["brainstorming", "classification", "creative_writing"],
}
RANKS = {"questions": 2, "reading": 4, "lists": 8}
TEST_ROWS, STEPS, BATCH_SIZE = 64, 3, 4


def divide(dolly: Path, folder: Path, site_rows: int) -> None:
    lines = dolly.read_bytes().splitlines(keepends=True)
    (folder / "test.jsonl").write_bytes(b"".join(lines[:TEST_ROWS]))
    for site, categories in SITES.items():
        own = [line for line in lines[TEST_ROWS:] if json.loads(line)["category"] in categories]
        (folder / f"{site}.jsonl").write_bytes(b"".join(own[:site_rows]))


def perplexity_in_peft(adapter: Path, samples: list[dict]) -> float:
    """Score the adapter on the base model's own weights, with only transformers and PEFT."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    base = AutoModelForCausalLM.from_pretrained(
        config["base_model_name_or_path"], revision=config["revision"], dtype="auto"
    )
    model, total, tokens = PeftModel.from_pretrained(base, adapter), 0.0, 0
    for sample in samples:
        ids, trained = torch.tensor([sample["ids"]]), torch.tensor([sample["trained"]])
        with torch.no_grad():
            loss = model(input_ids=ids, labels=ids.masked_fill(~trained, -100)).loss.item()
        total, tokens = total + loss * int(trained.sum()), tokens + int(trained.sum())
    return math.exp(total / tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("form", choices=["plain", "nf4", "int8", "ranks"])
    parser.add_argument("--rounds", type=int, default=4, help="a site gets 12 rows for each round")
    parser.add_argument("--lr", type=float, help="the learning rate, if not the default")
    options = parser.parse_args()
    folder, form = options.out / options.form, options.form
    folder.mkdir(parents=True, exist_ok=True)
    divide(options.dolly, folder, options.rounds * STEPS * BATCH_SIZE)
    model = {"lora": {"rank": 8} | ({"site_ranks": RANKS} if form == "ranks" else {})}
    rate = {"lr": options.lr} if options.lr else {}
    tables = {
        "rounds": options.rounds,
        "threads": 1,
        "data": {"sites": {s: f"{s}.jsonl" for s in SITES}, "test": "test.jsonl", "validation": 0},
        "task": {
            "kind": "chat",
            "prompt": ["context", "instruction"],
            "answer": "response",
            "max_length": 128,
        },
        "model": model | ({"quantize": form} if form in ("nf4", "int8") else {}),
        "local": {"batch_size": BATCH_SIZE, "steps": STEPS} | rate,
        "evaluate": {"rounds": []},
    }
    recipe, run = parse_recipe(tables, folder), folder / "run"
    summary = simulate(recipe, read_population(recipe), run, workers=1, report=False).values
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"perplexity: {summary['metrics']['perplexity']:.3f}")
    print(f"peak memory: {peak / 1e6:.0f} MB\nbytes sent by sites: {summary['bytes_up']:,}")
    print(f"CPU seconds: {time.process_time():.0f}", flush=True)

    states = run / "checkpoints"
    plan, runtime = prepare_simulation(recipe, read_population(recipe), states / "sites")
    weights = sum(p.nbytes for p in runtime.trainer.replica.model.parameters())
    print(f"weights: {weights / 1e6:.0f} MB")
    if form == "ranks":
        baselines = BaselineTrainer(plan, runtime, states, ResourceRequest(1), no_progress)
        print(f"mean of the sites alone: {baselines.alone()['pooled']['perplexity']:.3f}")
    elif form != "plain":
        (test,) = (own.examples["test"] for own in runtime.sites.values() if "test" in own.examples)
        print(f"in plain PEFT: {perplexity_in_peft(run / 'model', test.samples.to_pylist()):.3f}")


if __name__ == "__main__":
    main()
