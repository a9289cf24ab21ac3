"""The product of a mixture of experts: each run of rows with its own expert's matrix."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class _Tiles(NamedTuple):
    """The rows in tiles of one height, each within one expert's run. About half of the places are idle.

    All shapes follow from the number of rows, so every target can compute only the chosen experts.
    """

    experts: Tensor  # [tiles]
    rows: Tensor  # [tiles, height]. An idle place has the number of rows.
    places: Tensor  # Of each row among the tiles' rows. A row that no expert takes has their number.

    @classmethod
    def of(cls, count: Any, ends: Tensor) -> _Tiles:
        experts, ends = ends.shape[0], ends.long().clamp(0, count)
        height, tiles = torch.sym_max((count + experts - 1) // experts, 1), torch.sym_min(count, 2 * experts)
        starts = pad(ends[:-1], (1, 0))
        needed = ((ends - starts).clamp(min=0) + (height - 1)) // height
        first_tiles = needed.cumsum(0) - needed
        tile, row = torch.arange(tiles), torch.arange(count)
        owner = (tile[:, None] >= first_tiles[1:]).sum(1)
        rows = (starts[owner] + (tile - first_tiles[owner]) * height)[:, None] + torch.arange(height)
        taker = (row[:, None] >= ends[:-1]).sum(1)
        places = torch.where(
            row < ends[-1], first_tiles[taker] * height + row - starts[taker], tiles * height
        )
        return cls(owner, torch.where(rows < ends[owner][:, None], rows, count), places)

    def tiled(self, x: Tensor) -> Tensor:
        return _rows_or_zeros(x, self.rows.flatten()).unflatten(0, self.rows.shape)


def _rows_or_zeros(x: Tensor, rows: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, 1)).index_select(0, rows.clamp(0, x.shape[0]))


def grouped_product(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """[rows, inner] with [experts, inner, columns]. `offs` has the end of each expert's run."""
    tiles = _Tiles.of(input.shape[0], offs)
    # Choosing along the stored layout spares a transposition of every expert's matrix.
    is_flipped = weight.stride(1) == 1
    chosen = (weight.mT if is_flipped else weight).index_select(
        0, tiles.experts.clamp(0, weight.shape[0] - 1)
    )
    products = tiles.tiled(input) @ (chosen.mT if is_flipped else chosen)
    return _rows_or_zeros(products.flatten(0, 1), tiles.places)


def grouped_product_gradients(
    input: Tensor, weight: Tensor, offs: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    tiles = _Tiles.of(input.shape[0], offs)
    terms = tiles.tiled(input).mT @ tiles.tiled(grad)
    return grouped_product(grad, weight.mT, offs), torch.zeros_like(weight).index_add(0, tiles.experts, terms)
