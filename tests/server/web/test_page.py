"""The web page, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import EXPECTED, MODEL, PATIENCE, THREE_DRAFTS, reasoning_and_content, scripted

CHROMIUM = shutil.which("chromium")
SUM = EXPECTED["chats"][3]
QUESTION = SUM["request"]["messages"][0]["content"]
LOCKER = EXPECTED["chats"][-1]["request"]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


class Visitor:
    def __init__(self, page):
        self.page, self.urls, self.errors, self.bodies, self.extra = page, [], [], [], {}
        page.set_default_timeout(PATIENCE * 1000)
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.message))
        page.route("**/v1/chat/completions", self._forward)

    def _forward(self, route):
        """With `extra` fields, which steer the model."""
        self.bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps({"temperature": 0} | self.bodies[-1] | self.extra))

    def click(self, name):
        self.page.get_by_role("button", name=name).first.click()

    def set(self, **settings):
        self.page.evaluate("() => { document.getElementById('settings').open = true }")
        for name, value in settings.items():
            self.page.fill(f"[name={name}]", str(value))

    def send(self, text):
        self.page.get_by_label("Message", exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def answer(self):
        expect(self.page.locator("#send")).to_be_visible()
        return self.page.locator(".assistant").last

    def ask(self, text):
        self.send(text)
        return self.answer()


@pytest.fixture
def visit(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    visitor = Visitor(context.new_page())

    def go(server, path="/"):
        visitor.page.goto(server.url + path)
        return visitor

    yield go
    context.close()
    assert visitor.errors == []


def test_a_conversation_with_folded_reasoning_that_outlasts_a_reload(visit, server):
    visitor = visit(server)
    answer = visitor.ask(QUESTION)
    reasoning, content = reasoning_and_content(SUM)
    assert answer.locator(".content").inner_text() == content
    assert not answer.get_by_text(reasoning).is_visible()
    answer.get_by_text("Reasoning").click()
    assert answer.get_by_text(reasoning).is_visible()
    assert re.match(rf"{len(SUM['output_ids'])} tokens", answer.locator(".speed").inner_text())

    visitor.page.reload()
    answer.get_by_text("Reasoning").click()
    visitor.ask("Hello")
    assert [message["content"] for message in visitor.bodies[-1]["messages"]] == [QUESTION, content, "Hello"]
    assert visitor.page.get_by_text(reasoning).is_visible()
    visitor.click("New chat")
    visitor.ask("Hello")
    assert len(visitor.bodies[-1]["messages"]) == 1
    assert all(url.startswith((server.url, "data:")) for url in visitor.urls)


def test_markdown_is_shown_and_markup_stays_text(visit, server):
    markup = '<img src="/x" onerror="document.title=1">'
    text = f"# T\n\n**b** a<b & `c<&amp;>`\n\n- one\n- two\n\n```\n<i>\n```\n\n|h|\n|-|\n|d|\n\n{markup}\n\n"
    text += "[ok](https://example.com/?a&b) [no](javascript:void(0)) ![p](https://example.com/p.png) <b>x</b>"
    visitor = visit(server)
    visitor.extra = scripted(text)
    content = visitor.ask(markup).locator(".content")
    shown = {tag: content.locator(tag).all_inner_texts() for tag in ("h1", "strong", "code", "li", "pre", "td")}
    assert [each.strip() for each in shown.pop("pre")] == ["<i>", markup]
    assert shown == {"h1": ["T"], "strong": ["b"], "code": ["c<&amp;>"], "li": ["one", "two"], "td": ["d"]}
    assert all(part in content.inner_text() for part in ("a<b &", "[no](javascript:void(0))", "<b>x</b>"))
    links = [link.get_attribute("href") for link in content.locator("a").all()]
    assert links == ["https://example.com/?a&b", "https://example.com/p.png"]
    assert visitor.page.locator(".user").inner_text() == markup
    assert visitor.page.locator("#messages").locator("img, b, i").count() == 0


def test_stop_cancels_the_request_and_retry_asks_again(visit, server):
    visitor = visit(server)
    visitor.extra = {"ignore_eos": True, "max_tokens": 30_000}
    visitor.send(QUESTION)
    expect(visitor.page.locator(".speed")).to_contain_text("tokens/s")
    visitor.click("Stop")
    assert visitor.answer().locator(".error").inner_text() == "Stopped."
    server.wait_until_idle()
    visitor.extra = {}
    visitor.click("Retry")
    assert visitor.answer().locator(".content").inner_text() == reasoning_and_content(SUM)[1]
    assert visitor.bodies[0] == visitor.bodies[1]


def test_settings_reach_the_request_and_errors_are_shown(visit, server):
    visitor = visit(server)
    visitor.set(temperature=0.5, top_p=0.9, top_k=5, max_tokens=2, seed=7, system="Be brief.")
    assert "limit of tokens" in visitor.ask("Hello").inner_text()
    sent = visitor.bodies[-1]
    assert [sent[name] for name in ("temperature", "top_p", "top_k", "max_tokens", "seed")] == [0.5, 0.9, 5, 2, 7]
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
    visitor.set(max_tokens=10**8)
    visitor.send("Hello")
    expect(visitor.page.get_by_role("alert")).to_contain_text("maximum context length")
    visitor.set(tools="[")
    visitor.send("Hello")
    expect(visitor.page.get_by_role("alert")).to_contain_text("not JSON")


def test_a_refusal_leaves_the_conversation_as_it_was(visit, server):
    visitor = visit(server)
    visitor.ask(QUESTION)
    content = reasoning_and_content(SUM)[1]
    visitor.extra = {"max_tokens": 10**8}
    visitor.send("Too long")
    expect(visitor.page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(visitor.page.locator("#draft")).to_have_value("Too long")
    visitor.extra = {"top_p": 7}
    visitor.click("Retry")
    expect(visitor.page.get_by_role("alert")).to_contain_text("top_p")
    assert visitor.answer().locator(".content").inner_text() == content
    visitor.extra = {}
    visitor.ask("Hello")
    assert [message["content"] for message in visitor.bodies[-1]["messages"]] == [QUESTION, content, "Hello"]
    expect(visitor.page.get_by_role("alert", include_hidden=True)).to_be_empty()


def test_an_answer_that_a_reload_cuts_short_says_so(visit, server):
    visitor = visit(server)
    visitor.extra = {"ignore_eos": True, "max_tokens": 30_000}
    visitor.send(QUESTION)
    expect(visitor.page.locator(".speed")).to_contain_text("tokens/s")
    visitor.page.reload()
    assert visitor.answer().locator(".error").inner_text() != ""
    server.wait_until_idle()


def test_code_keeps_its_tabs_and_an_address_its_ampersands(visit, server):
    code, address = "all:\n\tcc\ta.c", "https://example.com/?a=1&b=2"
    visitor = visit(server)
    visitor.extra = scripted(f"{address} <{address}>\n\n```make\n{code}\n```\n\n- a\n\t- b\n\n```\n{code}")
    content = visitor.ask("Hello").locator(".content")
    assert [each.strip() for each in content.locator("pre").all_text_contents()] == [code, code]
    assert content.locator("a").all_text_contents() == [address, address]
    assert content.locator("li li").all_text_contents() == ["b"]


def test_a_tool_call_takes_its_result(visit, server):
    visitor = visit(server)
    visitor.set(tools=json.dumps(LOCKER["tools"]), max_tokens=60)
    call = visitor.ask(LOCKER["messages"][0]["content"]).locator(".call")
    assert call.locator("strong").inner_text() == "open_locker"
    arguments = server.json("/v1/chat/completions", LOCKER | {"temperature": 0})["choices"][0]["message"]["tool_calls"]
    assert call.locator("pre").inner_text() == arguments[0]["function"]["arguments"]
    call.get_by_label("Result").fill("open")
    visitor.click("Return")
    visitor.answer()
    asked, result = visitor.bodies[-1]["messages"][1:]
    assert result == {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "open"}


def test_it_asks_for_the_key_and_works_under_a_root_path(visit, serve):
    server = serve(MODEL, "--api-key", "right", "--root-path", "/llm", "--served-model-name", "<b>tiny")
    assert server.fetch("/status")[0] == 401
    visitor = visit(server, "/llm/")
    for question, key in (("needs its API key", "wrong"), ("is wrong", "right")):
        expect(visitor.page.get_by_role("dialog")).to_contain_text(question)
        visitor.page.fill("#key", key)
        visitor.click("Connect")
    expect(visitor.page.locator("#model")).to_have_text("<b>tiny")
    assert visitor.ask(QUESTION).locator(".content").inner_text() == reasoning_and_content(SUM)[1]
    assert all(url.startswith((f"{server.url}/llm/", "data:")) for url in visitor.urls)
    assert "/status 200" not in server.log()


def test_the_live_view_follows_a_pipeline_and_fits_a_phone(visit, serve):
    server = serve(MODEL, *THREE_DRAFTS, "-pp", "2", "--device-ids", "0,0")
    visitor = visit(server)
    page = visitor.page
    page.set_viewport_size({"width": 360, "height": 700})
    visitor.ask(QUESTION + " " + "x" * 200)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    assert not page.locator("#live").is_visible()
    visitor.click("Live")
    expect(page.locator(".rank")).to_have_count(2)
    expect(page.locator("#steps .decode").first).to_be_attached()

    metrics = server.metrics()
    accepted = [metrics[f'spec_decode_num_accepted_tokens_per_pos_total{{position="{i}"}}'] for i in range(3)]
    shares = [f"{int(100 * count / metrics['spec_decode_num_drafts_total'] + 0.5)}%" for count in accepted]
    expect(page.locator(".position > span")).to_have_text(shares)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360


def test_the_status_traces_each_step(serve):
    server = serve(MODEL, "-pp", "2", "--device-ids", "0,0")
    server.complete([5] * 10, max_tokens=6, ignore_eos=True)
    status = server.json("/status")
    assert [(step["prefill_rows"], step["tokens"]) for step in status["steps"]] == [(10, 1), *[(0, 1)] * 5]
    assert all(step["start"] < step["end"] < status["time"] for step in status["steps"])
    assert [rank["stage"] for rank in status["ranks"]] == [0, 1]
    assert all(seconds > 0 for seconds in status["busy_seconds"])


def test_the_browser_is_told_to_load_nothing_from_elsewhere(server):
    connection = server.send("/")
    assert "default-src 'self'" in connection.getresponse().headers["Content-Security-Policy"]
    connection.close()
    assert [server.fetch(path)[0] for path in ("/web/page.js", "/web/absent.js", "/web/")] == [200, 404, 404]
