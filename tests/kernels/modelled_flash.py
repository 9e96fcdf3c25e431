"""Flash attention's two operators for the CPU, from its documentation, so that what calls them runs without a card."""

from itertools import pairwise

import torch


def _scores(query, key, borders, is_causal, scale, window_size_left, window_size_right):
    """Yields each sequence's rows of queries and of keys, and its [heads, queries, keys] scores."""
    query_borders, key_borders, most_queries, most_keys = borders
    assert query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] <= 256 and query.shape[-1] % 8 == 0
    for ends, states, most in ((query_borders, query, most_queries), (key_borders, key, most_keys)):
        assert ends.dtype == torch.int32 and ends.is_contiguous() and states.stride(-1) == 1
        assert ends[0] == 0 and ends[-1] == len(states) and ends.diff().max() == most
    assert window_size_right == 0 and is_causal == (window_size_left < 0)
    for rows in zip(pairwise(query_borders.tolist()), pairwise(key_borders.tolist()), strict=True):
        queries, keys = (slice(*each) for each in rows)
        scores = scale * _by_head(query, queries, query) @ _by_head(key, keys, query).mT
        # The last query is aligned with the last key.
        behind = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)
        is_hidden = (behind < 0) | (behind > window_size_left) if window_size_left >= 0 else behind < 0
        yield queries, keys, scores.masked_fill(is_hidden, -torch.inf)


def _by_head(states, rows, query):
    return states[rows].float().repeat_interleave(query.shape[1] // states.shape[1], 1).transpose(0, 1)


def forward(query, key, value, *arguments, **options):
    *borders, _, is_causal, _ = arguments
    output, log_masses = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for queries, keys, scores in _scores(query, key, borders, is_causal, **options):
        output[queries] = (scores.softmax(-1) @ _by_head(value, keys, query)).transpose(0, 1)
        log_masses[:, queries] = scores.logsumexp(-1)
    return output, log_masses, *(torch.empty(0) for _ in range(3))


def backward(d_output, query, key, value, output, log_masses, *arguments, **options):
    """Like the kernel, it takes the output and the denominators on trust."""
    *borders, _, is_causal, _, _ = arguments
    d_query, d_key, d_value = map(torch.empty_like, (query, key, value))
    for queries, keys, scores in _scores(query, key, borders, is_causal, **options):
        weights, d_rows = (scores - log_masses[:, queries, None]).exp(), _by_head(d_output, queries, query)
        mean = (d_rows * _by_head(output, queries, query)).sum(-1, keepdim=True)
        d_scores = options["scale"] * weights * (d_rows @ _by_head(value, keys, query).mT - mean)
        d_query[queries] = (d_scores @ _by_head(key, keys, query)).transpose(0, 1)
        for total, part in ((d_key, d_scores.mT @ _by_head(query, queries, query)), (d_value, weights.mT @ d_rows)):
            total[keys] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value


_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", forward, "CPU")
_library.impl("_flash_attention_backward", backward, "CPU")
