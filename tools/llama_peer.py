"""llama.cpp as a speed peer, through llama-cpp-python built for this processor.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python==0.3.38

This calls the C interface as llama-bench does, with llama.cpp's default settings: random tokens, no sampling, and
logits for each sequence's last token only. As a script, it prints the seconds from opening MODEL to its first token.

    llama_peer.py MODEL [THREADS]
"""

import ctypes
import os
import random
import sys
import time

import llama_cpp as lib

SHORT_PROMPT = 12
BATCH_TOKENS = 2048

SILENCE = lib.llama_log_callback(lambda *_: None)


class Model:
    def __init__(self, path: str) -> None:
        lib.llama_log_set(SILENCE, ctypes.c_void_p())
        lib.llama_backend_init()
        self.handle = lib.llama_model_load_from_file(os.fsencode(path), lib.llama_model_default_params())
        if not self.handle:
            sys.exit(f"llama.cpp cannot load {path}")
        self.vocabulary: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.handle))


class Context:
    """`sequences` sequences that each hold `depth` tokens whenever a run starts, and have room for `room` more."""

    def __init__(self, model: Model, threads: int, flash: bool, room: int, depth: int = 0, sequences: int = 1) -> None:
        params = lib.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_batch = (depth + room + 64) * sequences, sequences, BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.model, self.depth, self.sequences = model, depth, sequences
        self.handle = lib.llama_init_from_model(model.handle, params)
        if not self.handle:
            sys.exit("llama.cpp cannot make a context of that size")
        self.batch = lib.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.feed(0, depth)

    def feed(self, start: int, count: int) -> None:
        tokens = [(sequence, start + at) for sequence in range(self.sequences) for at in range(count)]
        for first in range(0, len(tokens), BATCH_TOKENS):
            part, batch = tokens[first : first + BATCH_TOKENS], self.batch
            batch.n_tokens = len(part)
            for index, (sequence, position) in enumerate(part):
                batch.token[index], batch.pos[index] = random.randrange(self.model.vocabulary), position
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = position == start + count - 1
            if lib.llama_decode(self.handle, batch):
                sys.exit("llama.cpp failed to decode")
        lib.llama_synchronize(self.handle)

    def rate(self, steps: int, width: int) -> float:
        """Tokens a second, over all sequences, for `steps` calls of `width` tokens each."""
        memory = lib.llama_get_memory(self.handle)
        if not self.depth:
            lib.llama_memory_clear(memory, False)
        elif not all(lib.llama_memory_seq_rm(memory, sequence, self.depth, -1) for sequence in range(self.sequences)):
            sys.exit("llama.cpp cannot roll this model's state back; measure it without a depth")
        start = time.perf_counter()
        for step in range(steps):
            self.feed(self.depth + step * width, width)
        return steps * width * self.sequences / (time.perf_counter() - start)


class Embedder:
    """Embeds `sequences` texts at a time, each cut to `length` tokens."""

    def __init__(self, model: Model, threads: int, flash: bool, sequences: int, length: int) -> None:
        params = lib.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = sequences * length
        params.n_seq_max, params.embeddings = sequences, True
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.model, self.sequences, self.length = model, sequences, length
        self.handle = lib.llama_init_from_model(model.handle, params)
        if not self.handle:
            sys.exit("llama.cpp cannot make a context of that size")
        # By their texts. Filling them from Python would be timed with the model.
        self.batches: dict[tuple[str, ...], lib.llama_batch] = {}

    def tokenize(self, text: str) -> list[int]:
        data, vocabulary = text.encode(), lib.llama_model_get_vocab(self.model.handle)
        ids = (lib.llama_token * (len(data) + 8))()
        count = lib.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)
        return [*ids[: min(count, self.length) - 1], ids[count - 1]]

    def batch_of(self, texts: tuple[str, ...]) -> lib.llama_batch:
        if texts not in self.batches:
            tokens = [(row, at, id) for row, text in enumerate(texts) for at, id in enumerate(self.tokenize(text))]
            batch = self.batches[texts] = lib.llama_batch_init(len(tokens), 0, 1)
            batch.n_tokens = len(tokens)
            for index, (sequence, position, id) in enumerate(tokens):
                batch.token[index], batch.pos[index], batch.logits[index] = id, position, True
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        return self.batches[texts]

    def embed(self, texts: list[str]) -> list[list[float]]:
        vectors, width = [], lib.llama_model_n_embd(self.model.handle)
        for first in range(0, len(texts), self.sequences):
            part = tuple(texts[first : first + self.sequences])
            if memory := lib.llama_get_memory(self.handle):
                lib.llama_memory_clear(memory, False)
            if lib.llama_decode(self.handle, self.batch_of(part)):
                sys.exit("llama.cpp failed to decode")
            vectors += [lib.llama_get_embeddings_seq(self.handle, row)[:width] for row in range(len(part))]
        return vectors


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    opened = time.perf_counter()
    Context(Model(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 2, True, SHORT_PROMPT).feed(0, SHORT_PROMPT)
    print(f"{time.perf_counter() - opened:.3f}")
