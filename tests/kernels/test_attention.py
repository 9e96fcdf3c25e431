import numpy as np
import pytest
import torch

from tunecli.kernels.forest import Forest, Window, forest_size
from tunecli.kernels.tiled_attention import plan_tiles

NESTED = [np.array(ids) for ids in ([1, 2, 3, 4], [9], [1, 2, 5], [1, 2, 3, 6], [1, 2], [1, 2, 5])]


def test_every_distinct_prefix_is_one_token():
    forest = Forest.of(NESTED)
    assert len(forest) == forest_size(NESTED) == len({tuple(ids[: n + 1]) for ids in NESTED for n in range(len(ids))})
    for ids, path in zip(NESTED, forest.paths, strict=True):
        assert forest.ids[path].tolist() == ids.tolist()
        assert [j for j in range(len(forest)) if j <= path[-1] < forest.subtree_ends[j]] == path.tolist()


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


def test_the_masks_of_a_long_sequence_grow_linearly():
    sizes = [
        sum(tile.mask.numel() for tile in plan_tiles(Forest.of([np.arange(length)]), Window(), torch.zeros(1)))
        for length in (1024, 4096)
    ]
    assert sizes[1] == 4 * sizes[0]
