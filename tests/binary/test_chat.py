"""The terminal chat's commands, history and full context, on a pty; and `--schema`."""

import contextlib
import json
import re
import stat

import pytest

from support import packwise, refusal
from support.binary import terminal
from support.server import write_parrot

# The model has a token for each byte, so a prompt has as many tokens as its messages have bytes.
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
ANSWER = "one two"
UP = "\x1b[A"


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "parrot.gguf"
    write_parrot(path, TEMPLATE, [["one", " two"]])
    return path


@contextlib.contextmanager
def chatting(*arguments, **env):
    """Gives a function that types a line, and returns what is printed before the next prompt."""

    def type_line(line):
        process.send(line + "\r")
        # The line editor turns bracketed paste off when it has a line, and on when it wants the next.
        process.expect_exact("\x1b[?2004l")
        process.expect_exact("\x1b[?2004h")
        return process.before.replace("\r", "").strip()

    with terminal(*arguments, **env) as process:
        process.expect_exact("\x1b[?2004h")
        yield type_line
        process.sendeof()
        process.read()
        assert process.wait() == 0


def prompt_tokens(output):
    return int(re.search(r"\[read (\d+) tokens", output)[1])


def test_a_full_context_drops_the_oldest_turns_and_says_so(parrot, tmp_path):
    system, question = "s" * 11, "q" * 13
    with chatting(parrot, "--ctx", 120, "--system", system) as say:
        outputs = [say(question) for _ in range(8)]
        assert all(f"{ANSWER}\n" in output for output in outputs)
        earlier_turns = [
            (prompt_tokens(output) - len(system + question)) / len(question + ANSWER) for output in outputs
        ]
        assert earlier_turns == [0, 1, 2, 3, 1, 2, 3, 1]
        assert re.findall(r"oldest turns are dropped: (\d of \d)", "".join(outputs)) == ["3 of 4", "6 of 7"]

        assert "the prompt has 131 tokens, but the context holds 120" in say("x" * 120)
        assert prompt_tokens(say(question)) == 64
        assert prompt_tokens(say("x" * 100)) == 111
        assert "Saved 20 messages" in say(f"/save {tmp_path}/all.json")


def test_an_unknown_command_is_not_sent(parrot):
    with chatting(parrot) as say:
        assert all(f"/{name}" in say("/help") for name in ("set", "system", "save", "load", "image", "clear", "exit"))
        for typed in ("/sav x", "/", "/no_think hello"):
            assert "is not a command" in say(typed)
        for typed, sent in [(" /no_think", "/no_think"), ("// a comment", "// a comment"), ("/usr/bin?", "/usr/bin?")]:
            assert prompt_tokens(say(typed)) == len(sent)
            say("/clear")
        assert say('"""first') == ""
        assert prompt_tokens(say('/exit"""')) == len("first\n/exit")


def test_set_changes_the_next_answer(parrot):
    with chatting(parrot) as say:
        for command, answer in [
            ("/set max-tokens 1", "one"),
            ("/set parameter num_predict -1", ANSWER),
            ("/set stop never ' tw'", "one"),
            ("/set stop off", ANSWER),
            ('/set schema {"const": 42}', "42"),
            ("/set noformat", ANSWER),
        ]:
            assert say(command).startswith("Set ")
            assert say("Hi").splitlines()[0] == answer
        say("/set parameter temperature 0.25")
        before = say("/set")
        assert re.search(r"temp +0\.25\n", before)
        for command, reason in [
            ("temp hot", "takes a number"),
            ("top-p 2", "top_p"),
            ("max-tokens 0", "takes a number"),
            ("colour red", "no setting colour"),
            ("parameter num_ctx 99", "--ctx"),
            ('schema {"type": "thing"}', "cannot enforce"),
        ]:
            assert re.match(f"error: .*{reason}", say(f"/set {command}"))
        assert say("/set") == before


def test_the_system_prompt_can_change_and_outlasts_clear(parrot):
    with chatting(parrot, "--system", "first") as say:
        assert say("/system").endswith("first")
        say("Hi")
        say("/system the second")
        assert prompt_tokens(say("Hi")) == len(f"the secondHi{ANSWER}Hi")
        say("/clear")
        assert prompt_tokens(say("Hi")) == len("the secondHi")
        say("/system off")
        assert prompt_tokens(say("Hi")) == len(f"Hi{ANSWER}Hi")


def test_a_saved_chat_is_a_request_and_loads_again(parrot, tmp_path):
    file = tmp_path / "my chat.json"
    with chatting(parrot, "--system", "größer", HOME=tmp_path) as say:
        say("Hi")
        say("/save ~/my chat.json")
        say("Bye")
        assert "Saved 4 messages" in say(f"/save '{file}'")
        assert "one of the inputs" in say(f"/save {parrot}")
        assert "cannot write" in say("/save ~/missing/chat.json")
    saved = json.loads(file.read_text())
    assert [(message["role"], message["content"]) for message in saved["messages"]] == [
        *[("system", "größer"), ("user", "Hi"), ("assistant", ANSWER), ("user", "Bye"), ("assistant", ANSWER)]
    ]
    text = packwise("tokenize", parrot, "--chat", "--render", "--file", file).stdout

    (tmp_path / "windows.json").write_text(json.dumps(saved["messages"]), "utf-16")
    (tmp_path / "cut.json").write_text(file.read_text()[:-9])
    (tmp_path / "other.json").write_text('{"messages": [{"role": "robot"}]}')
    with chatting(parrot, HOME=tmp_path) as say:
        for name in ("my chat", "windows"):
            assert "Loaded 4 messages" in say(f"/load ~/{name}.json")
        for name, reason in [("cut", "not valid JSON"), ("other", "has the role"), ("absent", "not a file")]:
            assert reason in say(f"/load ~/{name}.json")
        assert prompt_tokens(say("!")) == len(text.encode()) + 1
        for answer, messages in [("n", 5), ("y", 7)]:
            say("/save ~/my chat.json")
            say(answer)
            assert len(json.loads(file.read_text())["messages"]) == messages
    assert len(list(tmp_path.iterdir())) == 4


def test_a_converted_model_goes_by_its_checkpoints_name(wide, tmp_path):
    converted = packwise("pull", f"{wide}/checkpoint:Q4_0", env={"HF_ASSETS_CACHE": tmp_path}).stdout.strip()
    with chatting(converted) as say:
        say(f"/save {tmp_path}/chat.json")
    assert json.loads((tmp_path / "chat.json").read_text())["model"] == "checkpoint:Q4_0"


def test_a_saved_chat_keeps_its_pictures(seeing, tmp_path):
    tiny = seeing("qwen3_5")
    with chatting(tiny.packed, *tiny.image_flags, "--temp", 0, "-n", 3, HOME=tmp_path) as say:
        say("What?")
        say("/save ~/chat.json")
        expected = say("And?")
        say("/load ~/chat.json")
        again = say("And?")
    assert (again.split("[read")[0], prompt_tokens(again)) == (expected.split("[read")[0], prompt_tokens(expected))


def test_input_history_is_private_and_can_be_turned_off(parrot, tmp_path):
    env, file = {"HOME": tmp_path, "PACKWISE_NO_HISTORY": 0}, tmp_path / ".local/state/packwise/history"
    with chatting(parrot, **env) as say:
        say("two\x1b\rlines")
        say("/set nohistory")
        say("a secret")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    for flags, variables in [(["--no-history"], {}), ([], {"PACKWISE_NO_HISTORY": 1})]:
        with chatting(parrot, *flags, **env | variables) as say:
            assert prompt_tokens(say(UP + "a secret")) == len("a secret")
    assert "secret" not in file.read_text()
    with chatting(parrot, **env) as say:
        assert prompt_tokens(say(UP * 2)) == len("two\nlines")
    with chatting(parrot, **env, XDG_STATE_HOME=file) as say:
        assert re.match(f"warning: cannot keep the input history.*\n{ANSWER}", say("Hi"))


SCHEMA = {
    "type": "object",
    "properties": {"size": {"const": "größer"}},
    "required": ["size"],
    "additionalProperties": False,
}


def test_a_schema_shapes_the_answer(parrot, tmp_path):
    request_form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    for schema, encoding in [(SCHEMA, "utf-8-sig"), (SCHEMA, "utf-16"), (request_form, "utf-8")]:
        (tmp_path / "schema.json").write_text(json.dumps(schema, ensure_ascii=False), encoding)
        answer = packwise("run", parrot, "Hi", "--schema", tmp_path / "schema.json", "--seed", 1).stdout
        assert json.loads(answer) == {"size": "größer"}
    assert "may be incomplete" in packwise("run", parrot, "Hi", "--schema", json.dumps(SCHEMA), "-n", 2).stderr


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not valid JSON"),
        ('{"size": 3}', "not a JSON schema"),
        ("[]", "not a JSON schema"),
        (None, "limit of 1 MiB"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_looked_for(tmp_path, text, reason):
    (tmp_path / "schema.json").write_text(text or " " * 2**21)
    assert reason in refusal("run", "missing.gguf", "Hi", "--schema", tmp_path / "schema.json")
