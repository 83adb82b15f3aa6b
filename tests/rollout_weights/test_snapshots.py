import json
import os

import pytest
import torch

from rollout_weights import delta
from rollout_weights.checksums import MODULUS, bytes_of, checksums
from rollout_weights.receiver import answer
from rollout_weights.sender import Sender, slots_of
from rollout_weights.snapshot import split

CPU = torch.device("cpu")


def tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embedding": (300, 40), "norm": (7,), "scale": (), "experts": (3, 5, 9), "empty": (0, 4)}
    floating = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return floating | {"counts": torch.arange(6).view(2, 3), "flags": torch.tensor([True, False, True])}


def captured(weights, workers=2):
    shares = split(slots_of(weights.items(), torch.bfloat16), workers)
    senders = [Sender(slots, CPU, torch.bfloat16) for slots in shares]
    handles = [sender.capture(weights.items(), "one", with_deltas=False).handle for sender in senders]
    return senders, {"action": "load", "shares": handles, "stamp": "one"}


def load(request):
    loaded = {}
    return answer(json.loads(json.dumps(request)), torch.nn.Linear(1, 1), loaded.update), loaded


@pytest.mark.parametrize("workers", [1, 3, 9])
def test_tensors_arrive_in_order_with_matrices_in_the_engines_dtype(workers):
    weights = tensors()
    _senders, request = captured(weights, workers)
    result, loaded = load(request | {"ties": {"head": "embedding"}})
    assert result == {} and loaded.pop("head").equal(loaded["embedding"]) and list(loaded) == list(weights)
    for name, weight in weights.items():
        expected = weight.bfloat16() if name in ("embedding", "experts", "empty") else weight
        assert loaded[name].dtype == expected.dtype and loaded[name].equal(expected)


def test_a_loader_that_writes_to_its_input_spoils_nothing_for_others():
    _senders, request = captured(tensors())
    load(request)[1]["norm"].zero_()
    assert load(request)[1]["norm"].equal(tensors()["norm"])


def test_nothing_is_loaded_from_a_snapshot_that_is_not_whole():
    senders, request = captured(tensors())

    def refusal(request):
        result, loaded = load(request)
        assert not loaded
        return result["error"]

    assert "is missing" in refusal(request | {"shares": request["shares"][1:]})
    senders[0]._share.data[5] ^= 1
    assert "embedding was damaged" in refusal(request)
    senders[1].capture(tensors(1).items(), "two", with_deltas=False)
    assert "another version" in refusal(request)
    del senders
    assert "out of reach" in refusal(request)


def test_a_handle_that_names_another_file_is_refused_unopened():
    reading, writing = os.pipe()
    handle = {"pid": os.getpid(), "descriptor": reading, "name": "rollout-weights-0"}
    assert "out of reach" in load({"action": "load", "shares": [handle], "stamp": "one"})[0]["error"]
    os.close(reading), os.close(writing)


def test_a_loader_that_stops_early_or_raises_is_reported():
    _senders, request = captured(tensors())
    assert "stopped loading before norm" in answer(request, None, next)["error"]
    assert "ZeroDivisionError" in answer(request, None, lambda _: 1 / 0)["error"]


def test_totals_add_up_over_shards_and_only_the_other_checksum_sees_order():
    weight = torch.randn(64, 2048).bfloat16()
    whole, swapped = checksums(weight), checksums(weight.flip(0))
    for dimension in (0, 1):
        assert sum(checksums(part).total for part in weight.chunk(4, dimension)) % MODULUS == whole.total
    assert swapped.total == whole.total and swapped.ordered != whole.ordered
    for place in (0, 4097, -1):
        (changed := bytes_of(weight).clone())[place] ^= 128
        assert all(new != old for new, old in zip(checksums(changed), whole, strict=True))


@pytest.mark.parametrize("count", [1, 254, 255, 256, 100_001])
@pytest.mark.parametrize("changed_share", [0, 0.01, 0.5, 1])
def test_a_delta_gives_the_new_bits_and_is_never_larger_than_they_are(count, changed_share):
    generator = torch.Generator().manual_seed(0)
    # Any bits, with NaNs and both zeros among them.
    old = torch.randint(-(2**15), 2**15, (count,), dtype=torch.int16, generator=generator)
    new = torch.where(torch.rand(count, generator=generator) < changed_share, old ^ -(2**15), old)
    piece, sent = delta.encode(delta.Piece(0, 2 * count), bytes_of(old), bytes_of(new))
    assert piece.sent_bytes <= min(2 * count, 3 * int((new != old).sum()) + count / 255 + 2)
    if piece.sent_bytes:
        delta.apply(piece, bytes_of(new) if sent is None else sent, bytes_of(old))
    assert old.equal(new)


def test_buckets_are_bounded_whatever_a_tensors_size():
    pieces = [*delta.whole_pieces(0, 10), *delta.whole_pieces(256, 5 * delta.BUCKET_BYTES // 2), delta.Piece(0, 8, 0)]
    sizes = [sum(piece.sent_bytes for piece in bucket) for bucket in delta.buckets(pieces)]
    assert max(sizes) == delta.BUCKET_BYTES and sum(sizes) == 10 + 5 * delta.BUCKET_BYTES // 2
