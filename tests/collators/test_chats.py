"""Chats under every template that TRL ships, beside TRL's own trainers."""

import json
from importlib import resources
from itertools import groupby

import datasets
import pytest
import trl
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trainersmith import CausalLMCollator, EncoderDecoderCollator
from trainersmith.errors import DataError

import tiny

TEMPLATES = {
    file.name.removesuffix(".jinja"): file.read_text(encoding="utf-8")
    for file in (resources.files("trl") / "chat_templates").iterdir()
    if file.name.endswith(".jinja")
}


def byte_tokenizer(template):
    vocab = {token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def tool(name, argument):
    schema = {
        "type": "object",
        "properties": {argument: {"type": "string", "description": "It."}},
        "required": [argument],
    }
    return {"type": "function", "function": {"name": name, "description": "Finds out.", "parameters": schema}}


def call(name, **arguments):
    return [{"type": "function", "id": "abcdefghi", "function": {"name": name, "arguments": arguments}}]


TOOLS = [tool("weather", "city"), tool("clock", "zone")]


def tool_chat(**content):
    return [
        {"role": "user", "content": "Question one"},
        {"role": "assistant", **content, "tool_calls": call("weather", city="Tromso")},
        {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "Result"},
        {"role": "assistant", "content": "Answer one"},
        {"role": "user", "content": "Question two"},
        {"role": "assistant", "content": "Answer two"},
    ]


def shown(tokenizer, row):
    """The row's text, and each supervised stretch of it."""
    batch = CausalLMCollator(tokenizer)([row])
    stretches = groupby(batch["labels"][0].tolist(), key=lambda label: label != -100)
    return tokenizer.decode(batch["input_ids"][0]), [tokenizer.decode(list(ids)) for kept, ids in stretches if kept]


def as_parts(chat):
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(None)


# A training template is its original with the assistant's turns marked.
@pytest.mark.parametrize("name", sorted(name for name in TEMPLATES if not name.endswith("_training")))
def test_the_assistants_turns_are_found_under_any_template(tokenizer, name):
    tokenizer.chat_template = TEMPLATES[name]
    plain = [tool_chat()[turn] for turn in (0, 3, 4, 5)]
    chats = [tool_chat(content=""), tool_chat(content=None), plain, as_parts(plain)]
    checked = 0
    for chat in chats:
        try:
            expected = tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False)
        except (TemplateError, TypeError, AttributeError):
            continue
        if "Answer one" not in expected:
            continue  # The template reads another form of content.
        text, stretches = shown(tokenizer, {"messages": chat, "tools": TOOLS})
        supervised, checked = "".join(stretches), checked + 1
        assert text == expected
        assert "Answer one" in supervised and "Answer two" in supervised
        assert ("Tromso" in supervised) == ("Tromso" in text)
        assert not any(word in supervised for word in ("Question", "Result", "Finds out"))
    assert checked


QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromso"}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize("content", [{"content": ""}, {"content": None}, {}])
@pytest.mark.parametrize(
    ("name", "called", "answered"),
    [
        ("qwen3", QWEN_CALL, "Answer one<|im_end|>"),
        ("qwen3_thinking_2507", QWEN_CALL, "Answer one<|im_end|>"),
        ("qwen2_5", QWEN_CALL, "Answer one<|im_end|>"),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "Tromso"}}<|eot_id|>', "Answer one<|eot_id|>"),
        ("olmo3_instruct", '<function_calls>weather(city="Tromso")</function_calls><|im_end|>', "Answer one<|im_end|>"),
        ("phi3", "<|end|>", "Answer one<|end|>"),
        (
            "gptoss",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Tromso"}<|call|>',
            "<|channel|>final<|message|>Answer one<|end|>",
        ),
    ],
)
def test_a_turn_is_supervised_from_after_its_header_to_its_end_token(tokenizer, name, content, called, answered):
    tokenizer.chat_template = TEMPLATES[name]
    assert shown(tokenizer, {"messages": tool_chat(**content), "tools": TOOLS})[1][:2] == [called, answered]


@pytest.mark.parametrize(
    ("name", "arguments"), [("deepseekv3", {"city": "Tromso"}), ("qwen3_coder", '{"city": "Tromso"}')]
)
def test_arguments_are_given_in_the_form_that_the_template_takes(tokenizer, name, arguments):
    tokenizer.chat_template = TEMPLATES[name]
    chat = tool_chat(content="")
    chat[1]["tool_calls"][0]["function"]["arguments"] = arguments
    with pytest.raises(TypeError):
        tokenizer.apply_chat_template(chat, tokenize=False)
    assert "Tromso" in shown(tokenizer, {"messages": chat})[1][0]


def test_a_chat_may_open_with_the_assistant(tokenizer):
    tokenizer.chat_template = TEMPLATES["qwen2_5"]
    stretches = shown(tokenizer, {"messages": tool_chat()[3:]})[1]
    assert stretches == ["Answer one<|im_end|>", "Answer two<|im_end|>"]


def prepared(trainer, config, tokenizer, dataset):
    model = tiny.lm(vocab_size=len(tokenizer))
    more = {"ref_model": tiny.lm(vocab_size=len(tokenizer))} if trainer is trl.DPOTrainer else {}
    args = tiny.arguments(config, max_length=None)
    return trainer(model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **more).train_dataset


def from_value(chat, **roles):
    return [{"from": roles.get(turn["role"], turn["role"]), "value": turn["content"]} for turn in chat]


CHAT, PLAIN = tool_chat(content=""), tool_chat()[4:]
OTHER = [CHAT[0], {"role": "assistant", "tool_calls": call("clock", zone="UTC")}, *CHAT[2:4]]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
DATA_SETS = {
    "tools that Arrow fills with None": ("qwen3", [{"messages": chat, "tools": TOOLS} for chat in (CHAT, OTHER)]),
    "tools as JSON text": ("llama3_1", [{"messages": CHAT, "tools": json.dumps(tools)} for tools in (TOOLS, [], None)]),
    "template options": ("qwen3", [{"prompt": CHAT[:5], "completion": CHAT[5:], **NO_THINKING}]),
    "a call as the completion": ("qwen3", [{"prompt": CHAT[:1], "completion": CHAT[1:2], "tools": json.dumps(TOOLS)}]),
    "from and value": ("qwen3", [{"conversations": from_value(PLAIN)}]),
    "human and gpt": ("llama3", [{"conversations": from_value(PLAIN, user="human", assistant="gpt")}]),
    "lists of parts": ("gemma3", [{"messages": as_parts(PLAIN)}]),
}


@pytest.mark.parametrize("case", DATA_SETS)
def test_rows_have_the_tokens_that_sft_trainer_gives_them(case):
    name, rows = DATA_SETS[case]
    tokenizer, dataset = byte_tokenizer(TEMPLATES[name]), datasets.Dataset.from_list(rows)
    for row, expected in zip(dataset, prepared(trl.SFTTrainer, trl.SFTConfig, tokenizer, dataset), strict=True):
        batch = CausalLMCollator(tokenizer)([row])
        assert batch["input_ids"][0].tolist() == expected["input_ids"]
        assert (batch["labels"] != -100).any()
        if "completion" in row:
            # TRL also supervises the line break after the end-of-turn token.
            assert batch["labels"][0, :-1].tolist() == expected["labels"][:-1]


def test_pairs_and_sources_have_the_tokens_that_dpo_trainer_gives_them():
    rows = [
        {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:4], "tools": json.dumps(TOOLS), **NO_THINKING},
        {"prompt": CHAT[:3], "chosen": CHAT[3:4], "rejected": OTHER[1:2], "tools": None, "chat_template_kwargs": {}},
    ]
    tokenizer, dataset = byte_tokenizer(TEMPLATES["qwen3"]), datasets.Dataset.from_list(rows)
    for row, expected in zip(dataset, prepared(trl.DPOTrainer, trl.DPOConfig, tokenizer, dataset), strict=True):
        batch = CausalLMCollator(tokenizer)([row])
        assert batch["input_ids"][0, : len(expected["prompt_ids"])].tolist() == expected["prompt_ids"]
        for name, side in (("labels", "chosen_ids"), ("rejected_labels", "rejected_ids")):
            assert batch[name][batch[name] != -100].tolist() == expected[side]

        options = {name: row[name] for name in ("tools", "chat_template_kwargs")}
        whole = {"messages": row["prompt"] + row["chosen"]}
        for given in ({"prompt": row["prompt"], "completion": row["chosen"]}, whole):
            batch = EncoderDecoderCollator(tokenizer)([given | options])
            assert batch["input_ids"][0].tolist() == expected["prompt_ids"]
            assert batch["labels"][0].tolist() == [*expected["chosen_ids"][:-1], tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": PLAIN, "tools": "weather"}, "'tools' holds text that isn't JSON"),
        ({"messages": PLAIN, "chat_template_kwargs": [1]}, "'chat_template_kwargs' must hold a dict"),
        ({"messages": CHAT}, "Row 0 .* the chat template refuses: Conversation roles must alternate"),
    ],
)
def test_a_faulty_chat_is_explained(tokenizer, row, message):
    tokenizer.chat_template = TEMPLATES["gemma3"]
    with pytest.raises(DataError, match=message):
        CausalLMCollator(tokenizer)([row])


def test_conversations_give_way_to_any_other_text():
    rows = [{"text": "ab"}, {"prompt": "a", "chosen": "b", "rejected": "c"}]
    for row in rows:
        batch = CausalLMCollator(tiny.tokenizer())([row | {"conversations": from_value(PLAIN)}])
        assert batch["input_ids"].tolist() == [[3, 4, 1]]
