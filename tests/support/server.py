"""Run `packwise serve` on a free loopback port, and write a model that says what a test needs it to."""

import contextlib
import dataclasses
import itertools
import time
import warnings

import gguf
import numpy as np
import openai
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

import local_server
from local_server import PATIENCE
from support.binary import BINARY


@dataclasses.dataclass
class Server(local_server.LocalServer):
    client: openai.OpenAI
    model: str

    def anthropic(self, key="unused"):
        import anthropic

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        options = {"api_key": key, "max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", http_client=direct, **options)

    def ollama(self):
        import ollama

        return ollama.Client(f"http://127.0.0.1:{self.port}", timeout=PATIENCE, trust_env=False)

    def chat(self, messages, **request):
        """A greedy chat completion. A string is one user message."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            messages=messages, **{"model": self.model, "temperature": 0} | request
        )

    def complete(self, prompt, **request):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(prompt=prompt, **{"model": self.model, "temperature": 0} | request)

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == f"packwise_{name}"
        )

    def wait_for(self, name, value):
        deadline = time.monotonic() + PATIENCE
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is still {self.metric(name)}"
            time.sleep(0.01)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serve(*arguments, key="unused", logs=False, address_space=None, threads=1):
    """The server must end cleanly when the block does. Unless `logs` is set, it is quiet and must not log anything."""
    arguments = [*["--threads", threads] * bool(threads), *arguments, *["--quiet"] * (not logs)]
    with local_server.start(BINARY, arguments, address_space) as started:
        direct = openai.DefaultHttpxClient(trust_env=False)
        options = {"api_key": key, "max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
        with openai.OpenAI(base_url=f"http://127.0.0.1:{started.port}/v1", http_client=direct, **options) as client:
            yield Server(**vars(started), client=client, model=client.models.list().data[0].id)
    assert logs or started.log == []


def write_parrot(path, template, scripts, control=()):
    """Write a llama that recites. Each script is a list of distinct tokens, and is followed by the end of the turn.

    The layer adds nothing, so a token's logits depend on that token alone. After any prompt the model begins the first
    script, unless a `logit_bias` from the returned list picks another. Tokens in `control` are control tokens.
    """
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*itertools.chain(*scripts), "<|im_end|>"]
    assert len(set(words)) == len(words) < 64
    number = {word: len(alphabet) + i for i, word in enumerate(words)}
    size, width = len(alphabet) + len(words), 64
    embedding, head = np.zeros((size, width), np.float32), np.zeros((size, width), np.float32)
    embedding[: len(alphabet), -1] = 1
    embedding[len(alphabet) :] = np.eye(len(words), width)
    head[number[scripts[0][0]], -1] = 4
    for script in scripts:
        for word, following in itertools.pairwise([*script, "<|im_end|>"]):
            head[number[following], words.index(word)] = 30

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(65536)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    writer.add_token_list(alphabet + [word if word in control else spell(word)[0][0] for word in words])
    writer.add_token_types([gguf.TokenType.CONTROL if word in control else 1 for word in alphabet + words])
    writer.add_token_merges(["no merges"])
    writer.add_eos_token_id(size - 1)
    writer.add_chat_template(template)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", head)
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, width), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [{str(number[script[0]]): 100} for script in scripts]


def write_parrot_adapter(path, vocabulary, token, strength):
    """A LoRA of the parrot's head, which raises the logit of `token` after any prompt by `strength`."""
    a, b = np.zeros((1, 64), np.float32), np.zeros((vocabulary, 1), np.float32)
    a[0, -1], b[token] = 1, strength
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 1)
    writer.add_tensor("output.weight.lora_a", a)
    writer.add_tensor("output.weight.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
