"""llama.cpp's programs, as oracles. This build has no vector kernels, so never time it."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from support import tools
from support.paths import TOOLS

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


def embeddings(model, texts, batch=512):
    """Pooled embeddings, not normalized, from its server. `llama-embedding` may exit before it has printed them."""
    sizes = ["-c", 512, "-b", batch, "-ub", batch, "-np", 1, "-t", 1]
    command = [tools.program(TOOLS / "llama" / "bin" / "llama-server"), "-m", model, "--embedding", "-fit", "off"]
    command = [*map(str, [*command, "--host", "127.0.0.1", "--port", 0, *sizes, *FLOAT32])]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (address := re.search(r"listening on http://(127\.0\.0\.1:\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            with contextlib.closing(http.client.HTTPConnection(address[1], timeout=300)) as connection:
                connection.request("POST", "/v1/embeddings", json.dumps({"input": texts, "embd_normalize": -1}))
                answer = json.load(connection.getresponse())
        finally:
            process.kill()
    assert "data" in answer, answer
    return [item["embedding"] for item in answer["data"]]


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
