import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from tests import oracle, tiny
from tunecli.events import Events
from tunecli.kernels import cuda
from tunecli.kernels.attention import ForestAttention
from tunecli.kernels.cuda import CudaOps, sequence_starts
from tunecli.kernels.forest import Forest, Window, forest_size
from tunecli.kernels.ops import Ops
from tunecli.kernels.tiled_attention import plan_tiles
from tunecli.scoring.token_scorer import TokenScorer

NESTED = [np.array(ids) for ids in ([1, 2, 3, 4], [9], [1, 2, 5], [1, 2, 3, 6], [1, 2], [1, 2, 5])]


def test_every_distinct_prefix_is_one_token():
    forest = Forest.of(NESTED)
    assert len(forest) == forest_size(NESTED) == len({tuple(ids[: n + 1]) for ids in NESTED for n in range(len(ids))})
    for ids, path in zip(NESTED, forest.paths, strict=True):
        assert forest.ids[path].tolist() == ids.tolist()
        assert [j for j in range(len(forest)) if j <= path[-1] < forest.subtree_ends[j]] == path.tolist()


def test_flash_attention_gets_only_forests_without_branches():
    assert Forest.of(NESTED).has_branches
    chains = Forest.of([np.array([1, 2, 3]), np.array([1, 2]), np.array([4, 2])]).padded(8)
    assert not chains.has_branches
    assert sequence_starts(chains).tolist() == [0, 3, 5, 6, 7, 8]


def test_ids_of_any_size_and_sign_are_told_apart():
    ids = [-(2**62), -(2**32) + 5, -1, 5, 2**32 + 5, 2**62]
    sequences = [np.array([first, second]) for second in (7, 8) for first in ids[::-1]]
    forest = Forest.of(sequences)
    assert forest.ids.tolist() == [token for first in ids for token in (first, 7, 8)]
    assert forest_size(sequences) == len(forest)


@pytest.mark.parametrize("other", [[1, 2, 9], [1, 2]])
def test_sequences_may_not_part_where_tokens_see_ahead(other):
    with pytest.raises(NotImplementedError, match="both directions"):
        Forest.of([np.array([1, 2, 3]), np.array(other)]).visible_from(Window(two_way=(1, 2)))


@pytest.mark.parametrize(
    ("window", "softcap", "sinks"),
    [
        (Window(), None, None),
        (Window(2), None, None),
        (Window(), 0.5, None),
        (Window(2, chunked=True), None, torch.arange(4.0)),
        (Window(two_way=(1,)), None, None),
    ],
)
def test_flex_attention_sees_the_same_forest(window, softcap, sinks):
    forest = Forest.of(NESTED).padded(32)
    torch.manual_seed(0)
    query, key, value = (torch.randn(32, heads, 16) for heads in (4, 2, 2))
    flex, tiled = (
        ForestAttention(forest, ops)(query, key, value, window, 0.3, softcap, sinks) for ops in (CudaOps(), Ops())
    )
    torch.testing.assert_close(flex, tiled)


def test_a_short_batch_is_kept_from_flex_attentions_decoding_kernel(monkeypatch):
    """That kernel can't be built for 64 tokens with four query heads to a key head, on any card."""
    options = []

    def backend(graph, inputs):
        options.extend(node.args[-3] for node in graph.graph.nodes if node.name == "flex_attention")
        return graph

    monkeypatch.setattr(cuda, "_flex_kernel", lambda _: torch.compile(flex_attention, backend=backend))
    query, key, value = (torch.randn(64, heads, 16) for heads in (8, 2, 2))
    ForestAttention(Forest.of(NESTED).padded(64), CudaOps())(query, key, value, Window(None), 0.3)
    assert [each["BACKEND"] for each in options] == ["TRITON"]


def test_a_failing_gpu_kernel_gives_way_to_the_tiled_one(model):
    scorer, notices = TokenScorer(oracle.load_base(model).requires_grad_(False), torch.float32), tiny.Notices()
    scorer.enable_fast_paths(100, Events([notices]), [CudaOps(), plain := Ops()])  # FlexAttention has no CPU backward
    assert scorer.packs and scorer.ops is plain
    assert notices.mention("kernels are off")


def test_the_masks_of_a_long_sequence_grow_linearly():
    sizes = [
        sum(tile.mask.numel() for tile in plan_tiles(Forest.of([np.arange(length)]), Window(), torch.zeros(1)))
        for length in (1024, 4096)
    ]
    assert sizes[1] == 4 * sizes[0]
