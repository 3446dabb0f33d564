import gguf
import pytest

from support import awkward_files, models, shaped_model
from support.server import serve, write_parrot


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A plain and a recurrent model, both with Qwen3.5's template, which drops earlier thinking."""
    folder, template = tmp_path_factory.mktemp("tiny"), models.chat_template("qwen3_5_think")
    for name in "llama", "qwen35":
        shaped_model.write(f"tiny-{name}", str(folder / "plain"), "Q4_K_M", 0)
        keys = {"tokenizer.chat_template": (template, gguf.GGUFValueType.STRING, None)}
        awkward_files.rewrite(folder / "plain", folder / f"{name}.gguf", keys)
    return lambda name="llama": folder / f"{name}.gguf"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A server whose model thinks, says a word and calls `weather`. With the `logit_bias` in `answers` it says "Cold."."""
    path = tmp_path_factory.mktemp("agent") / "agent.gguf"
    call = ["<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": ', '"Os', 'lo"}', "}\n", "</tool_call>"]
    scripts = [["<think>", "Hm.", "</think>", "Wait.", *call], ["Cold", "."]]
    control = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    _, answers = write_parrot(path, models.chat_template("qwen3"), scripts, control)
    with serve(path, "--ctx", 4096) as server:
        server.answers = {"logit_bias": answers}
        yield server
