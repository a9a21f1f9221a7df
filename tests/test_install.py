"""What the package declares, what the images are built from, and which torch `make serve` takes."""

import ast
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import sentencepiece
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.vocabulary import read_vocabulary
from tests.tiny import VOCAB, edit_json, save_model, save_tokenizer

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SENTENCE = "The sky is blue"


def package_files():
    """Each file of the source folders, by its name in the wheel."""
    return {
        "/".join([*package.split("."), *file.relative_to(ROOT / folder).parts]): file
        for package, folder in PROJECT["tool"]["setuptools"]["package-dir"].items()
        for file in (ROOT / folder).rglob("[!.]*")
        if file.is_file() and "__pycache__" not in file.parts
    }


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_library_that_the_source_imports_is_declared():
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["project"]["dependencies"]}
    provided = {
        module
        for module, distributions in packages_distributions().items()
        if declared.intersection(map(canonicalize_name, distributions))
    }
    imported = {module for file in package_files().values() if file.suffix == ".py" for module in imported_by(file)}
    assert imported - provided - sys.stdlib_module_names == {"triton"}  # which a GPU build of torch brings


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path):
    save_model(tmp_path)
    save_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    table = read_vocabulary(tmp_path, VOCAB).token_bytes
    tokens = Tokenizer(tmp_path, 256).encode(SENTENCE)
    assert b"".join(table[token] for token in tokens).decode() == SENTENCE


def test_a_checkpoint_with_only_a_sentencepiece_model_gets_its_tokens(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([SENTENCE, "The sea is green"]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        minloglevel=2,
    )
    save_model(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    table = read_vocabulary(tmp_path, 290).token_bytes
    tokens = Tokenizer(tmp_path, 256).encode(SENTENCE, add_special_tokens=False)
    assert tokens == sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(SENTENCE)
    assert b"".join(table[token] for token in tokens).decode() == f" {SENTENCE}"


def test_the_files_that_docker_admits_build_a_whole_wheel(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / "docker" / "Dockerfile.dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, context)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, context]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == set(package_files())


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("system", "nvidia_smi", "flags", "build"),
    [
        ("Linux", "exit 9", [], "cpu"),
        ("Linux", "echo GPU 0", [], None),
        ("Linux", "echo GPU 0", ["TORCH_BUILD=cu126"], "cu126"),
        ("Linux", "exit 9", ["TORCH_BUILD=pypi"], None),
        ("Darwin", "exit 127", [], None),
    ],
)
def test_make_serve_takes_the_torch_that_suits_the_machine(tmp_path, system, nvidia_smi, flags, build):
    for name, script in {"uname": f"echo {system}", "nvidia-smi": nvidia_smi}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    plan = subprocess.check_output(
        ["make", "--dry-run", "--always-make", "serve", *flags], cwd=ROOT, env=env, text=True
    )
    assert re.findall(r"--index-url '\S+/whl/(\w+)' 'torch==[\d.]+\+\1'", plan) == ([build] if build else [])
    assert "[dev]" not in plan
