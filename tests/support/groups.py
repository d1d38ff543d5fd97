"""Five sites with three tasks between them. The sentences are model-written."""

import json

COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}

RECIPE = """
rounds = 2

[data]
validation = 0.25

[groups.colours.data]
path = "colours.jsonl"
partition = { sites = 2 }
[groups.colours.task]
kind = "classification"
text = "thing"
label = "colour"

[groups.answers.data]
path = "squad.jsonl"
[groups.answers.task]
kind = "extractive-qa"

[groups.questions.data]
sites = { east = "squad.jsonl", west = "more.jsonl" }
[groups.questions.task]
kind = "seq2seq"
prompt = ["answers", "context"]
answer = "question"
max_new_tokens = 6

[model]
name = MODEL

[local]
lr = 0.003
batch_size = 4
steps = 2
"""


def squad(numbers):
    return [
        {
            "question": f"{thing}?",
            "context": f"{number} {thing} is {colour}.",
            "answers": {"text": [colour], "answer_start": [len(f"{number} {thing} is ")]},
        }
        for number in numbers
        for thing, colour in COLOURS.items()
    ]


def write_groups(folder, model):
    """The path of a short recipe for a model's folder, beside its data."""
    folder.mkdir(exist_ok=True)
    things = [{"thing": f"{k} {n}", "colour": v} for n in range(8) for k, v in COLOURS.items()]
    files = {"colours": things, "squad": squad(range(3)), "more": squad(range(3, 7))}
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "recipe.toml").write_text(RECIPE.replace("MODEL", json.dumps(str(model))))
    return folder / "recipe.toml"
