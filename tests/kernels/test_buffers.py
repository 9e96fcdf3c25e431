"""The memory that the native kernels write to."""

import sys

import pytest
import torch

from tunecli.kernels.cpu.buffers import Buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the native kernels are for Linux")


def take(buffers, tokens, value):
    return buffers.empty((tokens, 256), torch.float32, 256).fill_(value)


@pytest.mark.parametrize("holder", [lambda tensor: tensor[5:], torch.Tensor.numpy, torch.Tensor.detach])
def test_a_buffer_is_not_lent_while_anything_shares_it(holder):
    buffers = Buffers()
    held = holder(take(buffers, 100, 1))
    take(buffers, 100, 2)
    assert (held == 1).all()


def test_nor_while_autograd_keeps_it():
    buffers, weight = Buffers(), torch.ones(256, requires_grad=True)
    loss = (take(buffers, 100, 1) * weight).sum()
    take(buffers, 100, 2)
    loss.backward()
    assert (weight.grad == 100).all()


@pytest.mark.parametrize("tokens", [70, 100, 900])
def test_a_free_buffer_serves_any_number_of_tokens(tokens):
    buffers = Buffers()
    take(buffers, 100, 1)
    again = buffers.empty((tokens, 256), torch.float32, 256)
    assert again.shape == (tokens, 256)
    assert (again[:100] == 1).all()  # new memory would be zero
    assert again.fill_(2).sum() == 2 * again.numel()


def test_a_lack_of_memory_is_reported_as_torch_does():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        Buffers().empty((2**50, 256), torch.float32, 256)


def test_a_room_is_never_one_of_the_activations_buffers():
    buffers = Buffers()
    small = buffers.empty((512, 64), torch.float32, 64).data_ptr()
    room = buffers.room(2**17, 256).data_ptr()
    assert small != room == buffers.room(2**17, 256).data_ptr()
