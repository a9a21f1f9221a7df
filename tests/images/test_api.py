"""Images through the API, with a host of our own to fetch from."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outrider import LLM, SamplingParams
from outrider.serve_app.images import fetching
from outrider.workers.multimodal.encoder import Encoder
from tests.images.pictures import file_of, message, noise, part_of
from tests.servers import bare_server

CHAT, PHOTO = "/v1/chat/completions", noise(196, 84)
FIELDS = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
SMALL = {"cpu_threads": 1, "kv_cache_tokens": 1024, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def server(qwen):
    with bare_server(qwen.folder, allowed_media_domains=["127.0.0.1"], **SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def expected(qwen):
    [result] = LLM(qwen.folder, **SMALL).chat(message("a", PHOTO, "b", noise(56, 56)), SamplingParams(**FIELDS))
    return result


@pytest.fixture(scope="module")
def host():
    """It is also reachable as localhost, which the server is not allowed to fetch from."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            web.asked.append(self.headers["Host"].partition(":")[0])
            targets = {"/moved": "/photo", "/away": f"http://localhost:{web.server_port}/photo", "/loop": "/loop"}
            self.send_response(302 if self.path in targets else 404 if self.path == "/missing" else 200)
            self.send_header("Location", targets.get(self.path, ""))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(file_of(PHOTO))
                while self.path in ("/slow", "/endless"):
                    self.wfile.write(b"x" if self.path == "/slow" else bytes(1 << 20))
                    time.sleep(0.05 if self.path == "/slow" else 0)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.asked, web.url = [], f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield web
        web.shutdown()


def ask(server, first):
    body = FIELDS | {"messages": message("a", first, "b", noise(56, 56)), "return_token_ids": True}
    return server.call(CHAT, body)[:2]


def test_a_junk_exif_header_changes_no_answer(server, expected):
    _, reply = ask(server, part_of(file_of(PHOTO, exif=b"Exif\0\0not a header")))
    assert reply["choices"][0]["token_ids"] == expected.outputs[0].token_ids


def test_data_urls_and_allowed_hosts(server, host, expected):
    for source in (PHOTO, f"{host.url}/photo", f"{host.url}/moved"):
        _, reply = ask(server, part_of(source))
        assert reply["choices"][0]["token_ids"] == expected.outputs[0].token_ids
    messages = message("a", PHOTO, "b", noise(56, 56))
    assert server.call("/tokenize", {"messages": messages})[1]["tokens"] == expected.prompt_token_ids
    with server.client.chat.completions.stream(
        model="tiny", messages=messages, extra_body=FIELDS | {"stop": "zzz"}
    ) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == expected.outputs[0].text


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("/away", "the host 'localhost' is not one of --allowed-media-domains"),
        ("/loop", "redirected more than 5 times"),
        ("/missing", "answered 404"),
        ("/endless", "48 MiB in all"),
        ("/slow", "did not arrive within"),
    ],
)
def test_limits_of_fetching(server, host, monkeypatch, path, problem):
    monkeypatch.setattr(fetching, "FETCH_TIMEOUT_S", 0.5 if path == "/slow" else 20)
    status, reply = ask(server, part_of(host.url + path))
    assert status == 400 and problem in reply["error"]["message"] and set(host.asked) == {"127.0.0.1"}


def test_other_hosts_and_files_are_never_opened(server, host, tmp_path):
    (tmp_path / "photo.png").write_bytes(file_of(PHOTO))
    host.asked.clear()
    there = f"localhost:{host.server_port}/photo"
    for url in (
        f"http://{there}",
        f"http://127.0.0.1@{there}",
        f"file://{tmp_path}/photo.png",
        f"{tmp_path}/photo.png",
    ):
        assert ask(server, part_of(url))[0] == 400
    assert host.asked == []


@pytest.mark.parametrize(
    ("pieces", "problem"),
    [
        ([PHOTO, part_of(file_of(PHOTO)[:-900])], "image 2 is broken"),
        ([part_of("data:image/png;base64,é")], "image 1 is not valid base64"),
        ([part_of("data:image/png,abc")], "image 1 must be a URL of the form"),
        ([noise(4000, 2)], "image 1 does not suit this model"),
        ([PHOTO, "<|image_pad|>"], "have 1 image(s) and 2 of <|image_pad|>"),
        ([noise(224, 224)] * 5, "image 4 takes the prompt past"),
        ([PHOTO] * 65, "up to 64 images"),
        ([{"type": "image_url", "image_url": {}}], "messages[0].content[0].image_url.url: Field required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_a_400(server, pieces, problem):
    status, reply, _ = server.call(CHAT, {"messages": message(*pieces)})
    assert status == 400 and problem in reply["error"]["message"]


def test_a_text_model_says_so_before_it_fetches(tiny_model, host):
    host.asked.clear()
    with bare_server(tiny_model, allowed_media_domains=["127.0.0.1"], **SMALL) as server:
        status, reply = ask(server, part_of(f"{host.url}/photo"))
    assert status == 400 and "reads only text" in reply["error"]["message"] and host.asked == []


@pytest.mark.parametrize("entrance", ["decode", "prefill"])
def test_across_a_handoff_only_the_prefill_side_encodes(qwen, expected, monkeypatch, entrance):
    encoders, start = set(), Encoder.start
    monkeypatch.setattr(Encoder, "start", lambda encoder, *rest: encoders.add(encoder) or start(encoder, *rest))
    pools = {"prefill_replicas": 1, "pd_min_prompt_tokens": 1, "pd_entrance": entrance, "tensor_parallel_size": 2}
    with bare_server(qwen.folder, prefill_tensor_parallel_size=1, **pools, **SMALL) as server:
        _, reply = ask(server, PHOTO)
    assert reply["metrics"]["disaggregated"] and len(encoders) == 1
    assert reply["choices"][0]["token_ids"] == expected.outputs[0].token_ids
