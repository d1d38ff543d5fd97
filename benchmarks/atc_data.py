"""Write the four tasks of benchmarks/atc.py, and a BERT-tiny with a small vocabulary for them.

Banking77's messages make three tasks, and no message is a training row in two of them:

- `north` and `south` send the messages of the same 24 intents to the same six teams. Each has its
  own random table of which team gets which intent, so their labels conflict.
- `names` writes out the name of a message's intent, for 12 other intents.

`requests` gives a request from Dolly one of its eight categories.
"""

import csv
import json
import random
from collections import Counter
from itertools import product
from pathlib import Path

from transformers import AutoModelForPreTraining, AutoTokenizer

MODEL = "google/bert_uncased_L-2_H-128_A-2"
VOCABULARY = 3000
TEAMS = 6
SITES = 3
HELD_OUT = {"validation": 300, "test": 500}

Row = tuple[str, str]
"""A text and its label."""


def write_tasks(folder: Path, out: Path) -> None:
    """Write each task's rows into `out/TASK`, the model as `out/model`, and `out/public.csv`.

    The public text is the messages of the intents that no task uses.
    """
    rng = random.Random(0)
    messages = {}
    for name in ("train", "test"):
        with (folder / "banking77" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            messages |= {row["text"]: row["category"] for row in csv.DictReader(file)}
    intents = rng.sample(sorted(set(messages.values())), 36)
    with (folder / "dolly" / "dolly.jsonl").open(encoding="utf-8") as file:
        requests = {row["instruction"]: row["category"] for row in map(json.loads, file)}

    tasks = {"requests": split(list(requests.items()), rng)}
    named = [(text, words(intent)) for text, intent in messages.items() if intent in intents[24:]]
    tasks["names"] = split(named, rng)
    routed = split([row for row in messages.items() if row[1] in intents[:24]], rng)
    for half, task in enumerate(("north", "south")):
        team = {
            intent: f"team {n % TEAMS}" for n, intent in enumerate(rng.sample(intents[:24], 24))
        }
        own = routed | {"train": routed["train"][half::2]}
        tasks[task] = {name: [(text, team[i]) for text, i in rows] for name, rows in own.items()}

    for task, splits in tasks.items():
        (out / task).mkdir(parents=True, exist_ok=True)
        write_rows(splits["train"], out / task / "train.csv")
        for name, site in product(HELD_OUT, range(SITES)):
            write_rows(splits[name][site::SITES], out / task / f"{name}-{site + 1}.csv")
    write_rows([row for row in messages.items() if row[1] not in intents], out / "public.csv")
    write_model([" ".join(row) for own in tasks.values() for row in own["train"]], out / "model")


def write_rows(rows: list[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def words(intent: str) -> str:
    return intent.lower().replace("_", " ").rstrip("?")


def split(rows: list[Row], rng: random.Random) -> dict[str, list[Row]]:
    rng.shuffle(rows)
    return {name: [rows.pop() for _ in range(n)] for name, n in HELD_OUT.items()} | {"train": rows}


def write_model(texts: list[str], out: Path) -> None:
    """Save the model with only the tokens that are commonest in `texts`, and with ASCII's.

    Nine tenths of the whole model are its token embeddings, so this one trains far faster.
    """
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    vocabulary = tokenizer.get_vocab()
    counts = Counter(token for text in texts for token in tokenizer.tokenize(text))
    letters = [t for t in vocabulary if t.isascii() and len(t.removeprefix("##")) == 1]
    wanted = [*tokenizer.all_special_tokens, *letters, *(t for t, _ in counts.most_common())]
    kept = sorted(list(dict.fromkeys(wanted))[:VOCABULARY], key=vocabulary.get)
    model = AutoModelForPreTraining.from_pretrained(MODEL)
    rows, size = [vocabulary[token] for token in kept], model.config.vocab_size
    weights = {name: t[rows] if len(t) == size else t for name, t in model.state_dict().items()}
    model.config.vocab_size = len(kept)
    small = AutoModelForPreTraining.from_config(model.config)
    small.load_state_dict(weights)
    small.save_pretrained(out)
    type(tokenizer)(vocab={token: n for n, token in enumerate(kept)}).save_pretrained(out)
