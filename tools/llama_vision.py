"""llama.cpp's multimodal library, through llama-cpp-python (see llama_peer.py).

    llama_vision.py MODEL PROJECTOR IMAGE TEXT

As a script, it prints the number of tokens of an image and a text after it, and the next token's logits, as JSON. The
language model then computes in float32. The tests use it where PACKWISE_LLAMA_PYTHON is set.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

import llama_cpp as lib
from llama_cpp import mtmd_cpp as mtmd

import llama_peer

CONTEXT_TOKENS = 4096


class SeeingContext:
    def __init__(
        self, model: llama_peer.Model, projector: str, threads: int, flash: bool, float32: bool = False
    ) -> None:
        attention = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params = lib.llama_context_default_params()
        params.n_ctx, params.n_batch, params.flash_attn_type = CONTEXT_TOKENS, llama_peer.BATCH_TOKENS, attention
        params.n_threads = params.n_threads_batch = threads
        if float32:
            params.type_k = params.type_v = lib.GGML_TYPE_F32
        self.model, self.context = model, lib.llama_init_from_model(model.handle, params)

        mtmd.mtmd_helper_log_set(llama_peer.SILENCE, ctypes.c_void_p())
        tower_params = mtmd.mtmd_context_params_default()
        tower_params.n_threads, tower_params.flash_attn_type, tower_params.use_gpu = threads, attention, False
        self.tower = mtmd.mtmd_init_from_file(os.fsencode(projector), model.handle, tower_params)
        if not self.context or not self.tower:
            sys.exit(f"llama.cpp cannot load {projector}")

    def read(self, image: bytes, text: str) -> tuple[int, int]:
        """Runs an image file and then a text from an empty cache. Returns how many tokens are the image's, and all."""
        lib.llama_memory_clear(lib.llama_get_memory(self.context), False)
        data = (ctypes.c_uint8 * len(image)).from_buffer_copy(image)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self.tower, data, len(image), False)
        prompt, chunks = mtmd.mtmd_default_marker() + text.encode(), mtmd.mtmd_input_chunks_init()
        given, bitmaps = mtmd.mtmd_input_text(prompt, len(prompt), True, True), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        if not bitmap or mtmd.mtmd_tokenize(self.tower, chunks, ctypes.pointer(given), bitmaps, 1):
            sys.exit("llama.cpp cannot read the image")
        end = ctypes.pointer(lib.llama_pos())
        if mtmd.mtmd_helper_eval_chunks(self.tower, self.context, chunks, 0, 0, llama_peer.BATCH_TOKENS, True, end):
            sys.exit("llama.cpp failed to decode")
        lib.llama_synchronize(self.context)

        parts = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))]
        images = [part for part in parts if mtmd.mtmd_input_chunk_get_type(part) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE]
        counts = sum(map(mtmd.mtmd_input_chunk_get_n_tokens, images)), mtmd.mtmd_helper_get_n_tokens(chunks)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return counts

    def logits(self) -> list[float]:
        return lib.llama_get_logits_ith(self.context, -1)[: self.model.vocabulary]


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    peer = SeeingContext(llama_peer.Model(sys.argv[1]), sys.argv[2], threads=1, flash=False, float32=True)
    _, tokens = peer.read(Path(sys.argv[3]).read_bytes(), sys.argv[4])
    print(json.dumps({"tokens": tokens, "logits": peer.logits()}))
