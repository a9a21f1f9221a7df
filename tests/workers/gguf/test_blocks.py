"""Every type of block against the `gguf` package's own dequantization."""

import gguf
import numpy as np
import pytest
import torch

from outrider.kernels.quantizing import dequantize
from outrider.workers.checkpoint.gguf.blocks import decode
from outrider.workers.checkpoint.gguf.header import QUANTIZED_TYPES
from outrider.workers.checkpoint.gguf.reader import read_header
from outrider.workers.checkpoint.gguf.weights import GGUFWeights
from tests.workers.gguf.writing import quantized, write_gguf

VALUES = np.random.default_rng(0).normal(0, 0.2, (12, 768)).astype(np.float32)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_any_bytes_decode_to_the_same_bits_in_about_the_same_size(type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    data = np.random.default_rng(0).integers(0, 255, gguf.quant_shape_to_byte_shape((64, 768), kind), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, kind))
    weight = decode(type_name, data.copy(), torch.float16)
    numbers = ~expected.isnan()  # random bytes make some scales NaN
    assert torch.equal(weight.widened().isnan(), ~numbers)
    assert torch.equal(weight.widened()[numbers].view(torch.int32), expected[numbers].view(torch.int32))
    assert weight.codes.max() == 2**weight.bits - 1
    assert data.nbytes <= weight.nbytes <= 1.05 * data.nbytes


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16", *QUANTIZED_TYPES])
def test_a_rank_gets_exactly_its_rows_or_columns(tmp_path, type_name):
    data = quantized(VALUES, type_name)
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]))
    parts = [write_gguf(tmp_path / "a.gguf", {"general.architecture": "llama"}, {"w": (data, type_name)})]
    tensors = read_header(parts).tensors
    cuts = [(0, 768), (256, 768), (0, 288), (288, 544), (336, 768), (100, 300)]
    for rows, columns in [(range(5, 6), range(768)), *((range(12), range(*cut)) for cut in cuts)]:
        weight = GGUFWeights(parts, dict(tensors), None).take_matrix("w", VALUES.shape, rows, columns, torch.float16)
        assert torch.equal(dequantize(weight, torch.float32), expected[rows][:, columns])
