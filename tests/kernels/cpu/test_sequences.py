"""The kernels on the sequences' tables, against plain torch."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from outrider.kernels import sequences
from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.interface import NO_TOKEN, RowPlan, SequenceTables
from tests.kernels.scenes import ints

ours = NumbaOps(threads=1)


@pytest.fixture
def tables():
    torch.manual_seed(0)
    tokens, blocks, lengths = (torch.randint(20, shape, dtype=torch.int32) for shape in ((5, 48), (5, 12), (5,)))
    return SequenceTables(tokens, blocks, lengths, block_size=4)


def test_rows_are_laid_out_alike(tables):
    nodes = torch.randint(-2, 9, (4, 30))
    plan = RowPlan(nodes, torch.randint(5, (3, 30)), torch.randint(5, (2, 7)), torch.randint(30, (8,)))
    assert_close(ours.lay_out(plan, tables), sequences.lay_out(plan, tables))


def test_the_tables_are_updated_alike(tables):
    before, expected = deepcopy(tables), deepcopy(tables)
    req_indices, roots = ints([3, 3, 3, 3, 0, 4, 4]), ints([0, 0, 0, 0, 4, 5, 5])
    positions, paths = ints([9, 10, 10, 11, 30, 2, 3]), ints([0, 2, 3, -1, 0, 0, -1])
    tokens = ints([101, 102, 103, 104, NO_TOKEN, 106, 107])
    results = []
    for ops, updated in ((ours, tables), (sequences, expected)):
        ops.advance(updated, torch.tensor([4, 1, 4]), torch.tensor([1, 7, 2]))
        rows = ops.append_accepted(updated, req_indices, positions, roots, tokens, paths)
        results.append((rows, updated.tokens, updated.lengths))
    assert_close(*results)
    assert tables.tokens[3, 9:12].tolist() == [101, 103, 104]
    assert (tables.lengths - before.lengths).tolist() == [0, 7, 0, 2, 3]
