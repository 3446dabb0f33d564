"""What every command does with the text that it reads and the files that it writes."""

import json
import shutil
import subprocess

import pytest

from support import BINARY, packwise, refusal, wide_model

WRITERS = {
    "tokenize": "tokenize {model} --export",
    "logits": "logits {model} --ids 1,2,3 -o",
    "imatrix": "imatrix {model} -f text.txt --ctx 32 --chunks 1 -o",
    "compare": "compare {model} {model} -f text.txt --ctx 32 --chunks 1 --html",
    "convert": "convert {model} --type F16 -o",
}
"""Each command that writes a file, up to that file's name."""
SHARDS = [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def folder(wide, tmp_path, monkeypatch):
    """The current folder, with a checkpoint, its shards and a text."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(wide, tmp_path / "work", ignore=shutil.ignore_patterns("*.gguf"))
    monkeypatch.chdir(folder)
    packwise("convert", wide / "f16.gguf", "--type", "F16", "--split-max-size", "2.5MB", "-o", "m.gguf")
    return folder


def contents(folder):
    return {path: (path.is_symlink(), path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def shell(command, prelude=""):
    return subprocess.run(
        ["bash", "-c", f'{prelude} "$0" {command}', BINARY], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_no_input_is_replaced_by_any_name(folder, command):
    (folder / "soft").symlink_to(SHARDS[2])
    (folder / "hard").hardlink_to(SHARDS[1])
    cases = [(SHARDS[0], output) for output in (SHARDS[0], f"../work/{SHARDS[2]}", "soft", "hard")]
    cases += [("checkpoint", f"checkpoint/{name}") for name in ("tokenizer.json", "model.safetensors")]
    cases += [(SHARDS[0], "text.txt")] * ("text.txt" in command)
    before = contents(folder)
    for model, output in cases:
        assert "one of the inputs" in refusal(*command.format(model=model).split(), output)
    assert "cannot write absent/out" in refusal(*command.format(model="checkpoint").split(), "absent/out")
    assert contents(folder) == before
    assert not (folder.parent / "cache").exists(), "a checkpoint was converted before the output was checked"


def test_adapters_streams_and_shards_to_be_are_guarded_too(folder):
    (folder / "peft").mkdir()
    for name in ("peft/adapter_config.json", "peft/adapter_model.safetensors", "out-00002-of-00003.gguf"):
        (folder / name).write_text("precious")
    (folder / "stdout").symlink_to("/dev/stdout")
    (folder / "log").touch()
    before, logits = contents(folder), f"logits {SHARDS[0]} --ids 1"
    for command in (
        f"{logits} --lora peft -o peft/adapter_config.json",
        f"{logits} --lora peft/adapter_config.json -o peft/adapter_model.safetensors",
        f"imatrix {SHARDS[0]} -f - -o text.txt < text.txt",
        f"convert {SHARDS[0]} --bpw 5 --split-max-size 1MB -o m.gguf",
        f"convert {SHARDS[0]} --imatrix out-00002-of-00003.gguf --split-max-size 1MB -o out.gguf",
    ):
        assert "one of the inputs" in shell(command).stderr, command
    assert "is standard output" in shell(f"{logits} -o stdout >> log").stderr
    assert contents(folder) == before


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_leaves_the_old_output(folder, command):
    (folder / "out").write_text("precious")
    before = contents(folder)
    done = shell(f"{command.format(model=SHARDS[0])} out", "trap '' XFSZ; ulimit -f 1;")
    assert (done.returncode, "cannot write out: File too large" in done.stderr) == (1, True), done.stderr
    assert contents(folder) == before


def test_a_full_disk_leaves_all_the_old_shards_and_no_new_one(folder):
    arguments = ["convert", "checkpoint", "--split-max-size", "300KB", "-o", "out.gguf"]
    shards = [folder / name for name in packwise(*arguments).stdout.split()]
    sizes = [shard.stat().st_size for shard in shards]
    limit = (max(sizes) - 1) // 1024
    assert sizes[0] <= limit * 1024, "the first shard has to fit"
    for shard in shards:
        shard.unlink()
    for old in ([], shards):
        for shard in old:
            shard.write_text("precious")
        before = contents(folder)
        assert "File too large" in shell(" ".join(arguments), f"trap '' XFSZ; ulimit -f {limit};").stderr
        assert contents(folder) == before


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("tokenize {model} --json --file {file}", "größer\r\n模型 🦀"),
        ("tokenize {model} --chat --render < {file}", json.dumps({"messages": [{"role": "user", "content": "Hi"}]})),
        ("run {model} --temp 0 -n 4 < {file}", "größer 🦀"),
        ("perplexity {model} --ctx 32 --chunks 1 -f {file}", wide_model.TEXT),
    ],
    ids=["tokenize", "chat", "run", "perplexity"],
)
def test_text_that_windows_saved_reads_the_same(wide, tmp_path, command, text):
    def read(data):
        (tmp_path / "in.txt").write_bytes(data)
        return shell(command.format(model=wide / "f16.gguf", file=tmp_path / "in.txt"))

    clean = read(text.encode())
    assert (clean.returncode, bool(clean.stdout)) == (0, True)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert read(f"\ufeff{text}".encode(encoding)).stdout == clean.stdout
    name = "standard input" if "<" in command else "in.txt"
    assert f"{name}: it is not UTF-8 text (see line 2); save it as UTF-8" in read("\ncafé".encode("cp1252")).stderr
