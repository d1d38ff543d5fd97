"""How much does quantising alone raise a chat model's perplexity, before any training?

    python benchmarks/quantization_error.py dolly.jsonl

The data is databricks-dolly-15k (CC BY-SA 3.0, Databricks, Inc.). The script scores
SmolLM2-135M-Instruct on the answers of 12 short rows, with only transformers and bitsandbytes. It
also quantises only the attention layers, and only the feed-forward layers. Last, it adds back to
each layer the best rank-8 approximation of its rounding error, as a LoftQ start would.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from potluck.models.huggingface.adapters import import_bitsandbytes
from potluck.models.huggingface.pretrained import DEFAULT_CHAT_MODEL


def corrected(rounded: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Return rounded weights plus the best rank-8 approximation of their error."""
    left, sizes, right = torch.svd_lowrank((exact - rounded).float(), q=24, niter=4)
    return (rounded + left[:, :8] * sizes[:8] @ right[:, :8].T).to(rounded.dtype)


def main() -> None:
    torch.manual_seed(0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path)
    rows = map(json.loads, parser.parse_args().dolly.read_bytes().splitlines()[-200:])
    tokenizer, samples = AutoTokenizer.from_pretrained(DEFAULT_CHAT_MODEL), []
    for row in [row for row in rows if not row["context"]][:12]:
        asked = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["response"]).input_ids[:64]
        samples.append((prompt + answer, [-100] * len(prompt) + answer, len(answer)))

    bnb = import_bitsandbytes().functional
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_CHAT_MODEL).requires_grad_(False)
    weights = {name: p for name, p in model.named_parameters() if "_proj" in name}
    plain = {name: p.data for name, p in weights.items()}
    nf4 = {
        name: bnb.dequantize_4bit(*bnb.quantize_4bit(p, quant_type="nf4", compress_statistics=True))
        for name, p in plain.items()
    }
    forms = {
        "none": {},
        "attention": {name: w for name, w in nf4.items() if "self_attn" in name},
        "feed-forward": {name: w for name, w in nf4.items() if "mlp" in name},
        "all": nf4,
        "all, with a LoftQ start": {name: corrected(w, plain[name]) for name, w in nf4.items()},
    }
    for label, changed in forms.items():
        for name, weight in weights.items():
            weight.data = changed.get(name, plain[name])
        loss = sum(
            model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * count
            for ids, labels, count in samples
        )
        perplexity = math.exp(loss / sum(count for *_, count in samples))
        print(f"layers in NF4: {label}, perplexity {perplexity:.2f}", flush=True)


if __name__ == "__main__":
    main()
