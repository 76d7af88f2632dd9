"""The host's plan of a step with images, against a mask written out by hand."""

from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.host import paged

BLOCK = 4
LENGTH = 24
SIZE = 8


@given(
    cached=st.integers(0, LENGTH - 1),
    edges=st.lists(st.integers(0, LENGTH - 1), min_size=4, max_size=4, unique=True).map(sorted),
    window=st.none() | st.integers(1, LENGTH),
    piece_rows=st.integers(1, LENGTH),
)
def test_an_image_sees_itself_across_pieces_and_within_the_window(
    cached, edges, window, piece_rows
):
    images = [(edges[0], edges[1]), (edges[2], edges[3])]
    query, key, value = torch.randn(3, LENGTH, 1, SIZE)
    cache = torch.zeros(1 + LENGTH // BLOCK, 1, BLOCK, 2 * SIZE)
    paged.write(cache, key, value, BLOCK + torch.arange(LENGTH))
    table = torch.arange(1, len(cache))[None]
    with mock.patch.object(paged, "_MAX_QUERIES", piece_rows):
        pieces = paged.plan([0, LENGTH - cached], [LENGTH], table, window, cache, {0: images})
    got = torch.cat([paged.attend(query[cached:], cache, piece, 0.5) for piece in pieces])

    def sees(row, column):
        shares_image = any(a <= row <= b and a <= column <= b for a, b in images)
        return (column <= row or shares_image) and row - column < (window or LENGTH)

    mask = torch.tensor([[sees(row, column) for column in range(LENGTH)] for row in range(LENGTH)])
    logits = (0.5 * query[:, 0] @ key[:, 0].T).masked_fill(~mask, -torch.inf)
    torch.testing.assert_close(got[:, 0], (logits.softmax(-1) @ value[:, 0])[cached:])
