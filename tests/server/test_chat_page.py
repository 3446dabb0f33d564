"""The built-in page, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support import models, tools
from support.server import PATIENCE, serve, write_parrot

HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> [a](javascript:window.ran=1)'
REPLY = [
    "<i>Hm.</i></think>",
    "# Title\n\nSome **bold** and `<b>code</b>`, [a link](https://example.test/a).\n\n",
    "1. one\n   - inner\n2. two\n\n",
    "```html\n<p>\n  fenced\n```\n",
    "| a | b |\n|---|---|\n| 1 | 2 |\n\n",
    HOSTILE,
]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]


@pytest.fixture(scope="module")
def page():
    chromium = os.environ.get("PACKWISE_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    tools.require(chromium, "Chromium (or PACKWISE_CHROMIUM, the path of Chrome)")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        # The page must be safe by its own code, with its content security policy as a second line only.
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(bypass_csp=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_markdown_is_shown_and_html_is_not_run(page, tmp_path):
    write_parrot(tmp_path / "parrot.gguf", models.chat_template("qwen3_5_think"), [REPLY])
    with serve(tmp_path / "parrot.gguf", "--api-key", "sesame", key="sesame") as server:
        assert "script-src 'self'" in page.goto(f"http://127.0.0.1:{server.port}/").headers["content-security-policy"]
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Tab")
        expect(page.get_by_label("Model")).to_have_value("parrot")
        say(page, HOSTILE)

        reply = page.locator("article.assistant")
        expect(reply.locator("footer")).to_contain_text("7 tokens")
        for selector, texts in {
            "details div": ["<i>Hm.</i>"],
            "h2": ["Title"],
            "strong": ["bold"],
            "p > code": ["<b>code</b>"],
            "a[href='https://example.test/a']": ["a link"],
            "ol > li > ul > li": ["inner"],
            "pre": ["<p>\n  fenced"],
            "td": ["1", "2"],
            "table + p": [HOSTILE],
        }.items():
            assert reply.locator(selector).all_text_contents() == texts
        assert page.locator("article.user").text_content() == HOSTILE
        assert page.locator("main :is(img, script, b, i, a[href^=javascript])").count() == 0
        assert page.evaluate("window.ran") is None


def test_streaming_stopping_and_going_on(page, smollm2_q8_0):
    with serve(smollm2_q8_0, "--ctx", 2048) as server:
        page.goto(f"http://127.0.0.1:{server.port}/")
        expect(page.get_by_label("Model")).to_have_value(server.model)
        say(page, "Write a very long story, in ten chapters, about a lighthouse.")
        expect(page.locator("footer")).to_contain_text("tokens/s")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("footer")).to_contain_text("stopped")
        server.wait_for("running_sequences", 0)

        say(page, "word " * 2048)
        expect(page.get_by_role("alert")).to_contain_text("maximum context length is 2048")
        expect(page.get_by_label("Message")).to_have_value("word " * 2048)
        with page.expect_request("**/chat/completions") as sent:
            say(page, "Shorter.")
        assert [message["role"] for message in sent.value.post_data_json["messages"]] == ["user", "assistant", "user"]
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)
