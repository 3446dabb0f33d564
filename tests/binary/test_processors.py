"""Whole models on every instruction set: native, emulated and under qemu. `scripts/test foreign` builds the programs."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

from support import BINARY, ROOT, families, logits, mean_kl, packwise, refusal, shaped_model, tools

IDS, EXACT_IDS = range(1, 41), range(1, 7)
BUILDS = ROOT / "target/foreign"
ARM = BUILDS / "aarch64-unknown-linux-gnu/foreign/foreign"
EMULATED = BUILDS / "x86_64-unknown-linux-gnu/foreign/foreign"
WASM = BUILDS / "wasm32-unknown-unknown/foreign/foreign.wasm"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]

# The processor that qemu emulates decides which instruction set is found.
PROGRAMS = {
    "neon-i8mm": [*QEMU, "max", ARM],
    "neon": [*QEMU, "neoverse-n1", ARM],
    "portable": [*QEMU, "cortex-a53", ARM],
    "avx-vnni": [EMULATED],
    "avx512-vnni": [EMULATED],
    "avx512-vbmi": [EMULATED],
}
# Between them: K-quants, codebooks, floats, experts, a delta net, convolutions, sinks, soft caps and YaRN.
SHAPED = {"tiny-llama": "IQ3_S", "tiny-qwen35moe": "Q4_K_M"}
CONVERTED = {"gpt-oss-yarn": "Q4_0", "gemma2": "F16", "gemma4-experts": "Q8_0", "lfm2": "BF16"}
# Latent attention, grouped routing and Mamba-2.
CONVERTED |= {"deepseek-v3": "Q8_0", "nemotron_h": "Q8_0"}


@pytest.fixture(scope="module", params=[*SHAPED, *CONVERTED])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("processors") / "model.gguf"
    if request.param in SHAPED:
        shaped_model.write(request.param, str(path), SHAPED[request.param], 0)
    else:
        families.build(families.CASES[request.param], path.parent / "checkpoint")
        packwise("convert", path.parent / "checkpoint", "-o", path, "--type", CONVERTED[request.param])
    return path


def native_logits(model, **environment):
    """The rows that tests/foreign writes."""
    return np.concatenate([logits(model, IDS, env=environment), logits(model, EXACT_IDS, "--exact", env=environment)])


def foreign_logits(model, command, **environment):
    tools.require(command[-1].exists(), f"the build for {command[-1].parents[1].name}")
    command = [tools.program(command[0]), *command[1:]]
    environment = os.environ | environment
    done = subprocess.run(command, input=model.read_bytes(), capture_output=True, env=environment, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
    return np.frombuffer(done.stdout, np.float32).reshape(len(IDS) + len(EXACT_IDS), -1)


def native_instruction_sets(model):
    message = refusal("bench", model, env={"PACKWISE_ISA": "mmx"})
    assert "mmx" in message
    return re.search("choose one of: (.*)", message)[1].split(", ")


def test_every_native_instruction_set_gives_the_same_logits(model):
    expected, names = native_logits(model), native_instruction_sets(model)
    assert np.isfinite(expected).all()
    assert len(names) > 1
    for name in names:
        assert native_logits(model, PACKWISE_ISA=name).tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("isa", PROGRAMS)
def test_another_processor_gives_the_same_logits(model, isa):
    assert foreign_logits(model, PROGRAMS[isa], PACKWISE_ISA=isa).tobytes() == native_logits(model).tobytes()


def test_webassembly_is_as_close_to_float32_as_this_processor(model):
    found = foreign_logits(model, ["node", ROOT / "tests/foreign/run_wasm.mjs", WASM])
    exact = logits(model, IDS, "--exact")
    assert mean_kl(exact, found[: len(IDS)]) < 1.25 * mean_kl(exact, logits(model, IDS))
    assert mean_kl(exact[: len(EXACT_IDS)], found[len(IDS) :]) < 1e-8


def test_bench_prints_its_choices_and_a_variable_pins_them(shaped):
    def choices(**environment):
        return json.loads(packwise("bench", model, "-p", 64, "-n", 4, "--json", env=environment).stdout)["tuning"]

    model = shaped("tiny-llama")
    assert re.search(r"^  Q4_K-narrow/1=\S+:gemv:", packwise("bench", model, "-p", 0, "-n", 4).stdout, re.MULTILINE)
    unusual = [re.sub(r":(bands|streams):\d+", ":streams:16", choice) for choice in choices()]
    assert "Q4_K-narrow/17+" in "".join(unusual)
    assert choices(PACKWISE_TUNING=",".join(unusual)) == unusual
    pinned = logits(model, IDS, env={"PACKWISE_TUNING": "\n".join(unusual)})
    assert pinned.tobytes() == logits(model, IDS, env={"PACKWISE_TUNING": "off"}).tobytes()
    assert re.search(
        "PACKWISE_TUNING.*Q4_K/1=fast.*lacks", refusal("bench", model, env={"PACKWISE_TUNING": "Q4_K/1=fast"})
    )


def test_kernels_have_their_own_names_and_their_pieces_are_inlined():
    """Pieces are only hinted at, and one that the compiler left as a call would slow its instruction set down."""
    symbols = subprocess.check_output([tools.program("nm"), "--demangle", BINARY], text=True)
    assert re.search(r"packwise_isa_\w+::gemm::Q4_K", symbols)
    assert not re.search(r"inlined_piece|packwise_isa_\w+::(\w+::)*(dot_halves|sdot|smmla)", symbols)
