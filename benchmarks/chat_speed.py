"""Time one pass of LoRA fine-tuning: Potluck, padded batches with full logits, and TRL.

    python benchmarks/chat_speed.py dolly.jsonl {potluck,padded,trl} [--precision bf16] [--trl JSON]

SmolLM2-135M-Instruct with rank 8 on all linear layers, on the first 32 rows of
databricks-dolly-15k (CC BY-SA 3.0, Databricks, Inc.), in batches of 8 of at most 512 tokens. All
get the same tokens and labels. It prints the seconds of training, the process's peak memory and
the mean loss. TRL is no dependency: install it to try it, and pass SFTConfig's keys with --trl.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.sites.splits import read_source
from potluck.models.huggingface.padding import pad_rows, padded_inputs
from potluck.training.devices import Compute, keep_freed_memory
from potluck.training.replica import Replica
from potluck.training.trainer import FitHooks, Trainer

ROWS, BATCH = 32, 8
RECIPE = {
    "task": {"kind": "chat", "prompt": ["instruction", "context"], "answer": "response"},
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 8}},
}


def potluck(recipe, objective, examples, options):
    keep_freed_memory()
    replica = Replica(objective, recipe.seed)
    trainer = Trainer(objective, replica, Compute.choose("cpu", options.precision), recipe.local, 1)
    order, weights = list(torch.arange(ROWS).split(BATCH)), replica.read()
    return lambda: trainer.fit(weights, examples, order, 1, FitHooks()).loss


def padded(recipe, objective, examples, options):
    model = model_for(recipe, objective, options).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, recipe.local.lr, weight_decay=0)

    def train():
        total = 0.0
        for batch in map(examples.batch, torch.arange(ROWS).split(BATCH)):
            inputs = padded_inputs(batch.inputs["ids"], objective.tokenizer.pad_token_id)
            labels = inputs["input_ids"].where(pad_rows(batch.inputs["trained"], False), -100)
            with Compute.choose("cpu", options.precision).autocast():
                loss = model(**inputs, labels=labels, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, recipe.local.clip)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * batch.weight
        return total / examples.total("weight")

    return train


def trl(recipe, objective, examples, options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    keep_freed_memory()
    samples = examples.samples.to_pydict()
    labels = list(map(np.where, samples["trained"], samples["ids"], [-100] * ROWS))
    settings = {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 1,
        "learning_rate": recipe.local.lr,
        "lr_scheduler_type": "constant",
        "max_length": 512,
        "use_cpu": True,
        "bf16": options.precision == "bf16",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = SFTTrainer(
        model_for(recipe, objective, options),
        SFTConfig(**settings | json.loads(options.trl)),
        train_dataset=Dataset.from_dict({"input_ids": samples["ids"], "labels": labels}),
        processing_class=objective.tokenizer,
    )
    return lambda: trainer.train().training_loss


def model_for(recipe, objective, options):
    """The same adapters, on a frozen base that is stored in the chosen precision."""
    model = Replica(objective, recipe.seed).model
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.to(
                {"bf16": torch.bfloat16}.get(options.precision, torch.float32)
            )
    return model


def main():
    forms = {form.__name__: form for form in (potluck, padded, trl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly")
    parser.add_argument("form", choices=forms)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trl", default="{}")
    options = parser.parse_args()

    recipe = parse_recipe(RECIPE, Path())
    objective = recipe.task.objective({}, recipe.model, Path())
    rows = read_source(options.dolly, recipe.data, recipe.task.task_traits())
    examples = objective.encode(rows.take(np.arange(ROWS)))
    train = forms[options.form](recipe, objective, examples, options)
    started, used = time.perf_counter(), time.process_time()
    loss = train()
    seconds, used = time.perf_counter() - started, time.process_time() - used
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{options.form} {options.precision}: {seconds:.1f} s ({used:.1f} of CPU), "
        f"{gigabytes:.2f} GB, loss {loss:.5f}, {examples.lengths().sum()} tokens, "
        f"{torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    main()
