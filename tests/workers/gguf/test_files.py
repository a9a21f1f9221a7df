"""Which file a name means, which files are refused, and what is kept in the cache."""

import hashlib
import json
import os
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

from outrider.serve_app.generation.pooling import read_pooling
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.checkpoint.files import ModelFiles
from outrider.workers.checkpoint.fingerprint import weights_digest
from outrider.workers.checkpoint.gguf import conversion
from outrider.workers.core.config import EngineConfig
from outrider.workers.core.errors import StartupError
from tests.ranks import together
from tests.tiny import EOS
from tests.workers.gguf.test_models import exact_logits
from tests.workers.gguf.writing import save_twins

COMMIT = "c" * 40
HUGE = struct.pack("<Q", 2**62)


def opened(model, **settings):
    return Checkpoint(EngineConfig(model=str(model), **settings))


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return save_twins(tmp_path_factory.mktemp("plain"), types="Q8_0")


@pytest.fixture
def file(twins, tmp_path):
    return twins.write(tmp_path / "models" / "tiny.gguf")


def write_parts(twins, path):
    twins.write(path, split_max_tensors=11, small_first_shard=True)
    return sorted(path.parent.glob(f"{path.stem}-*.gguf"))


def test_a_split_model_is_the_whole_one(twins, file, tmp_path):
    parts = write_parts(twins, tmp_path / "split" / "tiny.gguf")
    assert len(parts) == 3
    for name in (parts[0], parts[2], parts[0].parent):
        assert opened(name).weight_files() == parts
    assert torch.equal(exact_logits(parts[0]), exact_logits(file))
    assert weights_digest(opened(parts[0])) == weights_digest(opened(file))


def test_a_missing_a_misplaced_and_a_renamed_part_are_named(twins, tmp_path):
    first, second, third = write_parts(twins, tmp_path / "tiny.gguf")
    third.replace(second)
    with pytest.raises(StartupError, match=f"lacks {third.name}, which is one of the model's 3 parts"):
        opened(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(StartupError, match=f"{second.name}: it is part 3 of 3"):
        opened(first)
    with pytest.raises(StartupError, match=r"must end in -00001-of-00003\.gguf"):
        opened(first.rename(tmp_path / "other.gguf"))


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":F16", "m.f16.gguf"),
        (":Q8_0", "Q8_0/m.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_picks_a_file(twins, tmp_path, tag, expected):
    names = "m-Q4_K_M m-UD-Q4_K_M m-UD-Q4_K_XL m-BF16 m.f16 Q8_0/m mmproj-F16 mtp-m-Q8_0"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.gguf").touch()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    twins.write(tmp_path / expected)
    assert opened(f"{tmp_path}{tag}").pinned_name == str(tmp_path / expected)


def test_a_name_that_fits_no_file_or_several_is_refused(tmp_path):
    for name in ("one-Q4_0.gguf", "other-Q4_0.gguf"):
        (tmp_path / name).touch()
    reasons = {"": "several GGUF models", ":Q4_0": "several files", ":Q4": "no GGUF file with the tag Q4"}
    for tag, reason in reasons.items():
        with pytest.raises(StartupError, match=f"{reason}.* It has one-Q4_0.gguf, other-Q4_0.gguf"):
            opened(f"{tmp_path}{tag}")
    with pytest.raises(StartupError, match=r"third\.gguf: no such file"):
        opened(tmp_path / "third.gguf")


def test_safetensors_go_before_a_gguf_file_beside_them(tmp_path):
    twins = save_twins(tmp_path)
    twins.write(tmp_path / "tiny-F32.gguf")
    assert [opened(name).weight_files()[0].suffix for name in (tmp_path, f"{tmp_path}:F32")] == [
        ".safetensors",
        ".gguf",
    ]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub that serves a folder as some/model. It notes the files that are fetched."""
    folder = tmp_path / "served"
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.split("/", 5)[-1]
            body = file.read_bytes() if file.is_file() else b""
            if self.path.startswith("/api/models/some/model"):
                siblings = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*.*")]
                body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if self.path.endswith(".gguf"):
                fetched.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, fetched
        server.shutdown()


def test_only_the_tagged_file_is_fetched_and_then_serves_offline(twins, hub, tmp_path, monkeypatch):
    folder, fetched = hub
    parts = write_parts(twins, folder / "Q8_0" / "tiny-Q8_0.gguf")
    twins.write(folder / "tiny-Q4_K_M.gguf")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    cache = {"download_dir": str(tmp_path / "hub")}
    tagged = opened("some/model:Q8_0", **cache)
    assert fetched == [part.name for part in parts]
    assert (tagged.pinned_name, tagged.revision) == (f"some/model:Q8_0/{parts[0].name}", COMMIT)
    assert opened("some/model", **cache).pinned_name == "some/model:tiny-Q4_K_M.gguf"
    with pytest.raises(StartupError, match="no GGUF file with the tag Q2_K"):
        opened("some/model:Q2_K", **cache)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert opened("some/model:Q8_0", **cache).weight_files() == tagged.weight_files()
    assert opened(tagged.pinned_name, revision=COMMIT, **cache).weight_files() == tagged.weight_files()
    assert opened("some/model", **cache).pinned_name == "some/model:tiny-Q4_K_M.gguf"
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE is set"):
        opened("some/other:Q8_0", **cache)


def test_a_tokenizer_is_fetched_with_no_weights(twins, file, hub, tmp_path):
    hub[0].symlink_to(twins.folder)
    checkpoint = opened(file, tokenizer="some/model", download_dir=str(tmp_path / "hub"))
    fetched = {file.name for file in checkpoint.tokenizer_folder.iterdir()}
    assert fetched == {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "architecture 'mamba' is not supported; these are: llama"),
        ({"keys": {"general.type": "adapter"}}, "general.type is 'adapter'"),
        ({"keys": {"prism.hadamard.version": 1}}, "weights are rotated"),
        ({"keys": {"llama.block_count": None}}, "llama.block_count is missing"),
        ({"keys": {"llama.block_count": 2**24}}, "llama.block_count is 16777216"),
        ({"keys": {"llama.attention.head_count_kv": [2, 1]}}, "head_count_kv must be a whole number"),
        ({"keys": {"llama.attention.head_count": 0}}, "head_count is 0"),
        ({"keys": {"llama.attention.key_length": 2**20}}, "heads of one size"),
        ({"keys": {"llama.attention.causal": False}}, "looks both ways"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "rope type 'longrope'"),
        ({"keys": {"tokenizer.ggml.token_type": [1]}}, "260 tokens, and 1 token types"),
        ({"keys": {"split.tensors.count": 22}}, "21 tensors, and should have 22"),
        (
            {"tensors": {"output.weight": (np.zeros((2, 66), np.uint8), "IQ2_XXS")}},
            "output.weight has the type IQ2_XXS",
        ),
        ({"tensors": {"blk.0.attn_q.scale": (np.ones(1, np.float32), "F32")}}, "no place for blk.0.attn_q.scale"),
        ({"tensors": {"rope_freqs.weight": (np.zeros(8, np.float32), "F32")}}, "a positive divisor"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_we_cannot_run_is_refused_from_the_header(twins, tmp_path, changes, reason):
    with pytest.raises(StartupError, match=reason):
        opened(twins.write(tmp_path / "a.gguf", **changes))


@pytest.mark.parametrize(
    ("after", "offset", "patch", "reason"),
    [
        (b"", 0, b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF", 0, b"\x09", "version 9"),
        (b"GGUF", 4, HUGE, "claims .* tensors"),
        (b"GGUF", 12, HUGE, "claims .* keys"),
        (b"GGUF", 20, HUGE, "runs past the file's end"),
        (b"tokenizer.ggml.token_type", 8, HUGE, "claims .* items of arrays"),
        (b"tokenizer.ggml.token_type", 8, struct.pack("<Q", 10**6), "runs past the file's end"),
        (b"tokenizer.ggml.token_type", 4, b"\x09", "array of arrays"),
        (b"tokenizer.ggml.token_type", 0, b"\x63", "header is damaged"),
        (b"token_embd.weight", 0, b"\xff\xff\xff\xff", "runs past the file's end"),
        (b"token_embd.weight", 4, b"\x41", "which no Q8_0 tensor can have"),
        (b"token_embd.weight", 12, HUGE, "cut off: token_embd.weight ends"),
        (b"token_embd.weight", 20, b"\x63", "token_embd.weight has the type number 99"),
        (b"token_embd.weight", 24, b"\xff" * 8, "cut off: token_embd.weight ends"),
    ],
)
def test_a_damaged_header_is_refused(file, after, offset, patch, reason):
    content = bytearray(file.read_bytes())
    start = content.index(after) + len(after) + offset
    content[start : start + len(patch)] = patch
    file.write_bytes(content)
    with pytest.raises(StartupError, match=f"tiny.gguf: .*{reason}"):
        opened(file)


def test_a_file_is_refused_wherever_it_is_cut_off(file):
    opened(file)  # what the cache then has must not hide it
    for size in (file.stat().st_size - 40, 20_000, 3000, 30, 6):
        os.truncate(file, size)
        with pytest.raises(StartupError, match=r"tiny\.gguf: .*cut off"):
            opened(file)


def test_sampling_defaults_stop_tokens_and_pooling_come_from_the_keys(twins, tmp_path):
    keys = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.05,
        "general.sampling.mirostat": 2,
        "tokenizer.ggml.eot_token_id": 5,
        "tokenizer.ggml.tokens": [*twins.keys["tokenizer.ggml.tokens"][:258], "<|im_end|>", "<|end|>"],
        "tokenizer.ggml.token_type": [*twins.keys["tokenizer.ggml.token_type"][:258], 3, 1],
        "llama.pooling_type": 1,
    }
    checkpoint = opened(twins.write(tmp_path / "a.gguf", keys))
    defaults = checkpoint.defaults
    assert (defaults.temperature, defaults.top_k, defaults.repetition_penalty) == (0.7, 20, 1.05)
    assert defaults.eos_token_ids == {5, EOS, 258}
    assert [notice.split()[0] for notice in checkpoint.notices] == ["mirostat"]
    assert read_pooling(checkpoint, "auto") != read_pooling(checkpoint, "last")
    assert read_pooling(checkpoint, "auto") == read_pooling(checkpoint, "mean")


@pytest.mark.parametrize(("mlp_size", "multiple"), [(8192, 256), (768, 32), (8224, 32)])
def test_ranks_take_whole_large_blocks_if_an_mlp_has_many(twins, tmp_path, mlp_size, multiple):
    file = twins.write(tmp_path / "a.gguf", {"llama.feed_forward_length": mlp_size})
    assert opened(file).quant_config.input_multiple == multiple


def test_a_header_is_converted_once_and_again_when_it_changes(twins, file, cache, monkeypatch):
    assert {checkpoint.folder for checkpoint in together(opened, [file] * 3)} == set(cache.iterdir())
    assert list(file.parent.iterdir()) == [file]
    with monkeypatch.context() as patch:
        patch.delattr(conversion, "convert")
        assert opened(file).max_model_len == 256
    before = file.stat()
    twins.write(file, {"llama.context_length": 128})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(file).max_model_len == 128


def test_it_loads_when_the_cache_cannot_be_written(file, cache):
    cache.write_text("a file in the folder's place")
    assert opened(file).token_bytes[0] == b"!"


def test_a_missing_package_is_named(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(StartupError, match="pip install gguf"):
        opened(file)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("quantize_config.json", {"bits": 4}, {"bits": 4, "quant_method": "gptq"}),
        ("quantize_config.json", {"quant_method": "awq"}, {"quant_method": "awq"}),
        ("quant_config.json", {"w_bit": 4}, {"w_bit": 4, "quant_method": "awq"}),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8"}},
            {"quant_algo": "FP8", "quant_method": "modelopt"},
        ),
    ],
)
def test_older_files_of_quantization_settings_stand_in_for_the_configs(tmp_path, name, content, expected):
    (tmp_path / name).write_text(json.dumps(content))
    for config, settings in [({}, expected), ({"quantization_config": {"bits": 8}}, {"bits": 8})]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert ModelFiles(str(tmp_path), None, None).config["quantization_config"] == settings


def test_rope_settings_that_overflow_are_refused(twins, tmp_path):
    file = twins.write(tmp_path / "model.gguf", keys={"llama.rope.freq_base": 1e-44})
    with pytest.raises(StartupError, match="angles that are not finite"):
        opened(file).model_config.attentions[0].rope.table(256)
