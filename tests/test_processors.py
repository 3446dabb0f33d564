"""A tiny model on other instruction sets. `scripts/test foreign` builds the programs."""

import os
import subprocess

import numpy as np
import pytest

import shaped_model
from support import BINARY, ROOT, logits, mean_kl, refusal

IDS = range(1, 41)
ARM = ROOT / "target/foreign/aarch64-unknown-linux-gnu/foreign/foreign"
WASM = ROOT / "target/foreign/wasm32-unknown-unknown/foreign/foreign.wasm"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]

# The processor that qemu emulates decides which instruction set is found.
PROGRAMS = {
    "neon-i8mm": [*QEMU, "max", ARM],
    "neon": [*QEMU, "neoverse-n1", ARM],
    "portable": [*QEMU, "cortex-a53", ARM],
    "simd128": ["node", ROOT / "tests/foreign/run_wasm.mjs", WASM],
}


@pytest.fixture(scope="module", params=["tiny-llama", "tiny-qwen35"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("processors") / "model.gguf"
    shaped_model.write(request.param, str(path), "Q4_K_M", 0)
    exact = logits(path, IDS, "--exact")
    return path, exact, mean_kl(exact, logits(path, IDS))


@pytest.mark.parametrize("isa", PROGRAMS)
def test_another_processor_is_as_close_to_float32_as_this_one(model, isa):
    path, exact, native = model
    environment = os.environ | {"PACKWISE_ISA": isa}
    done = subprocess.run(PROGRAMS[isa], input=path.read_bytes(), capture_output=True, env=environment, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
    assert mean_kl(exact, np.frombuffer(done.stdout, np.float32).reshape(exact.shape)) < 1.25 * native


def test_an_unknown_instruction_set_is_refused_with_the_choices(model):
    message = refusal("bench", model[0], env={"PACKWISE_ISA": "mmx"})
    assert "mmx" in message
    assert "portable" in message


def test_the_pieces_of_kernels_are_inlined():
    """They are only hinted at, and one that the compiler left as a call would slow its instruction set down."""
    symbols = subprocess.check_output(["nm", "--demangle", BINARY], text=True)
    assert "::enter::" in symbols
    assert "::piece::" not in symbols
