"""Reads replies of the compact protocol and of vLLM's generate route.

A reply may carry its tokens packed, as pairs, or in the standard fields. The first valid form is used, and
everything else that the reply says about the same tokens must agree with it.
"""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from rollout.errors import RefusedError, ReplyError
from rollout.records import Logprobs, TokenIds
from rollout.token_arrays import (
    checked_ids,
    checked_logprobs,
    read_ids,
    read_logprobs,
    require_same,
    require_same_length,
)

# Two forms of one float32 logprob may differ by how many digits were printed.
PRINTING_TOLERANCE = 1e-4

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
T = TypeVar("T")
PackedT = TypeVar("PackedT")
PairsT = TypeVar("PairsT")
IdsT = TypeVar("IdsT")
ContentT = TypeVar("ContentT")


class LabelSpan(msgspec.Struct, gc=False):
    """Positions of a reply that were sampled from the weights that the engine calls `version`."""

    version: str | int
    start: int
    end: int


class Reply(msgspec.Struct, gc=False):
    """The tokens of one reply, or of one line of a flushed reply, where `finish_reason` may be None."""

    token_ids: TokenIds
    logprobs: Logprobs
    text: str | None
    finish_reason: Literal["stop", "length", "abort"] | None
    stop_reason: str | int | None = None
    label_spans: Sequence[LabelSpan] = ()
    fell_back: bool = False


class _Packed(msgspec.Struct, gc=False):
    token_ids: bytes
    logprobs: bytes


class _Pair(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    logprob: float
    token_id: Int32


class _Entry(msgspec.Struct, gc=False):
    logprob: float
    token_id: Int32 | UnsetType = UNSET


class _Content(msgspec.Struct, gc=False):
    content: list[_Entry] | None = None


class _Choice(msgspec.Struct, Generic[PackedT, PairsT, IdsT, ContentT], gc=False):
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_reason: str | int | None = None
    text: str | None = None
    weight_versions: tuple[LabelSpan, ...] | None = None
    packed_logprobs: PackedT | UnsetType = UNSET
    compact_logprobs: PairsT | UnsetType = UNSET
    token_ids: IdsT | None = None
    logprobs: ContentT | None = None


class _Body(msgspec.Struct, Generic[T], gc=False):
    choices: tuple[T]


_TypedChoice = _Choice[_Packed, list[_Pair], list[Int32], _Content]
_ChoiceWithUnreadCompact = _Choice[Any, Any, list[Int32], _Content]
_decode_typed = msgspec.json.Decoder(_Body[_TypedChoice]).decode
_logprob_of = attrgetter("logprob")
_token_id_of = attrgetter("token_id")


class _Form(msgspec.Struct, gc=False):
    field: str
    token_ids: TokenIds
    logprobs: Logprobs


def parse_reply(body: bytes, width: int) -> Reply:
    """The checked content of a reply from a model with `width` outputs. Raises `ReplyError` otherwise."""
    faults: dict[str, str] = {}
    try:
        (choice,) = _decode_typed(body).choices
    except (ValueError, RecursionError, msgspec.DecodeError):
        choice = _decode_without_malformed_compact(body, faults)

    forms: list[_Form] = []
    if choice.packed_logprobs is not UNSET:
        try:
            forms.append(_read_packed(choice.packed_logprobs, width))
        except ReplyError as error:
            faults["packed_logprobs"] = str(error)
    if choice.compact_logprobs is not UNSET:
        try:
            forms.append(_read_pairs(choice.compact_logprobs, width))
        except ReplyError as error:
            faults["compact_logprobs"] = str(error)
    if choice.token_ids:
        faults |= {form.field: f"{form.field} is empty" for form in forms if not len(form.token_ids)}
        forms = [form for form in forms if len(form.token_ids)]
    fell_back = not forms and bool(faults)

    try:
        form = _agreed_form(forms, choice, width)
    except ReplyError as error:
        raise ReplyError("; ".join([*faults.values(), str(error)])) from None
    spans = choice.weight_versions or ()
    require_tiling(spans, len(form.token_ids))
    return Reply(form.token_ids, form.logprobs, choice.text, choice.finish_reason, choice.stop_reason, spans, fell_back)


def decode_body(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """The typed content of any engine's reply. Raises `ReplyError`, with the place of the fault."""
    try:
        return decoder.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return cast(T, _convert_leniently(body, decoder.type))


def check_reply(reply: Reply, width: int) -> None:
    """For a reply that did not come through the readers in `token_arrays`."""
    ids, logprobs = reply.token_ids, reply.logprobs
    found = [(getattr(array, "dtype", None), getattr(array, "ndim", None)) for array in (ids, logprobs)]
    if found != [(np.int32, 1), (np.float32, 1)] or reply.finish_reason not in ("stop", "length", "abort", None):
        raise RefusedError("the dialect must return flat int32 and float32 arrays, and a known finish reason")
    checked_ids(ids, width, "token_ids")
    checked_logprobs(logprobs, "logprobs")
    require_same_length(ids, logprobs, "token_ids and logprobs")
    require_tiling(reply.label_spans, len(ids))


def require_tiling(spans: Sequence[LabelSpan], count: int) -> None:
    """Version spans are optional, but those that are sent give each token exactly one version."""
    position = 0
    for index, span in enumerate(spans):
        if span.start != position or span.end < span.start:
            raise ReplyError(f"weight_versions[{index}] does not continue from position {position}")
        position = span.end
    if spans and position != count:
        raise ReplyError(f"weight_versions ends at position {position}, but there are {count} tokens")


def _convert_leniently(body: bytes, body_type: Any) -> Any:
    try:
        # Unlike msgspec, json reads NaN and Infinity, so their positions can be named.
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ReplyError(f"the body is not JSON ({error}): {body[:200]!r}") from None
    if isinstance(document, dict) and "error" in document and "choices" not in document:
        raise ReplyError(f"the body holds an error: {str(document['error'])[:500]}")
    try:
        return msgspec.convert(document, body_type)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ReplyError(str(error)) from None


def _decode_without_malformed_compact(body: bytes, faults: dict[str, str]) -> _TypedChoice:
    choice: _TypedChoice = _convert_leniently(body, _Body[_ChoiceWithUnreadCompact]).choices[0]
    for field, form_type in (("packed_logprobs", _Packed), ("compact_logprobs", list[_Pair])):
        if (value := getattr(choice, field)) is not UNSET:
            try:
                setattr(choice, field, msgspec.convert(value, form_type))
            except (msgspec.ValidationError, UnicodeError) as error:
                faults[field] = f"{field} is malformed: {str(error).replace('`$', f'`{field}')}"
                setattr(choice, field, UNSET)
    return choice


def _read_packed(packed: _Packed, width: int) -> _Form:
    if len(packed.token_ids) % 4 or len(packed.logprobs) % 4:
        raise ReplyError("packed_logprobs does not hold a whole number of 4-byte values")
    ids = checked_ids(np.frombuffer(packed.token_ids, "<i4").astype(np.int32), width, "packed_logprobs.token_ids")
    logprobs = checked_logprobs(np.frombuffer(packed.logprobs, "<f4").astype(np.float32), "packed_logprobs.logprobs")
    require_same_length(ids, logprobs, "packed_logprobs.token_ids and packed_logprobs.logprobs")
    return _Form("packed_logprobs", ids, logprobs)


def _read_pairs(pairs: list[_Pair], width: int) -> _Form:
    field = "compact_logprobs"
    return _Form(
        field,
        read_ids(map(_token_id_of, pairs), len(pairs), width, field),
        read_logprobs(map(_logprob_of, pairs), len(pairs), field),
    )


def _read_content(entries: list[_Entry], ids: TokenIds, width: int) -> _Form:
    field = "logprobs.content"
    logprobs = read_logprobs(map(_logprob_of, entries), len(entries), field)
    require_same_length(ids, logprobs, f"token_ids and {field}")
    # Entries carry an id in tokens mode, and none in text mode.
    named: list[Any] = list(map(_token_id_of, entries))
    if named.count(UNSET) < len(named):
        if UNSET in named:
            raise ReplyError(f"{field}[{named.index(UNSET)}] has no token_id, while others do")
        require_same(ids, read_ids(named, len(named), width, field), f"token_ids and {field}")
    return _Form(field, ids, logprobs)


def _agreed_form(compact_forms: list[_Form], choice: _TypedChoice, width: int) -> _Form:
    forms = list(compact_forms)
    ids = None
    if choice.token_ids is not None:
        ids = read_ids(choice.token_ids, len(choice.token_ids), width, "token_ids")
        if forms:
            require_same(forms[0].token_ids, ids, f"{forms[0].field} and token_ids")
    elif forms:
        ids = forms[0].token_ids
    entries = choice.logprobs.content if choice.logprobs else None
    if ids is not None and entries is not None:
        forms.append(_read_content(entries, ids, width))

    if not forms:
        # vLLM leaves the lists out when it aborts a request that has no tokens yet.
        if choice.finish_reason == "abort" and not entries and ids is not None and not len(ids):
            return _Form("token_ids", ids, np.empty(0, np.float32))
        missing = "token_ids" if ids is None else "logprobs.content"
        raise ReplyError(f"{missing} is missing from position 0 on, and there is no valid compact form")
    first = forms[0]
    for other in forms[1:]:
        fields = f"{first.field} and {other.field}"
        require_same(first.token_ids, other.token_ids, f"the ids of {fields}")
        require_same(first.logprobs, other.logprobs, f"the logprobs of {fields}", PRINTING_TOLERANCE)
    return first
