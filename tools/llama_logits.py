"""Save the logits that llama-cpp-python gives for some ids. The tests use it where PACKWISE_LLAMA_PYTHON is set.

    llama_logits.py MODEL IDS OUTPUT.npy [--float32]

Run it with a Python that has llama-cpp-python (see llama_peer.py). IDS are separated by commas. With --float32 and
float32 weights all arithmetic is float32; otherwise batches are small enough to go through the quantized kernels.
"""

import sys

import llama_cpp as lib
import numpy as np

import llama_peer


def logits(path: str, ids: list[int], float32: bool) -> np.ndarray:
    model, params = llama_peer.Model(path), lib.llama_context_default_params()
    params.n_ctx = params.n_batch = len(ids) + 32
    params.n_threads = params.n_threads_batch = 1
    if float32:
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.type_k = params.type_v = lib.GGML_TYPE_F32
    else:
        params.n_ubatch = 8
    context, batch = lib.llama_init_from_model(model.handle, params), lib.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for position, token in enumerate(ids):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    if not context or lib.llama_decode(context, batch):
        sys.exit("llama.cpp failed to decode")
    return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(ids), model.vocabulary)).copy()


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[4:] not in ([], ["--float32"]):
        sys.exit(__doc__)
    np.save(sys.argv[3], logits(sys.argv[1], [int(token) for token in sys.argv[2].split(",")], bool(sys.argv[4:])))
