"""Real models' chat templates, from TRL's package, each on a byte-level tokenizer with the tokens that it names."""

import importlib.util
import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_SPECIAL = re.compile(
    r"""<\|[\w"]+\|?>|<\w+\|>|<｜(?!DSML)[^｜\s]+｜>|\[/?[A-Z_]{3,}\]|\[gMASK\]|<(?:sop|start_of_turn|end_of_turn)>"""
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def template_text(name):
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text()


def build_folder(folder, template, special_tags=False):
    """A config and a tokenizer. As in DeepSeek's, tokens with its wide bar are added tokens, but not special."""
    named = sorted({"<s>", "</s>", *_SPECIAL.findall(template)})
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = [token for token in named if "｜" not in token or "sentence" in token] + TAGS * special_tags
    core.add_special_tokens(special)
    core.add_tokens([AddedToken(token, normalized=False) for token in [*named, *TAGS] if token not in special])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 384}))
    return folder
