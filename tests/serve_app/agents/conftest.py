import os

import anthropic
import openai
import pytest

from outrider.serve_app.routing.router import Router
from tests.scripted import AGENT_TEMPLATE, Script
from tests.servers import bare_server
from tests.tiny import save_model, save_tokenizer

# Or these would contact their makers.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
KEYS = ["first", "second"]


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("agent"), max_position_embeddings=2048)
    save_tokenizer(folder, AGENT_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(agent_model):
    """With no flag for its parsers. Its clients check every reply against their own types."""
    with bare_server(agent_model, api_key=KEYS, served_model_name="org/tiny", kv_cache_tokens=8192) as server:
        options = {"api_key": KEYS[0], "max_retries": 0, "_strict_response_validation": True}
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", **options)
        server.anthropic = anthropic.Anthropic(base_url=server.url, **options)
        yield server


@pytest.fixture
def script(agent_model, monkeypatch):
    monkeypatch.setattr(Router, "submit", (script := Script(agent_model)).submit)
    return script
