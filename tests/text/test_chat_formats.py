"""Each format of conversations, from a file through `init`'s guess to the trained tokens."""

import json
from pathlib import Path

import pytest
import transformers
from support import runs
from tasks.harness import rows
from text.tiny import prepared, shown

import potluck
from potluck.cli.init_text import guess_text_task
from potluck.core.errors import InputError
from potluck.data.chat_formats import MessageReader, holds_messages
from potluck.data.fingerprints import table_fingerprint
from potluck.data.readers import ReadSettings, read_rows
from potluck.engine.recipes.parsing import parse_recipe
from potluck.tasks.text.chat import Chat


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": arguments}}


def shared(who, value):
    return {"from": who, "value": value}


Q = "What colour is box 7?"
ASK, GOOD, BAD = said("user", Q), said("assistant", "It is blue."), said("assistant", "No idea.")
CHAT = [said("user", "Hello"), said("assistant", "Hi there.")]
TOOL = {"name": "look_up", "description": "Find a box.", "parameters": {"type": "object"}}
TOOL["parameters"]["properties"] = {"box": {"type": "integer", "description": "Its number."}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = said("assistant", "", tool_calls=[call({"box": 7})])
RESULT = said("tool", "azure", tool_call_id="c1")
THOUGHT = GOOD | {"reasoning_content": "Let me think."}
TRANSCRIPT = f"\n\nHuman: {Q}\n\nAssistant:"
BLUE = [ASK, GOOD], ["It is blue."]

# A file's row, the messages that it means, and the parts that are trained.
FORMATS = {
    "openai": ({"messages": [*CHAT, ASK, GOOD]}, [*CHAT, ASK, GOOD], ["Hi there.", "It is blue."]),
    "parts": ({"messages": [said("user", [{"type": "text", "text": Q}]), GOOD]}, *BLUE),
    "weights": (
        {
            "messages": [
                ASK,
                BAD | {"weight": 0},
                ASK,
                GOOD | {"weight": 1},
                ASK,
                BAD | {"weight": 0},
            ]
        },
        [ASK, BAD, ASK, GOOD],
        ["It is blue."],
    ),
    "labelled": ({"messages": [ASK, GOOD], "label": True}, *BLUE),
    "trl": ({"prompt": Q, "completion": " It is blue."}, *BLUE),
    "trl-conversational": (
        {"prompt": [*CHAT, ASK], "completion": [GOOD]},
        [*CHAT, ASK, GOOD],
        ["It is blue."],
    ),
    "sharegpt": ({"conversations": [shared("human", Q), shared("gpt", "It is blue.")]}, *BLUE),
    "alpaca": (
        {"instruction": Q, "input": "", "output": "It is blue.", "system": "Be brief."}
        | {"history": [["Hello", "Hi there."]]},
        [said("system", "Be brief."), *CHAT, ASK, GOOD],
        ["Hi there.", "It is blue."],
    ),
    "pair": ({"prompt": Q, "chosen": "It is blue.", "rejected": "No idea."}, *BLUE),
    "pair-implicit": ({"chosen": f"{Q} It is blue.", "rejected": f"{Q} No idea."}, *BLUE),
    "pair-conversational": ({"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}, *BLUE),
    "pair-whole": ({"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, *BLUE),
    "pair-repeated": ({"prompt": Q, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, *BLUE),
    "pair-transcript": (
        {"chosen": f"{TRANSCRIPT} It is blue.", "rejected": f"{TRANSCRIPT} No idea."},
        *BLUE,
    ),
    "pair-sharegpt": (
        {
            "conversations": [
                shared("human", "Hello"),
                shared("gpt", "Hi there."),
                shared("human", Q),
            ]
        }
        | {"chosen": shared("gpt", "It is blue."), "rejected": shared("gpt", "No idea.")},
        [*CHAT, ASK, GOOD],
        ["It is blue."],
    ),
    "tools": (
        {"messages": [ASK, said("assistant", None, tool_calls=[call('{"box":7}')]), RESULT, GOOD]}
        | {"tools": TOOLS},
        [ASK, CALL, RESULT, GOOD],
        ["look_up", "It is blue."],
    ),
    "tools-sharegpt": (
        {
            "conversations": [
                shared("human", Q),
                shared("function_call", '{"name": "look_up", "arguments": {"box": 7}}'),
                shared("observation", "azure"),
                shared("gpt", "It is blue."),
            ],
            "tools": json.dumps([TOOL]),
        },
        [ASK, CALL, RESULT, GOOD],
        ["look_up", "It is blue."],
    ),
    "reasoning": ({"messages": [ASK, THOUGHT]}, [ASK, THOUGHT], ["Let me think.", "It is blue."]),
}
PARTS = [Q, "Hello", "Hi there.", "Be brief.", "No idea.", "It is blue.", "Let me think."]
PARTS += ["look_up", "azure", "Find a box."]


def load(folder, records, model, **settings):
    """Guess the task for a file of these records, and tokenise the rows that it can use."""
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = guess_text_task(read_rows("rows.jsonl", folder, ReadSettings()), {}) | settings
    parsed = parse_recipe({"task": task}, Path()).task
    verbatim = ReadSettings(verbatim=parsed.task_traits().verbatim_columns)
    found = read_rows("rows.jsonl", folder, verbatim)
    recipe = parse_recipe({"task": task, "model": {"name": model}}, Path())
    objective = parsed.objective({}, recipe.model, Path())
    return objective, list(objective.samples(found.take(parsed.usable(found).nonzero()[0])))


def trained_text(objective, samples, ids="ids", mask="trained"):
    tokens = (t for s in samples for t, on in zip(s[ids], s[mask], strict=True) if on)
    return objective.tokenizer.decode(list(tokens))


def check_format(name, folder, model, **settings):
    record, messages, wanted = FORMATS[name]
    objective, samples = load(folder, [record], model, **settings)
    tools = TOOLS if "tools" in record else None
    for side, conversation in [("", messages), ("rejected_", [*messages[:-1], BAD])]:
        if ids := list(samples[0].get(f"{side}ids", [])):
            whole = objective.tokenizer.apply_chat_template(conversation, tools)["input_ids"]
            assert ids == whole[: len(ids)]
            assert objective.tokenizer.decode(whole[len(ids) :]).strip() == ""
    trained = trained_text(objective, samples)
    assert {p: trained.count(p) for p in PARTS if p in trained} == dict.fromkeys(wanted, 1)
    end = objective.tokenizer.decode(objective.chat_encoder.end_of_turn)
    if name.startswith("pair"):
        assert (
            trained_text(objective, samples, "rejected_ids", "rejected_trained") == "No idea." + end
        )
    if name.startswith(("tools", "reasoning")):
        assert "assistant" not in trained
    else:
        assert trained == "".join(part + end for part in wanted)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_trains_its_wanted_answers(name, tiny, tmp_path):
    check_format(name, tmp_path, tiny("llama"), markers={})


@pytest.mark.download
@pytest.mark.parametrize(
    ("model", "lacks"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ("tools", "reasoning")),
        ("HuggingFaceTB/SmolLM3-3B", ("tools", "reasoning")),
        ("ibm-granite/granite-4.0-350m", ("reasoning",)),
    ],
)
def test_each_format_on_a_real_template(model, lacks, tmp_path, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)  # once, as a large one is slow
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    for name in FORMATS:
        if name.startswith(lacks):
            with pytest.raises(InputError, match="template leaves out"):
                check_format(name, tmp_path, model)
        else:
            check_format(name, tmp_path, model)


@pytest.mark.parametrize("name", ["tools", "reasoning"])
def test_what_a_template_cannot_write_is_refused(name, tiny, tmp_path):
    with pytest.raises(InputError, match=r"template leaves out.*task\.markers"):
        check_format(name, tmp_path, tiny("llama"))


def test_reasoning_that_a_template_drops_from_earlier_turns_gets_its_own_sample(tiny, tmp_path):
    transformers.AutoConfig.from_pretrained(tiny("llama")).save_pretrained(tmp_path / "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    thinking = "{% if loop.last %}{{ m.thinking }}{% endif %}{{ m.content"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content", thinking)
    tokenizer.save_pretrained(tmp_path / "m")
    record = {"messages": [ASK, THOUGHT, *CHAT]}
    objective, samples = load(tmp_path, [record], str(tmp_path / "m"))
    trained = [trained_text(objective, [sample]) for sample in samples]
    assert trained == ["Hi there.</s>", "Let me think.It is blue.</s>"]
    assert objective.origins(rows(messages=[record["messages"]])).tolist() == [0, 0]


def test_one_rows_tool_arguments_do_not_change_anothers(tiny, tmp_path):
    arguments = [{"a": 1, "b": None}, {"c": "x", "a": 0.5}]
    records = [{"messages": [ASK, CALL | {"tool_calls": [call(own)]}]} for own in arguments]
    objective, samples = load(tmp_path, records, tiny("llama"), markers={})
    for own, sample in zip(arguments, samples, strict=True):
        assert json.dumps(own) in trained_text(objective, [sample])


def test_a_bad_answer_is_context_at_most(tiny):
    found = rows(k=[1, 2, 3], p=[None, 1, None], q=list("abc"), a=list("XYZ"), ok=[0, 1, 0])
    task = {"kind": "chat", "prompt": "q", "answer": "a", "id": "k", "parent": "p", "label": "ok"}
    assert Chat(**task).usable(found).tolist() == [True, True, False]
    (sample,) = shown(*prepared(task | {"train_on": "everything"}, tiny("llama"), found))
    assert sample == "<s>[user:a</s>\n<s>assistant:]X</s>[\n<s>user:b</s>\n<s>assistant:Y</s>]"


@pytest.mark.parametrize(
    ("answer", "columns", "message"),
    [
        (GOOD, {"label": [False]}, "task.label"),
        (CALL, {"tools": [TOOLS]}, "task.tools"),
        (GOOD | {"weight": 0.5}, {}, "weight 0.5"),
        (GOOD | {"loss_mask": [1]}, {}, "field 'loss_mask'"),
        (said("assistant", [{"type": "image_url"}]), {}, "part 'image_url'"),
        (CALL | {"tool_calls": [call("{box")]}, {}, "malformed tool call"),
    ],
)
def test_what_changes_the_lesson_is_refused(answer, columns, message):
    found = rows(m=[json.dumps([ASK, answer])], **columns)
    with pytest.raises(InputError, match=message):
        Chat(messages="m").usable(found)
    if columns:
        assert Chat(messages="m", ignore=list(columns)).usable(found).all()


def test_answers_or_turns_in_other_columns_are_refused_and_a_coordinator_is_told_why():
    for task, columns, message in [
        (Chat(messages="m"), {"m": [[*CHAT, ASK]], "chosen": ["a"], "rejected": ["b"]}, "kind"),
        (
            Chat(prompt="q", answer="a"),
            {"q": [Q], "a": ["x"], "history": [[["a", "b"]]]},
            "history",
        ),
    ]:
        with pytest.raises(InputError, match=f"task.{message}") as refusal:
            task.usable(rows(**columns))
        assert f"task.{message}" in refusal.value.redacted


@pytest.mark.parametrize(
    "columns",
    [
        {"label": [True]},
        {"tools": [TOOLS]},
        {"history": [[{"edited": "2024-01-01"}]]},
        {"chosen": [[ASK, GOOD]], "rejected": [[ASK, BAD]]},
    ],
)
@pytest.mark.parametrize("task", [Chat(messages="m"), Chat(prompt="q", answer="a")])
def test_a_harmless_column_only_gets_a_warning(task, columns, caplog):
    assert task.usable(rows(m=[[ASK, GOOD]], q=[Q], a=["Blue."], **columns)).all()
    assert f"column {min(columns)!r}" in caplog.text


def test_a_run_from_before_task_ignore_resumes_as_it_began(tiny, tmp_path):
    calls = [call({"box": 7}), call({"lid": "red", "box": 0.5})]
    answer = THOUGHT | {"tool_calls": calls, "weight": 0, "meta": {"by": "x"}}
    records = [{"messages": [said("user", str(n)), answer], "label": n > 3} for n in range(8)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {"root": tmp_path, "path": "a.jsonl", "partition": {"sites": 2}}
    recipe = {"data": data, "model": {"name": tiny("llama")}}
    task = {"kind": "chat", "messages": "messages"}
    ignoring = task | {"ignore": ["label", "tool_calls", "weight", "reasoning_content"]}
    for name, rounds in [("whole", 3), ("old", 1)]:
        potluck.run(recipe, task=ignoring, rounds=rounds, out=tmp_path / name, workers=1)
    file = tmp_path / "old" / "checkpoints" / "run.json"
    stored = json.loads(file.read_text())
    for table in ("settings", "written"):
        del stored["identity"][table]["task"]["ignore"]
    as_before = table_fingerprint(read_rows("a.jsonl", tmp_path, ReadSettings()).table)
    stored["identity"]["data"] = {"data.path": as_before}
    file.write_text(json.dumps(stored))
    for rounds, given in [(2, task), (3, Chat(**task))]:
        potluck.run(recipe, task=given, rounds=rounds, out=tmp_path / "old", workers=1)
    assert runs.model_bytes(tmp_path / "old") == runs.model_bytes(tmp_path / "whole")


def test_a_transcript_is_read_after_a_spreadsheet_has_trimmed_it():
    found = rows(t=["Human: Hello\r\n\r\nAssistant: Hi there."], plain=["Human: a species"])
    assert (holds_messages(found, "t"), holds_messages(found, "plain")) == (True, False)
    (messages,) = MessageReader(found).messages("t")
    assert [said(message.role, message.content) for message in messages] == CHAT


def test_a_list_of_messages_that_was_cut_short_is_not_trained_as_text():
    whole = json.dumps([GOOD])
    with pytest.raises(InputError, match="'a' holds no list of messages"):
        Chat(prompt="q", answer="a").usable(rows(q=[Q, Q], a=[whole, whole[:-5]]))


def test_unused_fields_are_named(caplog):
    Chat(messages="m").usable(rows(m=[[ASK | {"mood": "x"}, GOOD]], system=["Be brief."]))
    assert "column 'system'" in caplog.text
    assert "field 'mood'" in caplog.text


def test_init_says_when_no_task_fits():
    with pytest.raises(InputError, match="no built-in task"):
        guess_text_task(rows(tokens=[["a", "b"], ["c"]], tags=[[0, 1], [0]]), {})
    with pytest.raises(InputError, match="unclear what to learn"):
        guess_text_task(rows(en=["a red box", "a blue one"], de=["ein rotes", "ein blaues"]), {})
    dolly = rows(instruction=[Q, "Why so?"], context=[None, None], response=["It is.", "It was."])
    assert guess_text_task(dolly, {})["kind"] == "chat"
