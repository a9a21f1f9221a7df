"""The page at `/`, in a real browser."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.browser import CHROMIUM, chromium
from tests.images.pictures import file_of, noise, save_qwen_vl
from tests.servers import bare_server, wait_until
from tests.tiny import TEMPLATE

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
expect.set_options(timeout=30_000)

HTML = "<img src=x onerror=alert(1)><b>né 日本</b> <b>né 日本</b>"
MARKDOWN = """# Hi
**a *b* c** `<i>` 2*3*4 [x](javascript:1) ![y](http://a.b/c)
1. one
   - two
2. ```py
   a = "**"

   b
   ```

|h|k|
|-|-|
|1|2|
> q"""
SIZES = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 360, "height": 640}}
SLOW = {"ignore_eos": True, "speculation": False, "logit_bias": {"64": 100}}
PICTURE = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(noise(56, 56))}


@pytest.fixture(scope="module")
def server(tiny_model):
    thinking = {"chat_template": TEMPLATE + "<think>{{ '</think>' if not think }}", "reasoning_parser": "qwen3"}
    options = {"api_key": "secret", "cpu_threads": 1, "speculative_config": {"adaptive": False}}
    with bare_server(tiny_model, **options, **thinking) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, server, size="desktop"):
    """The page's `sent` holds the bodies of its generations, and `added` is put into each on the way."""
    with browser.new_context(viewport=SIZES[size], permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        urls, errors, page.sent, page.added = [], [], [], {}

        def pass_on(route):
            page.sent.append(route.request.post_data_json)
            route.continue_(post_data=page.sent[-1] | page.added)

        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.route("**/chat/completions", pass_on)
        page.goto(server.url)
        if server.key:
            expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
            page.get_by_label("API key").fill(server.key)
        expect(page.locator("#model")).to_have_value("tiny")
        expect(page.locator("#error")).to_be_empty()
        try:
            yield page
        finally:
            server.step_delay = 0
        assert not errors and all(url.startswith(f"{server.url}/") for url in urls)


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        yield page


def start(page, button, message=None):
    if message:
        page.get_by_label("Message").fill(message)
    page.get_by_role("button", name=button, exact=True).click()


def press(page, button, message=None):
    start(page, button, message)
    expect(page.locator("#send")).to_be_enabled()


def reply_with(page, text):
    page.added = {"structured_outputs": {"choice": [text]}, "max_tokens": len(text.encode()) + 1}


def history(page):
    return [message["content"] for message in page.sent[-1]["messages"]]


def test_html_stays_text_and_drafts_are_coloured(page):
    reply_with(page, HTML)
    page.get_by_label("Prediction").fill(HTML)
    press(page, "Send", HTML)
    assert page.locator(".user, .reply").all_text_contents() == [HTML, HTML]
    assert page.locator("#chat img, #chat b").count() == 0
    colours = page.locator(".reply span").evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    assert len(set(colours)) > 1
    expect(page.locator("#legend")).to_contain_text(page.locator(".reply span[title]").first.get_attribute("title"))
    assert float(page.locator("#stride").text_content()) > 1 and float(page.locator("#speed").text_content()) > 0
    expect(page.locator("#replicas")).to_contain_text("mixed · ready")


def test_markdown_is_rendered_and_copied(page):
    reply_with(page, MARKDOWN)
    press(page, "Send", "a")
    found = {
        selector: page.locator(f".reply {selector}").all_text_contents()
        for selector in ("h3", "strong", "em", "p > code", "a", "ol ul li", "ol pre", "td", "blockquote", "img")
    }
    assert list(found.values()) == [
        *(["Hi"], ["a b c"], ["b"], ["<i>"], ["y"], ["two"], ['a = "**"\n\nb'], ["1", "2"], ["q"], [])
    ]
    for button, text in zip(page.get_by_role("button", name="Cop").all(), ('a = "**"\n\nb', MARKDOWN), strict=True):
        button.click()
        expect(button).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_reasoning_is_folded_and_a_reply_at_the_limit_says_so(page):
    page.added = SLOW | {"chat_template_kwargs": {"think": True}, "thinking_token_budget": 5}
    press(page, "Send", "a")
    expect(page.locator("details > div")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator("details > div")).to_be_visible()
    expect(page.locator(".reply")).to_contain_text("aaaaaaaa")
    expect(page.locator(".ending")).to_contain_text("limit of Most tokens")
    assert "think>" not in page.locator("#turns").text_content()


def test_the_chat_and_settings_survive_a_reload_and_reach_another_tab(page, server):
    reply_with(page, "fine")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0,5")
    other = page.context.new_page()
    other.goto(server.url)
    press(page, "Send", "one")
    expect(other.locator(".reply")).to_have_text("fine")
    page.get_by_label("Message").fill("two")
    page.reload()
    expect(page.locator(".reply")).to_have_text("fine")
    press(page, "Send")
    assert (history(page), page.sent[-1]["temperature"]) == (["Be brief.", "one", "fine", "two"], 0.5)
    press(page, "New chat")
    expect(other.locator(".reply")).to_have_count(0)


def test_compare_runs_one_seed_under_two_salts_and_sees_a_difference(page):
    page.get_by_label("Temperature").fill("1")
    page.added = {"min_tokens": 20}
    press(page, "Compare", "abc abc")
    off, on = page.sent
    assert (off["speculation"], on["speculation"]) == (False, True)
    assert off["seed"] == on["seed"] and off["cache_salt"] != on["cache_salt"]
    expect(page.locator(".verdict")).to_contain_text("The texts match.")
    assert all(title.endswith(" s") for title in page.locator(".pair .side > h2").all_text_contents())

    page.added |= {"seed": None}
    press(page, "Compare")
    expect(page.locator(".verdict")).to_contain_text("The texts differ.")
    assert history(page) == ["abc abc"]


@pytest.mark.parametrize("button", ["Send", "Compare"])
def test_a_refused_message_is_given_back_and_leaves_no_trace(page, button):
    press(page, button, "x" * 300)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model's context of 256 tokens")
    assert page.get_by_label("Message").input_value() == "x" * 300 and page.locator("#turns > *").count() == 0
    page.get_by_label("Message").fill("x" * 200)
    expect(page.locator("#error")).to_be_empty()
    press(page, button)
    expect(page.get_by_role("alert")).to_contain_text("Lower Most tokens")
    press(page, button, "short")
    assert history(page) == ["short"]


def test_a_stopped_comparisons_reply_stays_in_the_history_and_frees_the_replica(page, server):
    page.added, server.step_delay = SLOW, 0.2
    start(page, "Compare", "abc")
    expect(page.locator(".reply").first).to_contain_text("aa")
    expect(page.locator("#replicas")).to_contain_text("1 running")
    press(page, "Stop")
    expect(page.locator("#replicas")).to_contain_text("0 running")
    expect(page.locator(".ending").first).to_have_text("Stopped before the end.")
    shown, server.step_delay = page.locator(".reply").first.text_content(), 0
    press(page, "Send", "more")
    assert history(page) == ["abc", shown, "more"]


def test_waiting_shows_and_what_is_typed_meanwhile_stays_apart(page):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    start(page, "Send", "first")
    expect(page.get_by_text("Waiting for the first words")).to_be_visible()
    page.get_by_label("Message").fill("second")
    press(page, "Stop")
    expect(page.locator("#unsent")).to_contain_text("first")
    press(page, "Send")
    assert history(page) == ["second"]
    press(page, "Edit")
    expect(page.get_by_label("Message")).to_have_value("first")


@pytest.mark.parametrize(("label", "texts"), [("Temperature", ["", "warm", "-1"]), ("Most tokens", ["", "0", "1.5"])])
def test_a_setting_that_cannot_be_read_is_named_until_it_is_mended(page, label, texts):
    for text in texts:
        page.get_by_label(label).fill(text)
        press(page, "Send", "a")
        expect(page.get_by_role("alert")).to_contain_text(f"{label} must be")
    page.get_by_label(label).fill("1")
    expect(page.locator("#error")).to_be_empty()
    assert not page.sent and page.get_by_label("Message").input_value() == "a"


@pytest.mark.parametrize("size", SIZES)
def test_the_view_follows_the_reply_until_the_reader_scrolls_away(browser, server, size):
    with opened(browser, server, size) as page:
        reply_with(page, "a\n\n" * 50 + "end")
        page.added["speculation"], server.step_delay = False, 0.02
        start(page, "Send", "m\n" * 27)
        expect(page.locator(".reply p").nth(20)).to_be_in_viewport()
        expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
        page.locator("#chat").evaluate("chat => chat.scrollTop = 0")
        expect(page.locator("#send")).to_be_enabled()
        assert page.locator("#chat").evaluate("chat => chat.scrollTop") == 0
        assert page.evaluate("document.documentElement.scrollWidth") == SIZES[size]["width"]
        if size == "phone":
            press(page, "Settings")
        expect(page.get_by_label("System prompt")).to_be_in_viewport()


def test_images_are_sent_kept_and_refused_by_a_model_that_reads_only_text(browser, page, tmp_path):
    page.locator("#files").set_input_files(PICTURE | {"buffer": b"no image"})
    expect(page.get_by_role("alert")).to_contain_text("a.png is not an image")
    page.locator("#files").set_input_files(PICTURE)
    expect(page.locator("#attachments img")).to_be_visible()
    press(page, "Send", "what?")
    expect(page.get_by_role("alert")).to_contain_text("reads only text")
    page.get_by_label("Remove image 1").click()
    expect(page.locator("#error")).to_be_empty()

    save_qwen_vl(tmp_path)
    with bare_server(tmp_path, kv_cache_tokens=1024) as seeing, opened(browser, seeing) as other:
        other.locator("#files").set_input_files(PICTURE)
        expect(other.locator("#attachments img")).to_be_visible()
        press(other, "Send", "what?")
        assert [part["type"] for part in history(other)[0]] == ["image_url", "text"]
        other.reload()
        assert wait_until(lambda: other.locator(".user img").evaluate("image => image.naturalWidth")) == 56
