import ast
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_kernels_is_no_package_that_could_hide_the_one_transformers_needs():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_every_source_folder_is_in_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_the_engine_runs_on_a_bare_torch_and_transformers_image(tiny_model):
    code = """
import sys
sys.modules.update(dict.fromkeys("ray pydantic fastapi numba llvmlite msgspec aiohttp llguidance".split()))
from outrider import LLM, SamplingParams
llm = LLM(sys.argv[1], max_num_batched_tokens=8, max_model_len=64, device="cpu")
print(len(llm.generate("abc", SamplingParams(max_tokens=5, ignore_eos=True))[0].outputs[0].token_ids))
"""
    done = subprocess.run([sys.executable, "-c", code, tiny_model], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "5\n", done.stderr
    assert "numba is not installed" in done.stderr


def test_no_class_name_is_defined_twice():
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"].values()
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert len(counts) > 100 and [name for name, count in counts.items() if count > 1] == []
