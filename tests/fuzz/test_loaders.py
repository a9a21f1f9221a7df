"""A damaged GGUF file or quantized checkpoint loads, or is refused in words, under a cap on memory and time."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import struct
import traceback
from concurrent.futures import ProcessPoolExecutor

import gguf
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.kernels.reference import ReferenceOps
from outrider.workers.checkpoint.gguf import converted
from outrider.workers.core.errors import StartupError
from tests.fuzz.damage import SCALE, damaged, quickly
from tests.tiny import engine_for
from tests.workers.gguf.convert_families import STORED as CONVERTED
from tests.workers.gguf.writing import save_twins
from tests.workers.layers.published import STORED, copy_of

SMALL = {"kv_cache_tokens": 64, "max_num_seqs": 1, "max_num_batched_tokens": 4, "speculation": {"method": "none"}}
NUMBERS = [0, 1, 3, 7, 255, 65_537, 2**24, 2**31 - 1, 2**31, 2**32 - 1]


def damaged_gguf(rng, folder):
    """Mostly in a key's value or a tensor's description, since most of a header is its vocabulary."""
    settings = {}
    if rng.random() < 0.4:
        source = folder.parent / "whole.gguf"
    else:
        source, settings = rng.choice(sorted(CONVERTED.glob("*.gguf"))), {"tokenizer": str(folder.parent / "twin")}
    reader, content = gguf.GGUFReader(source), bytearray(source.read_bytes())
    field = rng.choice([*reader.fields.values()] * 3 + [tensor.field for tensor in reader.tensors])
    part = rng.randrange(len(field.parts)) if rng.random() < 0.3 else len(field.parts) - 1
    at = field.offset + sum(one.nbytes for one in field.parts[:part])
    patch = struct.pack("<I", rng.choice(NUMBERS))[: field.parts[part].nbytes]
    content[at : at + len(patch)] = patch
    (folder / "model.gguf").write_bytes(content)
    return folder / "model.gguf", settings, f"{source.name}: part {part} of {field.name} = {patch}"


def damaged_checkpoint(rng, folder):
    model = copy_of(name := rng.choice(sorted(os.listdir(STORED))), folder)
    if rng.random() < 0.6:
        path = rng.choice([model / "config.json", *sorted(model.glob("*quant*.json"))])
        content = json.loads(path.read_text())
        key = "quantization_config" if path.name == "config.json" else None
        changed, done = damaged({key: content[key]} if key in content else content, rng)
        path.write_text(json.dumps(content | changed if key else changed))
        return model, {}, f"{name}: {path.name}: {done}"
    tensors = load_file(model / "model.safetensors")
    key = rng.choice(sorted(tensors))
    tensor = tensors.pop(key)
    edits = {
        "gone": lambda: None,
        "flat": tensor.flatten,
        "deeper": lambda: tensor[None],
        "short": lambda: torch.atleast_1d(tensor)[:-1],
        "narrow": lambda: torch.atleast_1d(tensor)[..., :1],
        "bytes": lambda: torch.ones(tensor.shape, dtype=torch.uint8),
        "floats": lambda: torch.ones(tensor.shape),
        "huge": lambda: torch.full(tensor.shape, 2**30, dtype=torch.int32),
    }
    edited = edits[how := rng.choice(list(edits))]()
    save_file(tensors | ({} if edited is None else {key: edited.clone().contiguous()}), model / "model.safetensors")
    return model, {}, f"{name}: {key} is {how}"


def faults_of(damage, root):
    """In a process of its own, for the caps. Returns those, and how many files were refused."""
    torch.set_num_threads(1)
    converted.cache_root = lambda: root / "converted"
    ops = ReferenceOps(torch.device("cpu"))
    engine_for(save_twins(root / "twin", types="Q8_0").write(root / "whole.gguf"), ops=ops, **SMALL)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30), resource.RLIM_INFINITY))
    signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it does not end"))
    faults, num_refused = [], 0
    for seed in range(30 * SCALE):
        (folder := root / "case").mkdir()
        model, settings, what = damage(random.Random(seed), folder)
        signal.setitimer(signal.ITIMER_PROF, 10)
        try:
            with quickly("it is slow"):
                try:
                    engine_for(model, ops=ops, **settings, **SMALL)
                except StartupError:
                    num_refused += 1
        except BaseException as error:
            where = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ][-1]
            faults.append(f"{seed} {what}: {error!r:.150} at {where.filename.rpartition('/')[2]}:{where.lineno}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        shutil.rmtree(folder)
    return faults, num_refused


@pytest.mark.parametrize("damage", [damaged_gguf, damaged_checkpoint])
def test_a_damaged_model_loads_or_is_refused_in_words(tmp_path, damage):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        faults, num_refused = pool.submit(faults_of, damage, tmp_path).result()
    assert not faults, "\n".join(faults)
    assert 0 < num_refused < 30 * SCALE
