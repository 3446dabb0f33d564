"""What the commands print: no escape codes from elsewhere, and our words for other programs' flags."""

import re

import pytest

from support import ROOT, packwise
from support.binary import terminal
from support.ollama_store import add_model
from support.server import write_parrot

CODES = "\x1b]0;title\x07\x9b2J\r\x08"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def test_escape_codes_do_not_reach_the_terminal(tmp_path):
    model, raising = tmp_path / f"a{CODES}.gguf", tmp_path / "raising.gguf"
    chat = '{"messages": [{"role": "user", "content": "Hi"}]}'
    write_parrot(model, f"{{{{ {CODES!a} }}}}".replace("\\x", "\\u00"), [[CODES]])
    write_parrot(raising, f"{{{{ raise_exception('{CODES}') }}}}", [["a"]])
    add_model(tmp_path / "ollama", f"m:{CODES}", model=b"")
    for command, *arguments in [
        ("run", raising, "Hi"),
        ("run", f"missing{CODES}.gguf", "Hi"),
        ("run", model, "Hi", "--temp", CODES),
        ("run", model, "Hi", "--schema", CODES),
        ("inspect", model),
        ("inspect", model, "--json"),
        ("inspect", "m"),
        ("list",),
        ("list", "--json"),
        ("pull", model),
        ("rm", model),
        ("tokenize", model, chat, "--chat", "--render"),
        (CODES,),
    ]:
        with terminal(*arguments, command=command, HF_HOME=tmp_path, OLLAMA_MODELS=tmp_path / "ollama") as process:
            output = process.read().replace("\r\n", "\n")
        assert "2J" in output, (command, arguments)
        assert not CONTROL.search(output), (command, arguments)
    assert packwise("tokenize", model, chat, "--chat", "--render").stdout == CODES.replace("\r", "\n")


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("run m.gguf -ngl 99", "--device gpu"),
        ("run m.gguf --format=json", "--schema"),
        ("run m.gguf --keepalive 5m", "--idle-unload"),
        ("run m.gguf --stop -c --n-predict 9", "--max-tokens"),
        ("serve m.gguf -c 4096", "--ctx"),
        ("serve m.gguf --temp 0", "--config"),
        ("serve -hf owner/repo", "as an argument"),
        ("-m m.gguf", "as an argument"),
        ("show m", "packwise inspect"),
        ("stop m", "--idle-unload"),
        ("run m.gguf --temp 0 --nonsense", "unexpected argument '--nonsense'"),
    ],
)
def test_another_programs_flag_gets_ours(line, ours):
    assert ours in packwise(*line.split(), code=2).stderr


def test_every_flag_on_the_page_for_switchers_is_taken_or_answered():
    rows = [row.split("|")[1] for row in (ROOT / "docs" / "switching.md").read_text().splitlines() if row[:1] == "|"]
    flags = {flag for row in rows for flag in re.findall(r"`(-[-\w]+)", row)}
    assert len(flags) > 30
    for flag in flags:
        replies = [packwise(command, flag, "--nonsense", code=2).stderr for command in ("run", "serve")]
        is_ours = any(re.search("value is required|invalid value|argument '--nonsense'", reply) for reply in replies)
        assert is_ours or f"has no flag {flag}: " in replies[0], flag
