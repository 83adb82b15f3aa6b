import zlib
from collections import deque
from contextlib import AsyncExitStack
from itertools import accumulate

import pytest

from engine_launcher.conformance.models import build_model, build_tokenizer
from rollout import Client, Limits, collect
from rollout.client.core import core_of
from tests.support import templates
from tests.support.fake_engine import reply
from tests.support.iterations import Iterations
from tests.support.real_templates import build_folder


def prefix_hashes(ids):
    """For each token, a hash of it and of every token before it."""
    return list(accumulate(ids, lambda crc, token_id: zlib.crc32(token_id.to_bytes(4), crc), initial=0))[1:]


def logprob_of(prefix_hash):
    """Depends on the whole prefix, so that a token in another context than its own shows."""
    return -1 - prefix_hash % 4096 / 1024


class Scripted:
    """A client whose engine says what it is told to, one byte at a time: not as the tokenizer would split it."""

    def __init__(self, fake, tokenizer, client):
        self.fake, self.tokenizer, self.client = fake, tokenizer, client
        self.replies, self.sampled = deque(), []
        fake.default = self._sample

    def say(self, text, end="<|im_end|>"):
        pieces = "".join(piece for piece, _ in self.tokenizer._tokenizer.pre_tokenizer.pre_tokenize_str(text))
        self.say_ids(self.tokenizer.convert_tokens_to_ids(list(pieces)), end)

    def say_tokens(self, text):
        """Says a text whose tags are real tokens. It ends by itself if its last token is a special one."""
        *ids, last = self.tokenizer.encode(text, add_special_tokens=False)
        token = self.tokenizer.added_tokens_decoder.get(last)
        self.say_ids(*((ids, token.content) if token and token.special else ([*ids, last], None)))

    def prompts(self):
        return [self.tokenizer.decode(prompt) for prompt, _ in self.sampled]

    def say_ids(self, ids, end):
        self.replies.append(([*ids, *([self.tokenizer.convert_tokens_to_ids(end)] if end else [])], end))

    def _sample(self, request, body):
        (ids, end), prompt, budget = self.replies.popleft(), body["token_ids"], body["sampling_params"]["max_tokens"]
        ids, end = (ids[:budget], None) if len(ids) > budget else (ids, end)
        self.sampled.append((prompt, ids))
        pairs = [[logprob_of(crc), i] for crc, i in zip(prefix_hashes(prompt + ids)[len(prompt) :], ids, strict=True)]
        return reply([], "stop" if end else "length", compact_logprobs=pairs, text=None)

    async def play(self, agent, task=None, **options):
        ((episode,),) = await collect(self.client, agent, [task or {"prompt": "one"}], **options)
        return episode

    def text_of(self, row):
        return self.tokenizer.decode(row.token_ids)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = build_model(tmp_path_factory.mktemp("chat"))
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(templates.LLAMA_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
async def scripted(fake, chat_model):
    async with AsyncExitStack() as stack:

        async def open_with(template=templates.CHATML, context=10**5, model=chat_model, **options):
            fake.routes["/v1/models"] = {"data": [{"id": str(model), "max_model_len": context}]}
            client = Client(fake.url, chat_template=template, limits=Limits(retries=0), **options)
            await stack.enter_async_context(client)
            return Scripted(fake, core_of(client).model.tokenizer, client)

        yield open_with


@pytest.fixture
def with_template(scripted, tmp_path_factory):
    """Opens a scripted client on a folder whose name says nothing, with a template's own tokens."""

    async def open_with(template, special_tags=False, **options):
        folder = build_folder(tmp_path_factory.mktemp("tuned"), template, special_tags)
        return await scripted(None, model=folder, **options)

    return open_with


@pytest.fixture
async def iterations():
    counter = Iterations()
    yield counter
    counter.next_tick.cancel()
