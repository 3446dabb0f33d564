"""The chat page in headless Chromium and Firefox, behind a proxy that can script an answer or fail."""

import base64
import contextlib
import io
import json

import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from support import encoders, models, packwise
from support.browser import WINDOW_SIZE, ChatPage, eventually, launch
from support.browser_proxy import BAD_GATEWAY, CHAT, proxy_for
from support.server import serve, write_parrot
from support.vision import data_url

ANSWER = "Hello there."
ANSWERS = "article.assistant > .markdown"
QUESTIONS = ".bubble"
PROBLEM = "article .problem span"
HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> [a](javascript:window.ran=1)'


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with launch(request.param) as driver:
        yield ChatPage(driver)


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """Each byte of a prompt is one token."""
    path = tmp_path_factory.mktemp("page") / "parrot.gguf"
    template = """{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"""
    write_parrot(path, template, [["Hello", " there", "."]])
    return path


@pytest.fixture(scope="module")
def server(parrot, seeing):
    """An embedder, the parrot, a parrot that thinks, and a model that sees."""
    folder = parrot.parent
    encoders.build(encoders.EMBEDDERS["bert"], folder / "bert")
    packwise("convert", folder / "bert", "-o", folder / "embedder.gguf")
    write_parrot(folder / "thinker.gguf", models.chat_template("qwen3_5_think"), [["**Hm** <i>", "</think>", "Yes."]])
    served = folder / "embedder.gguf", parrot, folder / "thinker.gguf", seeing("qwen3_5").packed
    with serve(*served, "--ctx", 256) as running:
        yield running


@pytest.fixture
def proxy(server):
    with proxy_for(server) as running:
        yield running


@pytest.fixture
def page(browser, proxy):
    browser.open(proxy.url)
    return browser


def choose_model(page, name):
    Select(page.find("#model")).select_by_value(name)


def answer_with(page, proxy, text, question="Go."):
    stream = proxy.script()
    stream.say(text)
    stream.finish()
    page.ask(question)


def test_chats_are_kept(page, proxy):
    page.ask("First <b>chat</b>")
    page.fill("#text", "a draft")
    page.reload()
    page.expect(ANSWERS, ANSWER)
    assert page.draft == "a draft"
    page.click("New chat")
    page.expect("article")
    stream = proxy.script()
    stream.say("Half")
    page.send("Second chat")
    page.expect("#chats a", "Second chat", "First <b>chat</b>")

    # The answer goes on while another chat is open.
    page.find("#chats a").click()
    page.expect(QUESTIONS, "First <b>chat</b>")
    stream.say(" and half")
    stream.finish()
    page.fill("#search", "AND HALF")
    page.expect("#chats a", "Second chat")
    page.open(proxy.url)
    page.click("Options for First <b>chat</b>")
    page.click("Delete")
    page.driver.switch_to.alert.accept()
    page.expect("#chats a", "Second chat")
    page.click("Options for Second chat")
    page.fill("#chatTitle", "Renamed", Keys.ENTER)
    page.expect("#chats a", "Renamed")
    page.find("#chats a").click()
    page.expect(ANSWERS, "Half and half")

    proxy.script()
    page.send("Unanswered")
    page.fill("#search", "Unanswered")
    page.expect("#chats a", "Renamed")
    page.reload()
    page.expect(QUESTIONS, "Second chat", "Unanswered")
    page.click("Retry")
    page.expect(ANSWERS, "Half and half", ANSWER)


def test_a_narrow_screen_and_downloading(page):
    page.ask("word" * 40)
    page.driver.set_window_size(500, 700)
    try:
        page.expect("nav")
        assert page.run("return document.documentElement.scrollWidth <= innerWidth")
        page.click("Chats")
        page.click(f"Options for {'word' * 15}")
        page.run("URL.createObjectURL = (blob) => (window.saved = blob); HTMLElement.prototype.click = () => {}")
        page.click("Download")
        assert (
            page.run("return saved.text()") == f"# {'word' * 15}\n\n## You\n\n{'word' * 40}\n\n## parrot\n\n{ANSWER}\n"
        )
        page.click("Cancel")
        page.find("#chats a").click()
        page.expect("nav")
    finally:
        page.driver.set_window_size(*WINDOW_SIZE)


def test_two_tabs_keep_each_others_work(page, proxy):
    page.ask("Shared")
    driver, first, url = page.driver, page.driver.current_window_handle, page.driver.current_url
    stream = proxy.script()
    page.send("From one")
    eventually(lambda: len(proxy.chats) == 2)
    driver.switch_to.new_window("tab")
    page.open(url)
    page.expect(QUESTIONS, "Shared", "From one")
    page.ask("From two")
    stream.say("Late.")
    stream.finish()
    page.expect("#chats a", "Shared", "Shared (copy)")
    page.expect(QUESTIONS, "Shared", "From one", "From two")
    driver.close()
    driver.switch_to.window(first)
    page.expect("#chats [aria-current]", "Shared (copy)")
    page.reload()
    page.expect(ANSWERS, ANSWER, "Late.")


def test_storage_that_is_full_or_blocked(page):
    page.run("window.put = IDBObjectStore.prototype.put")
    for error, notice in ("QuotaExceededError", "storage is full"), ("SecurityError", "does not let"):
        page.run(f"IDBObjectStore.prototype.put = () => {{ throw new DOMException('', '{error}') }}")
        page.ask(error)
        page.expect_part("#storageProblem", notice)
    page.click("New chat")
    page.find("#chats a").click()
    page.expect(ANSWERS, ANSWER, ANSWER)
    page.run("IDBObjectStore.prototype.put = put")
    page.ask("Saved")
    page.expect("#storageProblem")
    page.reload()
    page.expect(ANSWERS, ANSWER, ANSWER, ANSWER)


def test_old_turns_are_dropped(page, proxy):
    page.click("Settings")
    page.fill("[name=system]", "Be brief.")
    page.click("Save")
    for letter in "abc":
        page.ask(letter * 50)
    page.expect(".left-out", "The context is full, so the model was not given the first 2 messages.")
    system = ("system", "Be brief.")
    assert proxy.last_messages() == [system, ("user", "b" * 50), ("assistant", ANSWER), ("user", "c" * 50)]

    page.ask("d" * 300)
    page.expect_part(PROBLEM, "maximum context length is 256")
    page.ask("ok")
    assert page.texts(ANSWERS)[-1] == ANSWER
    assert proxy.last_messages() == [system, ("user", "c" * 50), ("assistant", ANSWER), ("user", "ok")]
    assert len(page.texts(QUESTIONS)) == 5


def test_a_wrong_key_and_a_server_that_is_gone(browser, parrot):
    with serve(parrot, "--api-key", "sesame", key="sesame") as server:
        browser.open(f"http://127.0.0.1:{server.port}/")
        browser.expect("#keyProblem")
        for wrong in "open", "sésame✓":
            browser.fill("#key", wrong, Keys.ENTER)
            browser.expect_part("#keyProblem", "key is wrong")
        browser.find("#rememberKey").click()
        browser.fill("#key", " sesame ", Keys.ENTER)
        browser.expect("#keyForm")
        browser.run("sessionStorage.clear()")
        browser.reload()
        browser.ask("Hi")
        browser.expect(f"{ANSWERS} > p:not([class])", ANSWER)
    browser.ask("Still there?")
    browser.expect_part(PROBLEM, "cannot be reached")


def test_a_full_queue_and_a_server_that_stops(browser, parrot):
    endless = {"ignore_eos": True, "stream": True}
    with serve(parrot, "--parallel", 1, "--queue", 0) as server, proxy_for(server) as proxy:
        browser.open(proxy.url)
        with contextlib.closing(server.send("/v1/completions", endless | {"prompt": "a", "max_tokens": -1})):
            server.wait_for("free_places", 0)
            browser.ask("Hi")
            browser.expect_part(PROBLEM, "queue is full")
        server.wait_for("free_places", 1)
        browser.click("Retry")
        browser.expect(ANSWERS, ANSWER)
        browser.settle()

        proxy.added_fields = endless
        browser.send("Go on.")
        browser.expect_part("[aria-busy=true] .status", "tokens")
        browser.click("Stop")
        server.wait_for("free_places", 1)
        browser.click("Regenerate")
        browser.expect_part("[aria-busy=true] .status", "tokens")
        # The second signal ends the requests at once.
        eventually(lambda: server.process.terminate() or server.process.poll() is not None)
        browser.expect(PROBLEM, "The connection was lost before the answer was complete.")
        browser.settle()
        assert browser.texts(ANSWERS)[1].startswith("Hello")
        browser.click("Retry")
        browser.expect_part(PROBLEM, "HTTP status 502")


def test_a_cut_stream_and_a_proxys_errors(page, proxy):
    stream = proxy.script()
    stream.say("It looks complete.")
    stream.cut()
    page.ask("Hi")
    page.expect(PROBLEM, "The connection was lost before the answer was complete.")
    page.expect(ANSWERS, "It looks complete.")
    for status, notice in (502, "HTTP status 502"), (401, "HTTP status 401"), (200, "may want a login"):
        proxy.replies[CHAT] = status, BAD_GATEWAY
        page.click("Retry")
        page.expect_part(PROBLEM, notice)
        assert "<" not in page.texts(PROBLEM)[0]
    page.click("Retry")
    page.expect(ANSWERS, ANSWER)
    page.expect(".versions", "2/2")
    assert proxy.last_messages() == [("user", "Hi")]

    proxy.replies["/api/tags"] = 503, BAD_GATEWAY
    page.reload()
    page.expect_part("#offline", "HTTP status 503")
    page.click("Try again")
    page.expect("#offline")


def test_stop_keeps_the_question_and_the_draft(page, proxy):
    proxy.script()
    page.send("Sent")
    eventually(lambda: proxy.chats)
    page.fill("#text", "Typed", Keys.ENTER)
    page.expect_part("#notice", "Wait for the answer")
    page.click("Stop")
    page.expect(".status", "· stopped")
    assert (page.texts(QUESTIONS), page.draft) == (["Sent"], "Typed")
    page.click("Send")
    page.expect(ANSWERS, "", ANSWER)
    assert proxy.last_messages() == [("user", "Sent\n\nTyped")]


def test_a_double_click_gives_one_answer(page, proxy):
    page.fill("#text", "Hi")
    for count, name in enumerate(["Send", "Regenerate"], 1):
        stream = proxy.script()
        ActionChains(page.driver, duration=0).double_click(page.button(name)).perform()
        stream.say(name)
        page.expect(ANSWERS, name)
        stream.say(" whole")
        stream.finish()
        page.expect(ANSWERS, f"{name} whole")
        page.settle()
        assert len(proxy.chats) == count


def test_keys_and_screen_readers(page, proxy):
    page.fill("#text", "日本")
    for event in {"isComposing": True}, {"keyCode": 229}:
        press = "arguments[0].dispatchEvent(new KeyboardEvent('keydown', {key: 'Enter', ...arguments[1]}))"
        page.run(press, page.find("#text"), event)
    page.find("#text").send_keys(Keys.SHIFT, Keys.ENTER)
    page.find("#text").send_keys("b", Keys.ENTER)
    page.expect("[role=status]", ANSWER)
    assert proxy.last_messages() == [("user", "日本\nb")]
    assert page.driver.switch_to.active_element.accessible_name == "Message"
    controls = page.run("return [...document.querySelectorAll('button, input, select')].filter((n) => n.offsetParent)")
    assert len(controls) > 10
    assert all(control.accessible_name for control in controls)


def test_an_answer_is_shown_as_written(page, proxy):
    url = "https://example.test/Rust_(language)"
    table = "|" + "Population|" * 20 + "\n|" + "-:|" * 20 + "\n|" + "1,234,567.89|" * 20
    fences = "````md\n```py\nx = 1\n```\n````\n\n```python\nreturn 'a'\n```"
    answer_with(page, proxy, f"2*3*4 _italic_ [a]({url}) {url}\n\n\\[\\frac{{a_1}}{{b}}\\]\n\n{table}\n\n{fences}")
    assert page.texts(f"{ANSWERS} > p")[0] == f"2*3*4 italic a {url}"
    assert page.texts(f"{ANSWERS} em") == ["italic"]
    assert page.texts(f"a[href='{url}'][target=_blank]") == ["a", url]
    assert page.texts("pre") == ["```py\nx = 1\n```", "return 'a'"]
    numerator, denominator = (page.find(f"mfrac > :nth-child({n})").rect for n in (1, 2))
    assert numerator["y"] + numerator["height"] <= denominator["y"]
    assert page.find(".hl-string").value_of_css_property("color") != page.find("pre").value_of_css_property("color")

    lines = "const r = new Range(); r.selectNodeContents(arguments[0]); return r.getClientRects().length"
    assert page.run(lines, page.find("td")) == 1
    overflows = "return arguments[0].scrollWidth > arguments[0].clientWidth"
    assert [page.run(overflows, page.find(selector)) for selector in (".table", "#scroller")] == [True, False]

    page.click("Copy code")
    page.expect("[role=status]", "Copied.")
    page.find("#text").send_keys(Keys.CONTROL, "v")
    assert page.draft == "return 'a'\n"


def test_html_is_never_run(browser, proxy):
    # The page must be safe by its own code, with its content security policy as a second line only.
    proxy.hidden_headers.add("content-security-policy")
    browser.open(proxy.url)
    answer_with(browser, proxy, f"A {HOSTILE} ![b]({proxy.url}x)", question=HOSTILE)
    assert browser.texts(f"{QUESTIONS}, {ANSWERS}") == [HOSTILE, f"A {HOSTILE} b"]

    # Nor does it trust the renderer.
    html = f'<p onclick="ran=1">{HOSTILE}<a href="javascript:ran=1">c</a><math href="javascript:ran=1"></math></p>'
    proxy.replies["/page/render"] = 200, json.dumps({"html": html}).encode()
    answer_with(browser, proxy, "Replaced.")
    browser.find("math")
    unsafe = ":is(#log, #chats) :is(img, script, [onclick], [href^=javascript])"
    assert browser.run("return [window.ran, document.querySelector(arguments[0])]", unsafe) == [None, None]
    assert "/x" not in proxy.paths


def test_selection_and_scrolling_hold_while_it_streams(page, proxy):
    stream = proxy.script()
    stream.say("A line.\n\n" * 60 + "Choose these words **and")
    page.send("Go.")
    page.expect_part(ANSWERS, "words")
    to_end = "const s = document.getElementById('scroller'); return s.scrollHeight - s.scrollTop - s.clientHeight"
    eventually(lambda: page.run(to_end) < 2)

    select = "const t = arguments[0].firstChild; getSelection().setBaseAndExtent(t, 7, t, 18)"
    page.run(select, page.find(f"{ANSWERS} p"))
    for text, shown in (" more", "and more"), ("**\n\nNext.", "Next."):
        stream.say(text)
        page.expect_part(ANSWERS, shown)
        assert page.run("return String(getSelection())") == "these words"
    page.run("getSelection().removeAllRanges()")
    page.expect(f"{ANSWERS} strong", "and more")
    assert page.run(to_end) > 20

    page.click("Go to the end")
    scroller = page.find("#scroller")
    top = page.run("arguments[0].scrollTop -= 20; return arguments[0].scrollTop", scroller)
    stream.say("\n\nAnother." * 10)
    page.expect_part(ANSWERS, "Another.")
    page.button("Go to the end")
    assert scroller.get_property("scrollTop") == top
    page.click("Go to the end")
    stream.say("\n\nLast." * 10)
    page.expect_part(ANSWERS, "Last.")
    eventually(lambda: page.run(to_end) < 2)


def test_the_picker_offers_chat_models(page):
    assert page.texts("#model option") == ["parrot", "thinker", "m-Q8_0"]
    page.ask("One")
    choose_model(page, "thinker")
    page.ask("Two")
    page.reload()
    page.expect(".model", "parrot", "thinker")
    page.expect(ANSWERS, ANSWER, "Yes.")
    assert page.find("#model").get_property("value") == "thinker"
    page.find("summary").click()
    page.expect("details .markdown", "Hm <i>")


def test_settings_edit_regenerate_and_copy(page, proxy):
    answer_with(page, proxy, "*First*", question="One")
    page.click("Settings")
    for name, value in {"temperature": "0", "seed": "7", "max_tokens": "2", "top_p": "2"}.items():
        page.fill(f"[name={name}]", value)
    page.click("Save")
    page.fill("[name=top_p]:invalid", "0.5", Keys.ENTER)
    page.click("Regenerate")
    page.expect(ANSWERS, "Hello there")
    page.expect_part(PROBLEM, "Max tokens")
    assert proxy.chats[-1].items() >= {"temperature": 0, "seed": 7, "max_tokens": 2, "top_p": 0.5}.items()
    assert "top_k" not in proxy.chats[-1]
    page.click("Previous version")
    page.expect(ANSWERS, "First")
    # As on a page that comes from another machine without TLS.
    page.run("delete Navigator.prototype.clipboard")
    page.click("Copy answer")
    page.expect("[role=status]", "Copied.")
    page.find("#text").send_keys(Keys.CONTROL, "v")
    assert page.draft == "*First*"

    page.click("Edit")
    page.fill(".editor textarea", "Uno", Keys.ENTER)
    page.expect(QUESTIONS, "Uno")
    page.settle()
    assert proxy.last_messages() == [("user", "Uno")]
    page.reload()
    page.click("Previous version")
    page.expect(QUESTIONS, "One")


def test_images(page, proxy, tmp_path):
    Image.new("RGB", (64, 48), "red").save(small := tmp_path / "small.png")
    Image.new("RGB", (4096, 128), "blue").save(wide := tmp_path / "wide.png")
    (broken := tmp_path / "broken.png").write_text("not a picture")
    deliver = """
        const [type, field, bytes] = arguments, data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        document.dispatchEvent(Object.defineProperty(new Event(type), field, {value: data}));
    """
    chooser = page.run("return document.getElementById('files')")
    chooser.send_keys(str(broken))
    page.expect_part("#notice", "Cannot read broken.png")
    chooser.send_keys(str(small))
    page.expect_part("#notice", "parrot cannot see")
    choose_model(page, "m-Q8_0")
    page.run(deliver, "paste", "clipboardData", list(wide.read_bytes()))
    page.run(deliver, "drop", "dataTransfer", list(small.read_bytes()))
    page.expect("#attachments img", "", "", "")
    page.click("Remove image")
    answer_with(page, proxy, "Red and blue.", question="Which?")
    first, second, text = proxy.chats[-1]["messages"][0]["content"]
    assert (first["image_url"]["url"], text["text"]) == (data_url(small), "Which?")
    assert Image.open(io.BytesIO(base64.b64decode(second["image_url"]["url"].split(",")[1]))).size == (2048, 64)

    page.reload()
    eventually(lambda: page.find("article img").get_property("naturalWidth") == 2048)
    choose_model(page, "parrot")
    page.ask("And now?")
    page.expect(".left-out", "This model cannot see, so it was not given 2 images.")

    page.click("New chat")
    choose_model(page, "m-Q8_0")
    proxy.added_fields = {"max_tokens": 1}
    page.run(deliver, "paste", "clipboardData", list(small.read_bytes()))
    page.find("#attachments img")
    page.ask("What?")
    page.expect_part(".status", "1 token")
    assert proxy.upstream.metric("encoded_images_total") == 1
