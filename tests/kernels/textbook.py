"""Attention over a forest with a dense mask in fp64, and a forest that has some of everything."""

import numpy as np
import torch
from torch.nn import functional

from tunecli.kernels.attention import ForestAttention

SEQUENCES = [np.arange(150), np.r_[:70, 200:240], np.r_[:70, 200:205, 300:333], np.arange(5), np.arange(400, 401)]
# Runs of tokens that see each other: in the shared start, across a tile's end, and at the start of a branch.
TWO_WAY = [range(10, 60), range(100, 140), range(150, 153)]
JOINED = tuple(token for run in TWO_WAY for token in run[1:])


def exact(*tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def attend(ops, forest, states, d_output, window, softcap=None):
    """Returns the output and the gradients. `states` are queries, keys, values and, if there are any, sinks."""
    states = [each.detach().requires_grad_() for each in states]
    output = ForestAttention(forest, ops)(*states[:3], window, 0.15, softcap, *states[3:])
    return [output, *torch.autograd.grad(output, states, d_output)]


def textbook_attention(forest, states, d_output, window, softcap=None):
    sees, size = torch.eye(len(forest), dtype=torch.bool), window.size or len(forest)
    for path in forest.paths:
        for position, token in enumerate(path):
            start = position // size * size if window.chunked else max(0, position + 1 - size)
            sees[token, path[start : position + 1]] = True
    for run in TWO_WAY if window.two_way else ():
        for token in run:
            sees[token, token : run.stop] = True
    wide = exact(*states)
    query, key, value = (each.transpose(0, 1) for each in wide[:3])
    bias = torch.where(sees, 0.0, -torch.inf).double().expand(len(query), -1, -1)
    if softcap:
        scores = 0.15 * query @ key.repeat_interleave(len(query) // len(key), 0).mT
        bias = bias + softcap * (scores / softcap).tanh() - scores
    for sinks in wide[3:]:  # one more key and value, both zero
        key, value = (functional.pad(each, (0, 0, 0, 1)) for each in (key, value))
        bias = torch.cat([bias, sinks.view(-1, 1, 1).expand(-1, len(forest), 1)], -1)
    output = functional.scaled_dot_product_attention(query, key, value, bias, scale=0.15, enable_gqa=True)
    return [output.transpose(0, 1), *torch.autograd.grad(output, wide, d_output.cpu().double().transpose(0, 1))]
