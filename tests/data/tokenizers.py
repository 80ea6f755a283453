"""Tiny tokenizers with chat templates in the styles of well-known models.

The templates in `templates/` have `{% generation %}` marks, from which `transformers` makes the
reference mask. The tokenizers get them without the marks, as stock templates are.
"""

import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

# The token that starts a text, the one that ends it, and those of the template.
STYLES = {
    "smollm2": (None, "<|im_end|>", "<|endoftext|> <|im_start|>"),
    "llama3": (
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
    ),
    "qwen3": (None, "<|endoftext|>", "<|im_start|> <|im_end|>"),
    "gemma3": ("<bos>", "<eos>", "<start_of_turn> <end_of_turn>"),
    "phi": (None, "<|endoftext|>", "<|system|> <|user|> <|assistant|> <|end|>"),
    "mistral": ("<s>", "</s>", "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"),
}
# In byte-level spelling. The first lets a token span the end of a header and an answer's start.
_MERGES = [("Ċ", "Ċ"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("l", "l"), ("Ġ", "T"), ("e", "r")]


def marked_template(style):
    return (Path(__file__).parent / "templates" / f"{style}.jinja").read_text()


def stock_template(style):
    return re.sub(r"\bgeneration %", "if true %", marked_template(style)).replace(
        "endgeneration", "endif"
    )


def make_tokenizer(folder, style, **config):
    """Writes a tokenizer of fewer than 320 tokens. `config` changes its tokenizer_config.json."""
    start, end, others = STYLES[style]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in _MERGES]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = filter(None, [start, end, *others.split()])
    tokenizer.add_special_tokens([AddedToken(t, rstrip=style == "phi") for t in special])
    if style == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if start:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
        )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start, "eos_token": end}
    usual["chat_template"] = stock_template(style)
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return str(folder)
