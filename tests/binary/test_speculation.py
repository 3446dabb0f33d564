"""Speculation changes how many steps an answer takes, and nothing else."""

import copy
import itertools
import json
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from speculation_bench import REWRITE
from support import awkward_files, families, llama_cpp, logits, mean_kl, packwise, refusal
from support.hub import files_in
from support.server import serve

ANSWER_TOKENS = 48


def answer(model, prompt, how, *flags, tuning="off"):
    """The text, and how many draft tokens were accepted and verified. With tuning off, no clock has a say in those counts."""
    flags = ["-n", ANSWER_TOKENS, "-v", *["--speculate", how] * bool(how), *flags]
    done = packwise("run", model, prompt, *flags, env={"PACKWISE_TUNING": tuning})
    counts = re.search(r"(\d+) of (\d+) draft tokens accepted", done.stderr)
    return done.stdout, *(map(int, counts.groups()) if counts else (0, 0))


@pytest.mark.parametrize("sampling", [("--temp", 0), ("--temp", 0.7, "--seed", 3)], ids=["greedy", "seeded"])
def test_a_trained_model_writes_the_same_text_in_fewer_steps(smollm2_q8_0, smollm2_q4_1, sampling):
    # The text has begun to repeat itself, so it goes on doing so whichever way a close choice falls.
    prompt, sampling = f"{REWRITE}\n\n{REWRITE}\n\n{REWRITE[:200]}", ("--raw", *sampling)
    plain, *counts = answer(smollm2_q8_0, prompt, "off", *sampling)
    assert counts == [0, 0]
    for how in None, smollm2_q4_1:
        text, right, _ = answer(smollm2_q8_0, prompt, how, *sampling)
        assert text == plain
        assert right > ANSWER_TOKENS / 3
        assert answer(smollm2_q8_0, prompt, how, *sampling, tuning="")[0] == plain


def test_sampled_tokens_follow_the_models_distribution(tmp_path):
    model = families.build(families.CASES["llama"], tmp_path)
    packwise("convert", tmp_path, "-o", path := tmp_path / "tiny.gguf", "--type", "F32")
    letters, length, temperature = families.encode(tmp_path, "ab"), 4, 2.0
    # The prompt makes lookup sure of what comes next, and the model is not.
    prompt = families.encode(tmp_path, "aab" * 12 + "aa")
    endings = list(itertools.product(range(2), repeat=length))
    with torch.no_grad():
        rows = model(torch.tensor([prompt + [letters[i] for i in ending] for ending in endings])).logits
    odds = (rows[:, -length - 1 : -1, letters] / temperature).softmax(-1)
    expected = odds.gather(-1, torch.tensor(endings)[..., None]).prod(1).flatten().numpy()

    request = {"max_tokens": length, "temperature": temperature, "n": 125, "logit_bias": dict.fromkeys(letters, 100)}
    untruncated = {"top_p": 1, "extra_body": {"top_k": 0, "min_p": 0}}
    with serve(path, "--exact", "--parallel", 1) as server:
        replies = [server.complete(prompt, seed=1000 * seed, **request, **untruncated) for seed in range(24)]
        checked, accepted = (server.metric(f"{name}_guesses_total") for name in ["checked", "accepted"])
    texts = [choice.text for reply in replies for choice in reply.choices]
    assert min(accepted, checked - accepted) > len(texts) / 10
    counts = np.array([texts.count("".join("ab"[i] for i in ending)) for ending in endings])
    assert counts.sum() == len(texts)
    # Pearson's statistic, against its 99.9th percentile for 15 degrees of freedom.
    assert ((counts - len(texts) * expected) ** 2 / (len(texts) * expected)).sum() < 37.7


class PredictionBlock(torch.nn.Module):
    """Qwen3.5's block, from transformers' own layers and under the checkpoint's names."""

    def __init__(self, body):
        super().__init__()
        self.fc = torch.nn.Linear(2 * body.config.hidden_size, body.config.hidden_size, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[-1])])
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(body.norm) for _ in range(3))

    def forward(self, body, tokens, states):
        joined = torch.cat([self.pre_fc_norm_embedding(body.embed_tokens(tokens)), self.pre_fc_norm_hidden(states)], -1)
        positions = torch.arange(tokens.shape[1]).expand(3, 1, -1)
        mask = torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)
        return self.norm(self.layers[0](self.fc(joined), body.rotary_emb(joined, positions), attention_mask=mask))


@pytest.fixture(scope="module")
def predicting(tmp_path_factory):
    """A random Qwen3.5 whose block has learned the model's greedy answer to one prompt, and only one token ahead."""
    folder = tmp_path_factory.mktemp("tiny")
    model, prompt = families.build(families.CASES["qwen35"], folder), families.TEXT
    ids = torch.tensor([families.encode(folder, prompt)])
    with torch.no_grad():
        text = model.generate(ids, max_new_tokens=ANSWER_TOKENS, do_sample=False, eos_token_id=None)
        states = model.model(text).last_hidden_state
    block = PredictionBlock(model.model)
    model.requires_grad_(False)
    optimizer = torch.optim.Adam(block.parameters(), 0.01)
    # Tokens are hidden at random, so that the block must rely on the model's states.
    for _ in range(60):
        tokens = torch.where(torch.rand(1, text.shape[1] - 2) < 0.5, text[:, 1:-1], 0)
        scores = model.lm_head(block(model.model, tokens, states[:, :-2]))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores[0], text[0, 2:]).backward()
        optimizer.step()
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights |= {f"mtp.{name}": value.contiguous() for name, value in block.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "with-block.safetensors")
    (folder / "with-block.safetensors").replace(folder / "model.safetensors")
    packwise("convert", folder, "-o", path := folder.with_suffix(".gguf"), "--type", "F32")
    return SimpleNamespace(folder=folder, path=path, prompt=prompt)


def test_the_mtp_block_is_converted_and_drafts_as_it_was_trained_to(predicting):
    flags = ("--temp", 0, "--exact")
    plain, *_ = answer(predicting.path, predicting.prompt, "off", *flags)
    text, right, checked = answer(predicting.path, predicting.prompt, "mtp", *flags)
    assert text == plain
    assert right >= 0.4 * ANSWER_TOKENS
    assert checked > right, "some draft tokens should be rejected, to roll the recurrent state back"


def test_llama_cpp_reads_a_file_with_the_block_and_quantizes_it_alike(predicting, tmp_path):
    ids, peer = llama_cpp.logits(predicting.path, families.TEXT, *llama_cpp.FLOAT32)
    assert mean_kl(peer, logits(predicting.path, ids, "--exact")) < 1e-8
    packwise("convert", predicting.path, "-o", ours := tmp_path / "ours.gguf", "--type", "Q4_K_M")
    theirs = llama_cpp.quantize(predicting.path, tmp_path / "theirs.gguf", "Q4_K_M")
    types = [{tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors} for path in (ours, theirs)]
    assert "blk.3.nextn.eh_proj.weight" in types[0]
    assert types[0] == types[1]
    assert json.loads(packwise("compare", predicting.folder, predicting.path, "--json").stdout)["differences"] == []


def test_the_server_speculates_for_several_clients_and_follow_ups(predicting):
    def conversations(how):
        with serve(predicting.path, "--speculate", how, "--exact") as server:
            prompts = [predicting.prompt, predicting.prompt[:40]]
            first = [choice.text for choice in server.complete(prompts, max_tokens=20).choices]
            second = server.complete(predicting.prompt + first[0] + " and", max_tokens=20).choices[0].text
            return [*first, second], server.metric("accepted_guesses_total")

    (plain, none), (texts, accepted) = conversations("off"), conversations("mtp")
    assert texts == plain
    assert none == 0 < accepted


def test_an_mtp_block_in_a_file_of_its_own_is_found_beside_the_model(predicting, shaped, hub, tmp_path):
    def write(name, is_kept):
        def edit(tensors):
            for tensor in [tensor for tensor in tensors if tensor.startswith("blk.")]:
                if not is_kept(tensor):
                    del tensors[tensor]

        awkward_files.rewrite(predicting.path, folder / name, edit=edit)
        return folder / name

    # As llama.cpp's converter writes them: the block's file has the embedding, the final norm and the head too.
    (folder := tmp_path / "tiny").mkdir()
    model = write("tiny-F32.gguf", lambda tensor: not tensor.startswith("blk.3."))
    assert "mtp-*.gguf" in refusal("run", model, "Hello", "--speculate", "mtp")
    block = write("mtp-tiny-F32.gguf", lambda tensor: tensor.startswith("blk.3."))
    hub.repositories["someone/tiny"] = files_in(folder)

    flags = ("--temp", 0, "--exact")
    expected = answer(predicting.path, predicting.prompt, "mtp", *flags)
    for name, how in [(model, "mtp"), (folder, "mtp"), ("someone/tiny", "mtp"), (model, block)]:
        assert answer(name, predicting.prompt, how, *flags) == expected
    with serve(predicting.path, model, "--speculate", "mtp", "--exact") as server:
        server.complete(predicting.prompt, model="tiny-F32", max_tokens=20)
        assert server.metric("accepted_guesses_total") > 0
    assert "this model's own mtp" in refusal("run", shaped("tiny-qwen35"), "Hello", "--speculate", block)


def test_what_cannot_guess_is_refused(smollm2_q4_1, predicting, tmp_path):
    def message(how):
        return refusal("run", smollm2_q4_1, "Hello there", "--speculate", how, cwd=tmp_path)

    assert "no MTP block" in message("mtp")
    assert "vocabulary is not this model's" in message(predicting.path)
    assert "takes off, ngram, mtp or a draft model" in message("ngrams")
    assert "no MTP block" in refusal("serve", smollm2_q4_1, "--port", 0, "--speculate", "mtp")
