"""llama.cpp's programs, as oracles. This build has no vector kernels, so never time it."""

import base64
import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from support import tools
from support.paths import ROOT, TOOLS

FLOAT32 = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
"""With float32 weights, these flags make all of its arithmetic float32."""

QUANTIZED_ACTIVATIONS = ("-ub", "8")
"""Large batches run in float; small ones go through the quantized kernels."""


def run(program, *arguments):
    """The finished process."""
    path = tools.program(TOOLS / "llama" / "bin" / program)
    done = subprocess.run([path, *map(str, arguments)], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert done.returncode == 0, f"{program} failed:\n{done.stderr.decode(errors='replace')[-3000:]}"
    return done


@contextlib.contextmanager
def server(model, *flags):
    """Its server on a free loopback port, as a function from a path and any body to the answer."""
    command = [tools.program(TOOLS / "llama" / "bin" / "llama-server"), "-m", model, "-fit", "off", "-np", 1, "-t", 1]
    command = [*map(str, [*command, "--host", "127.0.0.1", "--port", 0, *FLOAT32, *flags])]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (address := re.search(r"listening on http://(127\.0\.0\.1:\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line

            def ask(path, body=None):
                with contextlib.closing(http.client.HTTPConnection(address[1], timeout=300)) as connection:
                    connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
                    return json.load(connection.getresponse())

            yield ask
        finally:
            process.kill()


def embeddings(model, texts, batch=512):
    """Pooled embeddings, not normalized, from its server. `llama-embedding` may exit before it has printed them."""
    with server(model, "--embedding", "-c", 512, "-b", batch, "-ub", batch) as ask:
        answer = ask("/v1/embeddings", {"input": texts, "embd_normalize": -1})
    assert "data" in answer, answer
    return [item["embedding"] for item in answer["data"]]


def logits_after_image(model, projector, image, text):
    """The number of tokens that it makes of an image and the text after it, and the logits of the next token.

    PACKWISE_LLAMA_PYTHON names a Python with llama-cpp-python, which then stands in for the tests' older llama.cpp.
    """
    if python := os.environ.get("PACKWISE_LLAMA_PYTHON"):
        command = [python, ROOT / "tools" / "llama_vision.py", model, projector, image, text]
        answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        return answer["tokens"], np.array(answer["logits"])
    with server(
        model, "--mmproj", projector, "-c", 1024, "--no-warmup", "--no-jinja", "--chat-template", "chatml"
    ) as ask:
        prompt = {"prompt_string": ask("/props")["media_marker"] + text}
        prompt["multimodal_data"] = [base64.b64encode(image.read_bytes()).decode()]
        # It reports nothing for a token that is part of a character. The logprobs are those before the grammar.
        options = {"n_predict": 1, "n_probs": 4096, "temperature": -1, "grammar": 'root ::= "a"'}
        answer = ask("/completion", {"prompt": prompt} | options)
    assert "completion_probabilities" in answer, answer
    choices = sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda choice: choice["id"])
    return answer["tokens_evaluated"], np.array([choice["logprob"] for choice in choices])


def logits(model, text, *flags):
    """The ids that it makes of `text` (special tokens are not parsed) and their logits, [tokens, vocabulary]."""
    room = len(text.encode()) + 8
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results.gguf"
        sizes = ("-c", room, "-b", max(room, 32), "-t", 2)
        run("llama-results", "-m", model, "-p", text, "-o", output, "--no-escape", "-fit", "off", *sizes, *flags)
        tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    ids = tensors["tokens"].tolist()
    # Some builds label the dimensions the other way round; the rows are always tokens.
    return ids, tensors["logits"].reshape(len(ids), -1)


def tokenize(model, text):
    """The ids of `text`, with special tokens parsed and BOS added as the file says."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "text"
        source.write_bytes(text.encode())
        return json.loads(
            run("llama-tokenize", "-m", model, "-f", source, "--ids", "--no-escape", "--log-disable").stdout
        )


def perplexity(model, text_file, context):
    """The perplexity and its standard error."""
    # A thread of its own prints the log, and on a busy machine the program can end before that has printed the result.
    for _ in range(5):
        done = run("llama-perplexity", "-m", model, "-f", text_file, "-c", context, "-t", 2)
        if found := re.search(rb"PPL = (\S+) \+/- (\S+)", done.stdout + done.stderr):
            return tuple(map(float, found.groups()))
    raise AssertionError(f"llama-perplexity printed no result:\n{done.stderr.decode(errors='replace')[-3000:]}")


def quantize(source, target, kind, *flags):
    run("llama-quantize", *flags, source, target, kind, 2)
    return target
