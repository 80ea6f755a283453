"""Tokens and masks are those that `transformers` gives for the whole conversation."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from coda_jax.models.data.errors import InputError
from tests.data.helpers import chat, counted_texts, documents, load, write, write_records
from tests.data.tokenizers import STYLES, make_tokenizer, marked_template, stock_template

CHATS = [
    chat("Where is the mill?", "There, by the river."),
    chat("Say: the mill", "the mill", "the mill", "the mill", system="Repeat: the mill"),
    chat("  Zoë?\n", "\n日本語 🙂  ", "And?", "", "Well?", "assistant"),
    chat("One?", "<think>\nCount.\n</think>\n\nOne.", "Two?", "<think>\nOn.\n</think>\n\nTwo."),
    chat("Open?", "Yes.", "Thanks."),
]
TOOLS = [{"type": "function", "function": {"name": "level", "description": "Of the river."}}]


def call(**arguments):
    return {"type": "function", "function": {"name": "level", "arguments": arguments}}


WITH_TOOLS = [
    {"role": "user", "content": "Will the wheel turn?"},
    {"role": "assistant", "content": "", "tool_calls": [call(place="weir")]},
    {"role": "tool", "content": "2 m"},
    {"role": "assistant", "content": "", "tool_calls": [call(day=3)]},
    {"role": "tool", "content": "1 m"},
    {"role": "assistant", "content": "It will."},
]


def reference(folder, template, records):
    auto = AutoTokenizer.from_pretrained(folder)
    encoded = [
        auto.apply_chat_template(
            record["messages"],
            tools=record.get("tools"),
            chat_template=template,
            return_assistant_tokens_mask=True,
        )
        for record in records
    ]
    return [(each["input_ids"], list(map(bool, each["assistant_masks"]))) for each in encoded]


def load_chats(tmp_path, *chats, **options):
    records = [each if isinstance(each, dict) else {"messages": each} for each in chats]
    return load(write_records(tmp_path / "chats.jsonl", records), **options)


@pytest.mark.parametrize("style", STYLES)
def test_a_stock_template_gives_the_mask_of_the_marked_one(tmp_path, folders, style):
    quoted = AutoTokenizer.from_pretrained(folders[style]).apply_chat_template(
        chat("a", "b"), tokenize=False
    )
    records = [{"messages": each} for each in [*CHATS, chat(quoted, quoted, quoted, "End.")]]
    if style in ("llama3", "qwen3", "mistral"):
        records.append({"messages": WITH_TOOLS, "tools": TOOLS})
    assert "generation %" not in stock_template(style)
    expected = reference(folders[style], marked_template(style), records)
    assert documents(load_chats(tmp_path, *records, tokenizer=folders[style]).store) == expected

    marked = str(write(tmp_path / "marked.jinja", marked_template(style)))
    loaded = load_chats(tmp_path, *records, tokenizer=folders[style], chat_template=marked)
    assert documents(loaded.store) == expected


FRAGMENTS = ["the", " ", "\n", "assistant", "model\n", "é", "<think>", "</think>"]
FRAGMENTS += [token for _, end, others in STYLES.values() for token in (end, *others.split())]
CONTENT = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)


@settings(deadline=None, derandomize=True, max_examples=30, database=None)
@given(
    style=st.sampled_from(sorted(STYLES)),
    chats=st.lists(st.lists(CONTENT, min_size=2, max_size=6), min_size=4, max_size=8),
)
def test_random_conversations(tmp_path_factory, folders, style, chats):
    records = [{"messages": chat(first, second + ".", *rest)} for first, second, *rest in chats]
    loaded = load_chats(tmp_path_factory.mktemp("chats"), *records, tokenizer=folders[style])
    assert documents(loaded.store) == reference(folders[style], marked_template(style), records)


def test_only_the_answer_and_its_end_count(tmp_path, folders):
    loaded = load_chats(tmp_path, CHATS[1], tokenizer=folders["gemma3"])
    assert counted_texts(loaded) == [["the mill<end_of_turn>"] * 2]
    assert "turns end with <end_of_turn>" in loaded.said
    everything = load_chats(tmp_path, CHATS[1], tokenizer=folders["gemma3"], train_on="all")
    ((tokens, counted),) = documents(everything.store)
    assert tokens == documents(loaded.store)[0][0] and all(counted)
    assert everything.store.summary.stops == loaded.store.summary.stops


def test_reasoning_is_as_the_template_has_it(tmp_path, folders):
    unthinking = {"messages": CHATS[0], "chat_template_kwargs": {"enable_thinking": False}}
    assert counted_texts(
        load_chats(tmp_path, CHATS[3], unthinking, tokenizer=folders["qwen3"])
    ) == [
        ["One.<|im_end|>", "<think>\nOn.\n</think>\n\nTwo.<|im_end|>"],
        ["There, by the river.<|im_end|>"],  # The empty thought is part of the prompt.
    ]


@pytest.mark.parametrize("template", [stock_template, marked_template])
def test_earlier_answers_can_be_left_out(tmp_path, folders, template):
    messages = chat("a", "b", "c", "d")
    weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    name = str(write(tmp_path / "a.jinja", template("smollm2")))
    for record in (weighted, {"prompt": messages[:3], "completion": messages[3:]}):
        loaded = load_chats(tmp_path, record, tokenizer=folders["smollm2"], chat_template=name)
        assert counted_texts(loaded) == [["d<|im_end|>"]]


def test_an_end_of_turn_outside_the_marks_counts(tmp_path, folders):
    source = marked_template("smollm2").replace(
        " + '<|im_end|>' }}{% endgeneration %}", " }}{% endgeneration %}<|im_end|>"
    )
    assert source != marked_template("smollm2")
    name = str(write(tmp_path / "a.jinja", source))
    loaded = load_chats(tmp_path, chat("a", "b"), tokenizer=folders["smollm2"], chat_template=name)
    assert counted_texts(loaded) == [["b<|im_end|>"]]


LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
ODD_TEMPLATES = {
    "ignores the request for a prompt": LOOP % "<{{ m.role }}>{{ m.content }}{{ eos_token }}",
    "always prompts": LOOP % "<{{ m.role }}>{{ m.content }}{{ eos_token }}" + "<assistant>",
    "prompts for a thought": LOOP % "<{{ m.role }}>{{ m.content }}{{ eos_token }}"
    + "{{ '<assistant><think>' if add_generation_prompt }}",
    "has a space before the answer": LOOP % "{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    + "{{ 'assistant:' if add_generation_prompt }}",
}


@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_other_habits_of_templates(tmp_path, name):
    template = str(write(tmp_path / "a.jinja", ODD_TEMPLATES[name]))
    (found,) = counted_texts(load_chats(tmp_path, chat("a", "b", "c", "d"), chat_template=template))
    assert [text.strip() for text in found] == ["b<|endoftext|>", "d<|endoftext|>"]


def test_the_plain_template_suits_any_tokenizer(tmp_path):
    record = {"messages": WITH_TOOLS[:3] + chat("Assistant:\nx", "y"), "tools": TOOLS}
    called = json.dumps(call(place="weir")["function"])
    assert counted_texts(load_chats(tmp_path, record, chat_template="plain")) == [
        [f"<tool_call>{called}</tool_call><|endoftext|>", "y<|endoftext|>"]
    ]


def test_a_template_whose_tokens_the_tokenizer_lacks_gets_a_warning(tmp_path, folders):
    loaded = load_chats(tmp_path, chat("a", "b", "c", "d"), chat_template=folders["smollm2"])
    assert counted_texts(loaded) == [["b<|im_end|>", "d<|im_end|>"]]
    assert "generation cannot stop there" in loaded.said


def test_without_a_template_a_prompt_is_joined_to_its_completion(tmp_path, folders):
    records = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "<s>2+2=", "completion": "4</s>"}]
    loaded = load_chats(tmp_path, *records, tokenizer=folders["mistral"], chat_template="none")
    first, second = documents(loaded.store)
    assert loaded.data.tokenizer.decode(first[0]) == "<s>2+2=4</s>" and first == second
    assert counted_texts(loaded)[0] == ["4</s>"]


def test_a_conversation_with_tools_takes_the_template_for_them(tmp_path):
    named = [{"name": "default", "template": stock_template("smollm2")}]
    named.append({"name": "tool_use", "template": stock_template("qwen3")})
    folder = make_tokenizer(tmp_path / "t", "qwen3", chat_template=named)
    records = [{"messages": CHATS[0]}, {"messages": WITH_TOOLS, "tools": TOOLS}]
    assert documents(load_chats(tmp_path, *records, tokenizer=folder).store) == [
        *reference(folder, marked_template("smollm2"), records[:1]),
        *reference(folder, marked_template("qwen3"), records[1:]),
    ]
    chosen = load_chats(tmp_path, records[0], tokenizer=folder, chat_template="tool_use")
    assert documents(chosen.store) == reference(folder, marked_template("qwen3"), records[:1])


PARALLEL = [WITH_TOOLS[0], WITH_TOOLS[1] | {"tool_calls": [call(a=1), call(a=2)]}]
REFUSED = [
    ("smollm2", None, WITH_TOOLS, "leaves out tool calls"),
    ("llama3", None, PARALLEL, "leaves out parallel tool calls"),
    ("phi", None, [*chat("a", "b"), *WITH_TOOLS[-2:]], "leaves out tool messages"),
    ("gemma3", None, chat("a") + chat("b", "c"), "must take turns"),
    ("phi", LOOP % "{{ m.content }}{{ eos_token }}" + "{% if %}", CHATS[0], "template fails"),
    ("phi", LOOP % "{{ m.content }}", CHATS[0], "would not learn to stop"),
    ("phi", LOOP % "{{ m.content }}{{ eos_token }}", CHATS[0], "nothing before an answer"),
    ("phi", LOOP % "#{{ m.content }}{{ eos_token }}", CHATS[0], "where the assistant's"),
    ("phi", LOOP % "{{ m.content }}" + "{% generation %}{% endgeneration %}", CHATS[0], "no token"),
    ("phi", "{{ messages[0].content }}", CHATS[0], "leaves out assistant messages"),
]


@pytest.mark.parametrize(("style", "source", "messages", "message"), REFUSED)
def test_what_a_template_cannot_show_is_refused(
    tmp_path, folders, style, source, messages, message
):
    template = source and str(write(tmp_path / "a.jinja", source))
    with pytest.raises(InputError, match=f"chats.jsonl, line 1: .*{message}"):
        load_chats(tmp_path, messages, tokenizer=folders[style], chat_template=template)


def test_what_a_template_passes_over_gets_a_warning(tmp_path, folders):
    messages = chat("a", "b")
    messages[1]["reasoning_content"] = "Hm."
    said = load_chats(
        tmp_path, {"messages": messages, "tools": TOOLS}, tokenizer=folders["phi"]
    ).said
    assert "line 1: the chat template leaves out the list of tools" in said
    assert "line 1: the chat template leaves out the field 'reasoning_content'" in said


def test_a_missing_template_is_named(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .* no chat template. Pass --chat-template"):
        load_chats(tmp_path, CHATS[0])
    with pytest.raises(InputError, match="--chat-template chatml is not a file"):
        load_chats(tmp_path, CHATS[0], chat_template="chatml")
    with pytest.raises(InputError, match="holds no chat template"):
        load_chats(tmp_path, CHATS[0], chat_template=str(write(tmp_path / "a.json", "{}")))


def test_a_resumed_run_keeps_the_day_that_its_template_printed(tmp_path, folders):
    saved = {"rules": 2, "date": "2024-07-26"}
    loaded = load_chats(tmp_path, CHATS[0], tokenizer=folders["llama3"], saved=saved)
    assert "Today: 26 Jul 2024" in loaded.data.tokenizer.decode(documents(loaded.store)[0][0])


@pytest.mark.network
def test_smollm2_instruct(tmp_path):
    name = str(tmp_path / "tokenizer")
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(name)
    records = [{"messages": each} for each in CHATS]
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    marked = marked_template("smollm2").replace("You keep a mill.", system)
    found = documents(load_chats(tmp_path, *records, tokenizer=name).store)
    assert found == reference(name, marked, records)
    assert [tokens for tokens, _ in found] == [ids for ids, _ in reference(name, None, records)]
