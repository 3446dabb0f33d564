"""Images in each protocol, in the caches and beside other requests."""

import concurrent.futures
import contextlib
import http.server
import json
import shutil
import threading

import pytest
from PIL import Image, ImageOps

import costly_requests
from support import awkward_files, refusal, vision
from support.server import serve, wait_until
from support.vision import data_url, encoded, image_part, text_part

LOOK = {"name": "look", "description": "Take a picture."}
NO_ARGUMENTS = {"type": "object", "properties": {}}


@pytest.fixture(scope="module")
def tiny(seeing):
    return seeing("qwen3_5")


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny.packed) as server:
        yield server


def variant(tiny, folder, number):
    """A picture that no cache has. All have one size."""
    image = Image.open(tiny.pictures[0])
    (ImageOps.mirror(image) if number % 2 else image).rotate(number * 9).save(path := folder / f"{number}.png")
    return path


def ask(server, messages, **request):
    """The reply's exact logprobs, and its usage."""
    reply = server.chat(messages, max_tokens=6, logprobs=True, extra_body={"ignore_eos": True}, **request)
    return [[token.logprob for token in choice.logprobs.content] for choice in reply.choices], reply.usage


def anthropic_image(path):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(path)}}


def user(*content):
    return {"role": "user", "content": list(content)}


def test_every_protocol_makes_the_same_prompt(server, tiny):
    """Once one has sent it, the others find all of it in the cache."""
    wide, tall = tiny.pictures
    _, usage = ask(server, [user(image_part(wide), image_part(tall), text_part("Which?"))])
    encoded_before, model = server.metric("encoded_images_total"), server.model

    images = [{"type": "input_image", "image_url": data_url(path), "detail": "auto"} for path in (wide, tall)]
    content = [*images, {"type": "input_text", "text": "Which?"}]
    response = server.client.responses.create(model=model, input=[user(*content)], max_output_tokens=16).usage
    assert (response.input_tokens, response.input_tokens_details.cached_tokens > 50) == (usage.prompt_tokens, True)

    question = {"model": model, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    question["messages"] = [user(anthropic_image(wide), anthropic_image(tall), text_part("Which?"))]
    assert server.anthropic().messages.count_tokens(**question).input_tokens == usage.prompt_tokens
    assert server.anthropic().messages.create(**question, max_tokens=1025).usage.cache_read_input_tokens > 50

    ollama, options = server.ollama(), {"num_predict": 2}
    chat = ollama.chat(model, [{"role": "user", "content": "Which?", "images": [wide, tall]}], options=options)
    generated = ollama.generate(model, "Which?", images=[wide, tall], options=options)
    assert chat.prompt_eval_count == generated.prompt_eval_count == usage.prompt_tokens
    assert "vision" in ollama.show(model).capabilities
    assert server.metric("encoded_images_total") == encoded_before


def tool_result(protocol, path):
    """The route and the body of a conversation in which a tool has given a picture."""
    question, function = {"role": "user", "content": "Look."}, LOOK | {"parameters": NO_ARGUMENTS}
    if protocol == "responses":
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        output = [{"type": "input_image", "image_url": data_url(path)}]
        items = [question, call, {"type": "function_call_output", "call_id": "c", "output": output}]
        return "/v1/responses", {"input": items, "tools": [function | {"type": "function"}], "max_output_tokens": 2}
    if protocol == "anthropic":
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        result = user({"type": "tool_result", "tool_use_id": "c", "content": [anthropic_image(path)]})
        tools = [LOOK | {"input_schema": NO_ARGUMENTS}]
        return "/v1/messages", {"messages": [question, call, result], "tools": tools, "max_tokens": 2}
    body = {"tools": [{"type": "function", "function": function}], "stream": False}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [question, {"role": "assistant", "content": "", "tool_calls": [call]}]
    if protocol == "ollama":
        result = {"role": "tool", "content": "", "images": [encoded(path)]}
        return "/api/chat", body | {"messages": [*messages, result], "options": {"num_predict": 2}}
    result = {"role": "tool", "tool_call_id": "c", "content": [image_part(path)]}
    return "/v1/chat/completions", body | {"messages": [*messages, result], "max_tokens": 2}


@pytest.mark.parametrize("name", vision.CASES)
def test_a_tools_picture_is_seen_with_every_template(seeing, name, tmp_path):
    tiny = seeing(name)
    with serve(tiny.packed) as server:
        for count, protocol in enumerate(["chat", "responses", "anthropic", "ollama"], 1):
            route, body = tool_result(protocol, variant(tiny, tmp_path, count))
            response = server.fetch(route, body | {"model": server.model})
            assert response.status == 200, response.text
            server.wait_for("encoded_images_total", count)


@contextlib.contextmanager
def listening():
    """The address of a picture on a server of our own, and the list of the requests that it gets."""
    requests = []
    handler = type(
        "Handler", (http.server.BaseHTTPRequestHandler,), {"do_GET": lambda self: requests.append(self.path)}
    )
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/cat.png", requests
        site.shutdown()


def test_no_url_is_fetched_and_no_file_opened(server, tiny):
    with listening() as (url, requests):
        for place in [url, tiny.pictures[0].as_uri(), str(tiny.pictures[0])]:
            bodies = {
                "/v1/chat/completions": {"messages": [user({"type": "image_url", "image_url": {"url": place}})]},
                "/v1/responses": {"input": [user({"type": "input_image", "image_url": place})]},
                "/v1/messages": {"messages": [user({"type": "image", "source": {"type": "url", "url": place}})]},
                "/api/generate": {"prompt": "What?", "images": [place]},
            }
            for route, body in bodies.items():
                limit = {"max_tokens": 2} if route == "/v1/messages" else {}
                response = server.fetch(route, body | limit | {"model": server.model})
                assert (response.status, "base64" in response.text) == (400, True), response.text
        assert requests == []


def test_a_bad_image_is_named_by_its_number(server, tiny, tmp_path):
    (cut := tmp_path / "cut.png").write_bytes(tiny.pictures[0].read_bytes()[:5000])
    (text := tmp_path / "text.png").write_text("<html>")
    good = image_part(tiny.pictures[0])
    for content, cause in [
        ([good, image_part(cut)], "image 2 is damaged or cut short"),
        ([image_part(text)], "image 1 is not a PNG"),
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,%%%"}}], "not valid base64"),
        ([good] * 129, "the limit is 128"),
        ([good] * 100, "context"),
    ]:
        response = server.fetch("/v1/chat/completions", {"messages": [user(*content)]})
        assert (response.status, cause in response.text) == (400, True), response.text


def test_an_images_token_in_a_users_text_stays_text(server, tiny):
    def ids(text):
        messages = [user(image_part(tiny.pictures[0]), text_part(text))]
        return json.loads(server.fetch("/tokenize", {"messages": messages}).text)["tokens"]

    filler = tiny.model.config.image_token_id
    assert ids("What is <|image_pad|>?").count(filler) == ids("What?").count(filler) > 0


def poison(tensors):
    tensors["mm.2.bias"][0].fill(float("nan"))


def test_a_model_without_a_working_projector_says_so_and_still_answers_text(tiny, tmp_path):
    model, question = shutil.copy(tiny.packed, tmp_path / "m.gguf"), {"messages": vision.request(tiny.pictures[0])}
    with serve(model) as server:
        response = server.fetch("/v1/chat/completions", question)
        assert (response.status, "cannot see images" in response.text) == (400, True)
        assert "vision" not in server.ollama().show("m").capabilities

    (projector := tmp_path / "mmproj-m.gguf").write_bytes(b"GGUF")
    assert "mmproj-m.gguf" in refusal("serve", model, "--mmproj", projector, "--port", 0)
    with serve(model, logs=True) as server:
        assert "mmproj-m.gguf" in server.fetch("/v1/chat/completions", question).text
        ask(server, "Text alone.")
        awkward_files.rewrite(vision.projector_of(tiny.packed), projector, edit=poison)
        response = server.fetch("/v1/chat/completions", question)
        assert (response.status, "NaN" in response.text) == (500, True), response.text
        shutil.copy(vision.projector_of(tiny.packed), projector)
        ask(server, question["messages"])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4-both-ways", "idefics3", "lfm2_vl"])
def test_caches_go_by_content_and_change_no_result(seeing, name, tmp_path):
    tiny = seeing(name)
    first, second = (vision.request(variant(tiny, tmp_path, number), "What is it?") for number in (1, 2))
    follow_up = [*first, {"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Its colour?"}]
    other_start = vision.request("Look:", tmp_path / "1.png", "What is it?")
    conversations = [first, second, follow_up, other_start, first]
    with serve(tiny.packed, "--cached-prompts", 0, "--speculate", "off") as server:
        expected = [ask(server, messages)[0] for messages in conversations]
    assert expected[0] != expected[1]

    cache = ["--disk-cache", tmp_path / "cache"]
    with serve(tiny.packed, *cache) as server:
        found, usages = zip(*(ask(server, messages) for messages in conversations), strict=True)
        assert (list(found), server.metric("encoded_images_total")) == (expected, 2)
        assert usages[2].prompt_tokens_details.cached_tokens > usages[0].prompt_tokens - 50
        assert ask(server, second, n=3)[0] == expected[1] * 3
    with serve(tiny.packed, *cache) as server:
        logprobs, usage = ask(server, second)
        assert (logprobs, usage.prompt_tokens_details.cached_tokens > 0) == (expected[1], True)
        assert ask(server, vision.request(variant(tiny, tmp_path, 3), "What is it?"))[0] not in expected


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_requests_together_in_a_small_cache_give_what_they_give_alone(seeing, name, tmp_path):
    tiny = seeing(name)
    pictures = [variant(tiny, tmp_path, number) for number in range(5)]
    conversations = [vision.request("a" * 9 * i, pictures[i % 5], pictures[i % 2], "What?") for i in range(10)]
    conversations += ["Text alone."] * 2
    with serve(tiny.packed, "--cached-prompts", 0) as server:
        expected = [ask(server, messages)[0] for messages in conversations]
    with serve(tiny.packed, "--cache-memory", "600kB") as server, concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert [logprobs for logprobs, _ in pool.map(lambda each: ask(server, each), conversations)] == expected


def test_low_detail_takes_fewer_tokens(smolvlm):
    def count(**options):
        messages = [user(image_part(vision.photograph("coffee.png"), **options))]
        return len(json.loads(server.fetch("/tokenize", {"messages": messages}).text)["tokens"])

    with serve(smolvlm) as server:
        assert count(detail="low") < 300 < count() / 2


def test_encoding_takes_turns_with_streams_and_stops_when_its_client_leaves(smolvlm):
    """The thirteen tiles take seconds."""
    question = {"messages": vision.request(vision.photograph("coffee.png"), "What?")}
    with serve(smolvlm) as server, costly_requests.other_stream(server) as times:
        with contextlib.closing(server.send("/v1/chat/completions", question)):
            server.wait_for("running_sequences", 2)
            tokens = len(times)
            wait_until(lambda: len(times) > tokens + 10)
        server.wait_for("running_sequences", 1)
        assert server.metric("encoded_images_total") == 0
