"""The documented chat templates, and random replies as each template alone says that a model writes them."""

import json
import re

from rollout import Sampling
from tests.rollout.chat.test_history import user
from tests.support.examples import ROOT

LONG = Sampling(max_tokens=5000)
KINDS = {"text": "string", "count": "integer", "scale": "number", "exact": "boolean", "items": "array", "map": "object"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": "It."} for key, kind in KINDS.items()},
                "required": [],
            },
        },
    }
    for name in ("look_up", "run2")
]
SYSTEM = {"role": "system", "content": "You may use look_up and run2."}
TEXTS = [
    *("", "007", "true", "null", "[1, 2]", '{"a": 1}', "é夏🙂", "a < b && c > d", "f(x), g(y)]"),
    *("    indented\n\tline\n", "\nbetween\n\n", 'it\'s "quoted"', "back\\slash \\n", "```json\n{}\n```"),
    *("reply.split('</think>')", "<think> is a tag", "</tool_call>", "<tool_call>", "a</parameter>b", "</arg_value>."),
]
VALUES = {
    "text": TEXTS,
    "count": [0, -7, 2**40],
    "scale": [0.5, -1e-07, 3.0],
    "exact": [True, False],
    "items": [[], [1, 2.5], ["a, b", "it's"], [[1], [True]]],
    "map": [{}, {"a b": {"c": [1, "x}"]}, "d": False}],
}


def documented_templates():
    """The tool calls column of docs/models.md, by the name of each template."""
    rows = re.findall(r"^\|[^|]+\|([^|]*`[^|]*)\|([^|]+)\|", (ROOT / "docs" / "models.md").read_text(), re.MULTILINE)
    return {name: calls.strip() for names, calls in rows for name in re.findall(r"`(\w+)\.jinja`", names)}


DOCUMENTED = documented_templates()
WITH_TOOLS = [name for name, calls in DOCUMENTED.items() if calls not in ("none", "refused")]


class Oracle:
    def __init__(self, tokenizer, variables=None):
        self.tokenizer, self.variables = tokenizer, variables or {}
        self.takes_text = "tool['function']['arguments'] + " in tokenizer.chat_template

    def render(self, messages, tools, new_turn=True):
        def shaped(message):
            calls = [call | {"function": function(call["function"])} for call in message.get("tool_calls", ())]
            return message | {"content": message["content"] or ""} | ({"tool_calls": calls} if calls else {})

        def function(given):
            return given if self.takes_text else given | {"arguments": json.loads(given["arguments"])}

        options = {"tools": tools, "tokenize": False, "add_generation_prompt": new_turn, **self.variables}
        return self.tokenizer.apply_chat_template([shaped(message) for message in messages], **options)

    def reply(self, message, tools):
        """What a model samples for a message, or None if it cannot follow the prompt, or would lose a part."""
        prompt = self.render([user("Go.")], tools)
        try:
            whole = self.render([user("Go."), message], tools, new_turn=False)
        except Exception:
            return None
        reply = whole.removeprefix(prompt).removesuffix("\n</s>").rstrip()
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        parts = [message.get("reasoning_content", ""), message["content"], *names]
        if not whole.startswith(prompt) or not re.search(".*".join(map(re.escape, parts)), reply, re.DOTALL):
            return None
        if names and message["content"] and "analysis" in reply:
            return None
        return reply + ("<|observation|>" if names else "<|user|>") * (
            "<|observation|>" in self.tokenizer.chat_template
        )


def random_reply(rng, oracle, tools):
    for _ in range(200):
        message = {"role": "assistant", "content": f"Said {rng.randrange(99)}."}
        if rng.random() < 0.6:
            message["reasoning_content"] = f"Thought {rng.randrange(99)}.\nMore."
        if tools and rng.random() < 0.7:
            message["content"] *= rng.random() < 0.3
            message["tool_calls"] = [random_call(rng, index) for index in range(rng.choice([1, 1, 2, 3]))]
        if reply := oracle.reply(message, tools):
            return message, reply
    raise AssertionError("the template renders no reply that follows its own prompt")


def random_call(rng, index):
    keys = sorted(key for key in KINDS if rng.random() < (0.8 if key == "text" else 0.4))
    arguments = json.dumps({key: rng.choice(VALUES[key]) for key in keys}, ensure_ascii=False)
    function = {"name": rng.choice(["look_up", "run2"]), "arguments": arguments}
    return {"id": f"call0000{index}", "type": "function", "function": function}


def as_mapping(arguments):
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def meaning(message):
    """Arguments are compared as JSON text, in which 1, 1.0 and true differ."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(call["name"], json.dumps(as_mapping(call["arguments"]), sort_keys=True)) for call in calls]
    return (message["content"] or "").strip(), message.get("reasoning_content"), calls
