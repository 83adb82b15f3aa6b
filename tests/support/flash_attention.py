"""A CPU stand-in for the CUDA operators under torch's `varlen_attn`, as FlashAttention documents them."""

from contextlib import contextmanager
from itertools import pairwise

import torch


@contextmanager
def flash_attention_on_cpu(fault=None):
    """Yields a list of each forward call's dtype. `fault` names a way in which the kernel is wrong."""
    calls = []

    def sequences(query, key, query_bounds, key_bounds, longest, causal, scale, left, right):
        """Each sequence's queries, keys and attention probabilities."""
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
        assert longest == (query_bounds.diff().max(), key_bounds.diff().max())
        for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
            queries, keys = slice(*queries), slice(*keys)
            scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * scale
            rows, columns = scores.shape[1:]
            behind = (
                torch.arange(rows)[:, None] + (0 if fault == "alignment" else columns - rows) - torch.arange(columns)
            )
            visible = (behind >= 0) | (not causal and right < 0)
            if left >= 0:
                visible &= behind <= left + (fault == "window")
            yield queries, keys, scores.where(visible, -torch.inf).softmax(-1)

    def widened(query, *grouped):
        return query.float(), *(own.float().repeat_interleave(query.shape[1] // own.shape[1], 1) for own in grouped)

    def rule(query, scale=None, window_size_left=-1, window_size_right=-1, **_):
        return query.shape[-1] ** -0.5 if fault == "scale" or not scale else scale, window_size_left, window_size_right

    @torch.autocast("cpu", enabled=False)
    def forward(query, key, value, query_bounds, key_bounds, max_q, max_k, _dropout, causal, _debug, **options):
        assert query.dtype == key.dtype == value.dtype
        if key.shape != value.shape:
            raise RuntimeError("v must have the shape of k")
        calls.append(query.dtype)
        q, k, v = widened(query, key, value)
        parts = sequences(q, k, query_bounds, key_bounds, (max_q, max_k), causal, *rule(query, **options))
        output = torch.cat([torch.einsum("hqk,khd->qhd", shares, v[keys]) for _, keys, shares in parts])
        return output.to(query.dtype), torch.zeros(query.shape[1], len(query)), *(torch.zeros(2) for _ in range(3))

    def backward(upstream, query, key, value, _out, _lse, *arguments, **options):
        query_bounds, key_bounds, max_q, max_k, _dropout, causal, *_ = arguments
        (q, k, v), (scale, *window), upstream = widened(query, key, value), rule(query, **options), upstream.float()
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for queries, keys, shares in sequences(q, k, query_bounds, key_bounds, (max_q, max_k), causal, scale, *window):
            dv[keys] = torch.einsum("hqk,qhd->khd", shares, upstream[queries])
            slopes = torch.einsum("qhd,khd->hqk", upstream[queries], v[keys])
            slopes = scale * shares * (slopes - (slopes * shares).sum(-1, keepdim=True))
            dq[queries] = torch.einsum("hqk,khd->qhd", slopes, k[keys])
            dk[keys] = torch.einsum("hqk,qhd->khd", slopes, q[queries]) * (torch.nan if fault == "backward" else 1)
        return dq.to(query.dtype), *(own.unflatten(1, (key.shape[1], -1)).sum(2).to(key.dtype) for own in (dk, dv))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
