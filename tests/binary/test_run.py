"""`packwise run`, through pipes and through a terminal."""

import json
import os
import re
import subprocess

import pexpect
import pytest

from support import BINARY, logits, models, packwise, refusal
from support.binary import terminal
from support.server import write_parrot
from support.vocabularies import our_ids

QUESTION = "What is the capital of France?"


def test_the_default_model_answers_a_lone_argument():
    answer = packwise("run", "Why is the sky blue?", "--temp", 0, "-n", 48).stdout
    assert re.search("light|scatter", answer)


@pytest.mark.parametrize(
    "path",
    [
        *("my models/x.gguf", "my models/x", "my modles/real", "no such/x.GGUF", "the model.gguf:Q8_0", "My Models"),
        *("my models:Q8_0", "~/my models/x", "./not here", "/no/such folder", r"C:\My Models\x", "no such/"),
        *("no such/config.json", "no such/model.safetensors", "a real model.ggfu", "someone/repo:a b.gguf"),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_prompt(tmp_path, path):
    (tmp_path / "my models" / "real").mkdir(parents=True)
    (tmp_path / "a real model.gguf").touch()
    message = refusal("run", path, cwd=tmp_path, env={"HF_HOME": tmp_path, "HF_HUB_OFFLINE": 1})
    assert "If that was the prompt" in message
    assert "SmolLM2" not in message


@pytest.mark.parametrize(
    "prompt", ["Explain TCP/IP", "/no_think name a colour", "What is model.gguf?", "Translate: Bonjour", "what is 1/2"]
)
def test_a_sentence_is_not_taken_for_a_path(tmp_path, prompt):
    message = refusal("run", prompt, cwd=tmp_path, env={"HF_HOME": tmp_path, "HF_HUB_OFFLINE": 1})
    assert "SmolLM2-135M-Instruct is not in the cache" in message


def test_a_file_or_a_loose_word_is_not_taken_for_the_prompt(tmp_path):
    (tmp_path / "mmproj.gguf").touch()
    assert "--mmproj" in packwise("run", "m.gguf", tmp_path / "mmproj.gguf", code=2).stderr
    assert "put quotes around" in packwise("run", "m.gguf", "why", "not", code=2).stderr


def test_a_prompt_may_be_piped_in_whole_or_in_part(smollm2_q8_0):
    def run(*prompt, **options):
        return packwise("run", smollm2_q8_0, *prompt, "--temp", 0, "-n", 12, **options)

    done = run(QUESTION)
    # What follows the first sentence is a near tie.
    assert done.stdout.startswith("The capital of France is Paris.")
    assert (done.stdout[-1], done.stderr) == ("\n", "")
    assert run(stdin=f"\ufeff{QUESTION}").stdout == done.stdout
    assert run("Translate:", stdin="Bonjour").stdout == run("Translate:\n\nBonjour").stdout
    assert run(QUESTION, "--stop", "never", "--stop", " is").stdout == "The capital of France\n"
    assert "there is no prompt" in run(code=2).stderr


def test_raw_greedy_text_follows_the_logits(smollm2_q8_0):
    prompt = "The quick brown fox"
    ids = our_ids(smollm2_q8_0, prompt + packwise("run", smollm2_q8_0, prompt, "--raw", "--temp", 0, "-n", 4).stdout)
    assert logits(smollm2_q8_0, ids)[3:7].argmax(-1).tolist() == ids[4:8]


def test_a_seed_repeats_an_answer(smollm2_q8_0):
    def story(seed):
        return packwise("run", smollm2_q8_0, "Tell a story.", "--temp", 1.5, "--seed", seed, "-n", 12).stdout

    assert story(1) == story(1) != story(2)


def test_a_long_prompt_is_refused_and_a_long_answer_is_cut_with_a_word(smollm2_q8_0):
    count = len(our_ids(smollm2_q8_0, json.dumps({"messages": [{"role": "user", "content": QUESTION}]}), "--chat"))
    assert f"has {count} tokens, but the context holds 20" in refusal("run", smollm2_q8_0, QUESTION, "--ctx", 20)
    done = packwise("run", smollm2_q8_0, QUESTION, "--ctx", count + 2, "--temp", 0)
    assert done.stdout == "The capital\n"
    assert f"context of {count + 2} tokens is full" in done.stderr


@pytest.mark.parametrize(
    "flags", [("--temp", -1), ("--top-p", 2), ("--temp", "nan"), ("-n", 0), ("--raw", "--system", "a")]
)
def test_usage_errors_come_before_the_model_is_looked_for(flags):
    assert "error" in packwise("run", "missing.gguf", "Hello", *flags, code=2).stderr


def test_thinking_goes_to_stderr(tmp_path):
    write_parrot(tmp_path / "a parrot", models.chat_template("qwen3_5_think"), [["Hm.", "</think>", "\n\nYes."]])
    done = packwise("run", tmp_path / "a parrot", stdin="Hello")
    assert (done.stdout, done.stderr) == ("Yes.\n", "Hm.\n\n")


def test_a_closed_pipe_ends_the_answer_quietly(smollm2_q8_0):
    command = [BINARY, "run", smollm2_q8_0, "1, 2, 3,", "--raw", "--temp", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_closed_stderr_does_not_stop_the_command(tmp_path):
    write_parrot(tmp_path / "m.gguf", models.chat_template("smollm2"), [["Yes."]])
    command = [BINARY, "run", tmp_path / "m.gguf", "Hello", "--ctx", "99999"]
    assert packwise(*command[1:]).stderr.startswith("warning: this model was made for a context of 65536 tokens")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=writer, check=False)
    os.close(writer)
    assert (done.returncode, done.stdout) == (0, b"Yes.\n")


def test_python_can_run_the_command_twice_and_each_run_logs(capfd):
    from packwise import _native

    for _ in range(2):
        assert _native.main(["packwise", "inspect", "./missing.gguf"]) == 1
        assert capfd.readouterr().err.count("error: ") == 1


def test_a_chat(smollm2_q8_0):
    def turn(keys):
        chat.expect_exact("> ")
        chat.send(keys + "\r")

    def counts():
        chat.expect(r"read (\d+) tokens, (\d+) of them cached.*?wrote (\d+)")
        return [int(number) for number in chat.match.groups()]

    with terminal(smollm2_q8_0, "--temp", 0, "--ctx", 2048) as chat:
        turn("capital of France?\x01What is the ")  # Ctrl-A goes to the start of the line.
        chat.expect_exact("The capital of France is Paris.")
        read, _, wrote = counts()
        turn("And the capital of Italy?")
        chat.expect_exact("Rome")
        assert counts()[1] == read + wrote - 1

        turn("/clear")
        turn("\x1b[A" * 3)  # Up to the first question.
        assert counts()[::2] == [read, wrote]

        turn("Write a very long story, in ten chapters, about a lighthouse.")
        chat.expect(r"\n\w+ \w+ \w+")
        chat.sendintr()
        assert counts()[2] < 100
        turn("\x1b[200~" + "1" * 2048 + "\x1b[201~")  # Pasted.
        chat.expect_exact("the context holds 2048")
        turn("Stop. What is the capital of Japan?")
        assert counts()[0] < 200
        chat.expect_exact("> ")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


def test_a_model_cannot_send_escape_sequences_to_the_terminal(tmp_path):
    write_parrot(tmp_path / "m.gguf", models.chat_template("smollm2"), [["a\x1b]0;title\x07b"]])
    with terminal(tmp_path / "m.gguf", "Hello") as process:
        assert process.read().startswith("a\ufffd]0;title\ufffdb\r\n")


# Scripts depend on what follows, as version 0.1.0 released it. Add to these lists, and never take from them.
RUNTIME_FLAGS = "-t --threads --exact --kv-type --device --lora"
RELEASED_FLAGS = {
    "run": f"""{RUNTIME_FLAGS} --raw --system --reasoning-effort -n --max-tokens --stop --ctx -v --verbose --speculate
        --temp --temperature --top-k --top-p --min-p --repeat-penalty --frequency-penalty --presence-penalty --seed""",
    "serve": f"""{RUNTIME_FLAGS} --host --port --ctx --api-key --allow-origin --parallel --queue --cache-memory
        --cached-prompts --body-limit --speculate""",
    "inspect": "--json",
    "logits": f"{RUNTIME_FLAGS} --ids -o --output --embedding --step --ctx",
    "bench": f"{RUNTIME_FLAGS} -p --prompt -n --tokens -d --depth -r --runs --batch --width --json",
    "pull": "",
    "tokenize": "--file --json --chat --render --export",
    "convert": "-o --output --type --bpw --size -f --file --imatrix --split-max-size -t --threads",
    "imatrix": f"{RUNTIME_FLAGS} -f --file -o --output --ctx --chunks",
    "perplexity": f"{RUNTIME_FLAGS} -f --file --ctx --chunks --json",
    "compare": f"{RUNTIME_FLAGS} -f --file --ctx --chunks --json --html",
    "completions": "",
}
RELEASED_VALUES = {"--kv-type": "f32 f16 q8_0 q4_0", "--device": "cpu gpu auto"}
RELEASED_VARIABLES = """PACKWISE_API_KEY PACKWISE_GPU PACKWISE_GPU_MEMORY PACKWISE_ISA NO_COLOR XDG_CACHE_HOME HF_HOME
    HF_ENDPOINT HF_ASSETS_CACHE HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH
    HF_HUB_DISABLE_IMPLICIT_TOKEN HF_HUB_DISABLE_PROGRESS_BARS HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_OFFLINE
    TRANSFORMERS_OFFLINE"""


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_released_flags_are_still_accepted(command):
    def is_known(flag):
        # This asks the parser and not the help, so that a hidden alias counts.
        line = [BINARY, command, flag, "--help"]
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        return "unexpected argument" not in done.stderr

    assert f"packwise {command}" in packwise(command, "--help").stdout
    assert not is_known("--never-released")
    assert [flag for flag in RELEASED_FLAGS[command].split() if not is_known(flag)] == []


def test_released_values_are_still_accepted():
    for flag, values in RELEASED_VALUES.items():
        for value in values.split():
            assert "there is no prompt" in packwise("run", flag, value, code=2).stderr


def test_released_environment_variables_are_still_in_the_binary():
    binary = BINARY.read_bytes()
    assert [name for name in RELEASED_VARIABLES.split() if name.encode() not in binary] == []


def test_released_json_keys_are_still_printed(wide):
    def report(*arguments):
        return json.loads(packwise(*arguments, "--json").stdout)

    def missing(keys, value):
        return set(keys.split()) - set(value)

    model, text = wide / "f16.gguf", ["--file", wide / "text.txt", "--ctx", 16, "--chunks", 1]
    file = report("inspect", model)
    assert not missing("files version name architecture parameters file_bytes bits_per_weight metadata", file)
    assert not missing("tensors parameters bytes", file["types"]["F16"])
    assert not missing("name type shape bytes shard offset", file["tensors"][0])

    speed = report("bench", model, "-p", 2, "-n", 1, "-r", 1)
    assert not missing("prefill_tok_s decode_tok_s peak_rss_bytes kv_bytes first_token_s threads", speed)
    assert not missing("bandwidth_bytes_s bandwidth_share", speed)
    assert not missing("perplexity standard_error chunks tokens", report("perplexity", model, *text))

    candidate = report("compare", model, model, *text)
    assert not missing("model sound verdict file_bytes bits_per_weight tokens mean_kl p99_kl late_kl", candidate)
    assert not missing("top1_agreement embedding_cosine decode_tok_s first_parting_layer stream_errors", candidate)
    assert candidate["differences"] == []
    assert not missing("first_position mean_kl", candidate["kl_by_position"][0])
    assert not missing("name type reference_type error expected_error fault", candidate["tensors"][0])
    assert not missing("reference text candidates", report("compare", model, model, model, *text))
