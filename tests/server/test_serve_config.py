"""`packwise serve --config`."""

import json
import shutil

import openai
import pytest

from support.binary import packwise, refusal
from support.server import serve, write_parrot, write_parrot_adapter

TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
ASK = [{"role": "user", "content": "Hi"}]
CONFIG = """\
[[models]]
alias = "plain"
model = "files/parrot.gguf"

[[models]]
alias = "pirate:7b"
model = "files/parrot.gguf"
context = 100
system = '''
Talk like a pirate.
Größer.'''
template = "files/pirate.jinja"

[[models]]
alias = "wild"
model = "files/parrot.gguf"
temperature = 100
top_k = 0
top_p = 1
min_p = 0
seed = 7
max_tokens = 12

[[models]]
alias = "short"
model = "files/parrot.gguf"
stop = [" two"]

[[models]]
alias = "tuned"
model = "files/parrot.gguf"
adapter = "files/lora.gguf"

[[models]]
model = "files/parrot.gguf"
"""
PIRATE = "<system>Talk like a pirate.\nGrößer.<user>Hi"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (files := folder / "files").mkdir()
    _, (other,) = write_parrot(files / "parrot.gguf", TEMPLATE, [["One", " two", " three"], ["Tuned"]])
    write_parrot_adapter(files / "lora.gguf", 256 + 5, int(other), 20)
    (files / "pirate.jinja").write_text(TEMPLATE.replace("[", "<").replace("]", ">"))
    (files / "go.tmpl").write_text("{{ .Prompt }}")
    (files / "empty.jinja").write_text("Hello")
    (folder / "models.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve("--config", folder / "models.toml", "--ctx", 200) as running:
        yield running


def prompt(server, model, messages=ASK):
    tokens = json.loads(server.fetch("/tokenize", {"model": model, "messages": messages}).text)["tokens"]
    return json.loads(server.fetch("/detokenize", {"model": model, "tokens": tokens}).text)["content"]


def ask_every_protocol(server, model, system=None, **sampling):
    """Each protocol's reply and the length of its prompt, in which a token is a byte."""
    messages = [{"role": "system", "content": system}] * bool(system) + ASK
    chat = server.client.chat.completions.create(model=model, messages=messages, extra_body=sampling)
    response = server.client.responses.create(model=model, input="Hi", instructions=system, extra_body=sampling)
    extra = {"system": system} if system else {}
    message = server.anthropic().messages.create(model=model, messages=ASK, max_tokens=12, extra_body=sampling, **extra)
    ollama_chat = server.ollama().chat(model, messages, options=sampling)
    generated = server.ollama().generate(model, "Hi", system=system, options=sampling)
    return {
        (chat.choices[0].message.content, chat.usage.prompt_tokens),
        (response.output_text, response.usage.input_tokens),
        (message.content[0].text, message.usage.input_tokens + message.usage.cache_read_input_tokens),
        (ollama_chat.message.content, ollama_chat.prompt_eval_count),
        (generated.response, generated.prompt_eval_count),
    }


def test_one_file_is_served_under_each_alias_with_its_own_context(server):
    names = ["plain", "pirate:7b", "wild", "short", "tuned", "parrot"]
    assert [model.id for model in server.client.models.list()] == names
    for name, context in ("plain", 200), ("pirate:7b", 100):
        assert server.ollama().show(name).modelinfo["llama.context_length"] == context
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {context} "):
            server.chat("a" * 300, model=name)


def test_the_system_prompt_and_template_apply_unless_a_request_has_its_own(server):
    assert (prompt(server, "plain"), prompt(server, "pirate:7b")) == ("[user]Hi", PIRATE)
    assert prompt(server, "pirate:7b", [{"role": "developer", "content": "Mine"}, *ASK]) == "<system>Mine<user>Hi"
    assert ask_every_protocol(server, "pirate:7b") == {("One two three", len(PIRATE.encode()))}
    assert ask_every_protocol(server, "pirate:7b", "Mine") == {("One two three", len("<system>Mine<user>Hi"))}
    counted = server.anthropic().messages.count_tokens(model="pirate:7b", messages=ASK)
    assert counted.input_tokens == len(PIRATE.encode())
    assert server.ollama().generate("pirate:7b", "Hi", raw=True).prompt_eval_count == 2
    assert "<{{ message.role }}>" in server.ollama().show("pirate:7b").template


def test_sampling_defaults_apply_unless_a_request_has_its_own(server):
    same = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 7, "max_tokens": 12}
    expected = server.client.chat.completions.create(model="plain", messages=ASK, extra_body=same)
    assert expected.usage.completion_tokens == 12
    assert ask_every_protocol(server, "wild") == {(expected.choices[0].message.content, 8)}
    assert ask_every_protocol(server, "wild", temperature=0) == {("One two three", 8)}
    assert ask_every_protocol(server, "wild", seed=8) != ask_every_protocol(server, "wild")
    assert server.chat("Hi", model="wild", max_tokens=1).choices[0].message.content == "One"
    assert {"temperature 100", "seed 7", "num_predict 12"} < set(server.ollama().show("wild").parameters.split("\n"))

    assert ask_every_protocol(server, "short") == {("One", 8)}
    assert ask_every_protocol(server, "short", stop=[" three"]) == {("One two", 8)}
    own = server.anthropic().messages.create(model="short", messages=ASK, max_tokens=9, stop_sequences=[" three"])
    assert own.content[0].text == "One two"


def test_an_adapter_changes_only_its_own_alias(server):
    replies = [server.chat("Hi", model=model).choices[0].message.content for model in ("tuned", "plain")]
    assert replies == ["Tuned", "One two three"]


def test_a_file_under_two_aliases_counts_once(folder):
    size = (folder / "files/parrot.gguf").stat().st_size
    with serve("--config", folder / "models.toml", "--ctx", 32, "--memory", size + 50_000) as server:
        for model in "plain", "short":
            server.chat("Hi", model=model)
        assert [model.model for model in server.ollama().ps().models] == ["plain", "short"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_prompt(folder, encoding):
    (path := folder / f"{encoding}.toml").write_text(CONFIG, encoding, newline="\r\n")
    with serve("--config", path) as server:
        assert prompt(server, "pirate:7b") == PIRATE


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("temprature = 1", "line 4: unknown field `temprature`, expected one of"),
        ("top_p = 0.5\ntop_p = 0.6", "line 5: duplicate key"),
        ("top_p = 1.5", "line 4: top_p must be from 0 to 1, not 1.5"),
        ("temperature = nan", "line 4: temperature must be from 0 to 100"),
        ("temperature = 0,7", "line 4: "),
        ('context = "8k"', 'line 4: invalid type: string "8k"'),
        ("context = 0", "line 4: context must be at least 1, not 0"),
        ('stop = [""]', "line 4: stop takes up to"),
        ('[[models]]\nmodel = "x"\nalias = "a"', 'line 6: the alias "a" is already used on line 3'),
        ('[[models]]\nmodel = "x"\nalias = "\\u001b[31m"', "line 6: an alias cannot"),
        ('[[models]]\nalias = "b"', "line 4: missing field `model`"),
        ('[[models]]\nmodel = "files/absent.gguf"', "line 5: "),
        ('[[models]]\nmodel = "files/parrot.gguf"\n' * 2, 'line 7: two models are named "parrot"'),
        ("[server]", "line 4: unknown field `server`"),
        ('adapter = "files/parrot.gguf"', "line 4: cannot apply"),
        ('mmproj = "files/parrot.gguf"', "line 4: cannot use the projector"),
        ('template = "files/absent.jinja"', "line 4: cannot read"),
        ('template = "files/go.tmpl"', "line 4: the template must be in Jinja"),
        ('template = "files/empty.jinja"', "line 4: the template leaves out the user's message"),
        ('template = "{{ messages }}"', "line 4: template takes the path of a Jinja file"),
        ('"\\u001b[31m" = 1', "line 4: unknown field"),
    ],
)
def test_a_mistake_is_refused_at_the_start_with_its_line(folder, lines, words):
    (path := folder / "bad.toml").write_text(f'[[models]]\nmodel = "files/parrot.gguf"\nalias = "a"\n{lines}\n')
    message = refusal("serve", "--config", path, "--port", 0, timeout=60)
    assert (f"bad.toml, {words}" in message, "\x1b" in message) == (True, False), message


def test_paths_are_never_taken_from_the_working_directory(folder, tmp_path):
    shutil.copy(folder / "models.toml", tmp_path)
    message = refusal("serve", "--config", tmp_path / "models.toml", "--port", 0, cwd=folder, timeout=60)
    assert str(tmp_path / "files") in message
    (tmp_path / "models.toml").write_text("# Nothing yet\n")
    assert "names no model" in refusal("serve", "--config", tmp_path / "models.toml")
    assert "--lora" in packwise("serve", "--config", folder / "models.toml", "--lora", "x", code=2).stderr
