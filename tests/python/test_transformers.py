"""What people come to transformers for, on a packed model."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from packwise._fusion import binding
from packwise._modules import PackedLinear
from support import door, families, mean_kl, packwise

IDS = torch.arange(3, 1000, 83)[None]
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def packed(shaped):
    return door.load(shaped("tiny-llama"))


@pytest.fixture(params=["tiny-llama", "tiny-qwen35moe"])
def path(request, shaped):
    return shaped(request.param)


@pytest.fixture
def pair(path):
    """A packed model that computes in float32, and its dense twin, which runs none of our code."""
    return door.load(path, exact=True), door.load(path, dense=True, attn_implementation="eager")


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


def padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [900], [40, 41, 42]]


def step_logits(model, *args, **options):
    output = model.generate(*args, **GREEDY | options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits, 1)


def test_layers_run_fused_until_they_are_hooked_and_again_after(path):
    model = door.load(path)

    def linear_calls(**options):
        with door.calls_of(PackedLinear) as calls:
            model(IDS, **options)
        return len(calls)

    assert linear_calls() == 1, "the head alone"
    handle = model.model.layers[3].self_attn.v_proj.register_forward_hook(lambda *_: None)
    assert linear_calls() == 5
    handle.remove()
    assert linear_calls(output_hidden_states=True) == linear_calls() == 1


def test_hooks_that_only_look_change_no_bit(packed):
    expected = step_logits(packed.train().eval(), **padded(PROMPTS))
    for module in packed.model.layers[1].modules():
        handle = module.register_forward_hook(lambda *_: None)
        assert torch.equal(step_logits(packed, **padded(PROMPTS), max_new_tokens=2), expected[:, :2]), module
        handle.remove()


def recorded(model):
    """Each module's name with its first input and output, in the order of the calls."""
    seen = []

    def record(name):
        def hook(_, args, output):
            first = output[0] if isinstance(output, tuple) else output
            seen.append((name, args[:1], first if isinstance(first, torch.Tensor) else None))

        return hook

    for name, module in model.named_modules():
        # transformers' ways of running experts differ among themselves in how they call this one.
        if not name.endswith("experts.act_fn"):
            module.register_forward_hook(record(name))
    model(IDS)
    return seen


def test_hooks_see_the_dense_models_values_in_its_order(pair):
    pair[0](IDS)
    ours, dense = map(recorded, pair)
    assert [name for name, *_ in ours] == [name for name, *_ in dense]
    close([values for _, *values in ours], [values for _, *values in dense])


def test_hooks_see_values_within_the_packed_tolerance(packed, shaped):
    dense = door.load(shaped("tiny-llama"), dense=True)
    for (name, _, ours), (_, _, theirs) in zip(recorded(packed), recorded(dense), strict=True):
        assert ours is None or (ours - theirs).norm() < 0.06 * theirs.norm(), name


def test_a_hook_on_any_one_module_changes_the_result_as_in_the_dense_model(pair):
    def scaled(value):
        if isinstance(value, tuple):
            return tuple(map(scaled, value))
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value * torch.linspace(0.5, 1.5, value.shape[-1]) if is_float else value

    plain = pair[0](IDS).logits
    names = [name for name, _ in pair[0].named_modules() if "layers" not in name or ".2" in name or ".3" in name]
    for index, name in enumerate(names[2:]):
        results = []
        for model in pair:
            module = model.get_submodule(name)
            if index % 2 and "rotary" not in name:
                handle = module.register_forward_pre_hook(lambda _, args: scaled(args))
            else:
                handle = module.register_forward_hook(lambda _, args, output: scaled(output))
            results.append(model(IDS).logits)
            handle.remove()
        torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3, msg=name)
    assert torch.equal(pair[0](IDS).logits, plain)


def replace_a_linear(model, _):
    torch.manual_seed(0)
    model.model.layers[1].mlp.down_proj = torch.nn.Linear(512, 256)


def replace_a_layer(model, _):
    torch.manual_seed(0)
    model.model.layers[2] = modeling_llama.LlamaDecoderLayer(model.config, 2)


def replace_a_forward(model, _):
    model.model.layers[1].mlp.forward = torch.tanh


def replace_data(model, _):
    model.model.layers[1].input_layernorm.weight.data = torch.linspace(0, 2, 256)


def repeat_a_layer(model, _):
    model.model.layers[2] = model.model.layers[1]
    model.config.use_cache = False


def hook_from_a_hook(model, _):
    def add_hook(*_):
        model.model.layers[2].register_forward_pre_hook(lambda _, args: (args[0].cos(),))
        handle.remove()

    handle = model.model.embed_tokens.register_forward_hook(add_hook)


def patch_a_class(_, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x.sin())


def patch_a_function(_, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda query, key, *_: (query, key))


def ones(width):
    return torch.nn.Parameter(torch.ones(width), requires_grad=False)


CHANGES = {
    **{f.__name__: f for f in (replace_a_linear, replace_a_layer, replace_a_forward, replace_data)},
    **{f.__name__: f for f in (repeat_a_layer, hook_from_a_hook, patch_a_class, patch_a_function)},
    "remove_a_norm": lambda model, _: setattr(model.model.layers[0], "input_layernorm", torch.nn.Identity()),
    "change_activation": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "set_an_attribute": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
    "add_a_bias": lambda model, _: setattr(model.model.layers[0].self_attn.o_proj, "bias", ones(256)),
    "edit_in_place": lambda model, _: model.model.layers[0].input_layernorm.weight.data.mul_(2),
    "zero_packed_rows": lambda model, _: model.model.layers[0].mlp.up_proj.weight.data[:256].zero_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_first_call_acts_as_in_the_dense_model(change, shaped, monkeypatch):
    ours, dense = door.load(shaped("tiny-llama"), exact=True), door.load(shaped("tiny-llama"), dense=True)
    before = ours(IDS).logits
    for model in (ours, dense):
        change(model, monkeypatch)
    assert (ours(IDS).logits - before).abs().max() > 0.05
    close(ours(IDS).logits, dense(IDS).logits)


def test_the_log_says_why_a_module_is_not_fused(packed, caplog):
    packed.model.layers[2].self_attn.scaling = 0.5
    with caplog.at_level("DEBUG", "packwise.fusion"):
        packed(IDS)
    assert caplog.messages == [
        f"{path} is not fused: scaling was changed" for path in ("layers.2", "layers.2.self_attn")
    ]


def test_a_fault_in_our_own_code_is_raised_and_does_not_just_turn_fusion_off(packed, monkeypatch):
    monkeypatch.setattr(binding, "_weight", lambda module, _: module.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        packed(IDS)


def test_a_base_model_that_changes_hidden_states_between_queued_layers_is_caught(packed, monkeypatch):
    monkeypatch.setattr(
        modeling_llama.LlamaDecoderLayer, "__call__", lambda self, x, **rest: self.forward(x + 1, **rest)
    )
    with pytest.raises(RuntimeError, match="changes the hidden states between"):
        packed(IDS)


def test_a_global_hook_sees_every_module(packed):
    packed(IDS)
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        packed(IDS)
    assert seen >= set(packed.modules()) - {packed.model.layers}


def test_hidden_states_attentions_and_router_logits(pair):
    wanted = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}
    inputs = padded([[5, 6, 7, 8], [40, 41, 42, 43]])
    ours, dense = (model(**inputs, **wanted) for model in pair)
    assert len(ours.hidden_states) == 5
    assert ours.attentions
    for name in ("hidden_states", "attentions", "router_logits"):
        close(ours.get(name), dense.get(name))


def test_logits_processors_stopping_criteria_and_streamers(packed, shaped):
    tokenizer, plain = door.tokenizer(shaped("tiny-llama")), packed.generate(IDS, **GREEDY)[0, IDS.shape[1] :]
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    ban = transformers.SuppressTokensLogitsProcessor([plain[0].item()])

    def after_three(ids, *_, **__):
        return torch.tensor([ids.shape[1] == IDS.shape[1] + 3])

    options = {"logits_processor": [ban], "stopping_criteria": [after_three], "streamer": streamer}
    new = packed.generate(IDS, **GREEDY, **options)[0, IDS.shape[1] :]
    assert len(new) == 3
    assert plain[0] not in new
    assert "".join(streamer) == tokenizer.decode(new)


STRATEGIES = {
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampling": {"do_sample": True, "top_k": 5},
    "lookup": {"prompt_lookup_num_tokens": 3},
    "static": {"cache_implementation": "static"},
    "chunked": {"prefill_chunk_size": 5},
    "uncached": {"use_cache": False},
}


@pytest.mark.parametrize("options", STRATEGIES.values(), ids=STRATEGIES)
def test_decoding_strategies_give_the_dense_models_tokens(pair, options):
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append(model.generate(IDS.repeat(1, 2), **GREEDY | options))
    assert torch.equal(*results)


def test_a_hand_written_loop_gives_the_bits_of_one_prefill(path):
    model, ids = door.load(path), list(range(3, 1000, 7))
    with torch.enable_grad():
        assert model(IDS).logits.grad_fn is None
    # Longer than the cache's first buffers.
    np.testing.assert_array_equal(door.run(model, ids, stepwise=True), door.run(model, ids))


@pytest.mark.parametrize("branch", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), None])
def test_branching_or_cropping_a_cache_disturbs_no_other_holder(packed, branch):
    expected, cache = packed(IDS).logits[:, -1], packed(IDS[:, :-1]).cache
    other = branch(cache) if branch else transformers.Cache(layers=[copy.copy(layer) for layer in cache.layers])
    assert torch.equal(packed(IDS[:, -1:], cache=cache).logits[:, -1], expected)
    keys, address = cache.layers[0].keys, cache.layers[0].keys.data_ptr()
    kept = keys.clone()
    packed(IDS[:, :1], cache=other)
    packed(IDS[:, :1], cache=cache)
    assert cache.layers[0].keys.data_ptr() == address, "written in place"
    cache.crop(-2)
    assert torch.equal(packed(IDS[:, -1:], cache=cache).logits[:, -1], expected)
    cache.crop(-3)
    packed(IDS[:, :3], cache=cache)
    assert torch.equal(keys, kept)


def test_a_full_static_cache_is_refused(packed):
    with pytest.raises(ValueError, match="make a longer one"):
        packed(IDS, cache=transformers.StaticCache(packed.config, max_cache_len=4))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_left_padded_batch_gives_each_prompts_own_bits(path, cache):
    model = door.load(path)
    together = step_logits(model, **padded(PROMPTS), cache_implementation=cache)
    for row, prompt in zip(together, PROMPTS, strict=True):
        assert torch.equal(row, step_logits(model, torch.tensor([prompt]))[0])


def test_an_additive_mask_of_the_users_own(shaped):
    ours, dense = door.load(shaped("tiny-llama"), exact=True), door.load(shaped("tiny-llama"), dense=True)
    mask = torch.randn(1, 1, 13, 13, generator=torch.Generator().manual_seed(0))
    close(ours(IDS, attention_mask=mask).logits, dense(IDS, attention_mask=mask).logits)


def test_generate_batch(shaped):
    model = door.load(shaped("tiny-llama"), exact=True)
    settings = transformers.GenerationConfig(**GREEDY, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = model.generate_batch(PROMPTS, settings, continuous_batching_config=batching, progress_bar=False)
    for prompt, result in zip(PROMPTS, results.values(), strict=True):
        assert result.generated_tokens == model.generate(torch.tensor([prompt]), **GREEDY)[0, len(prompt) :].tolist()
    assert model.config._attn_implementation == "packwise"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_and_inputs(packed, shaped, dtype):
    half, expected = door.load(shaped("tiny-llama"), dtype=dtype), packed(IDS).logits[0]
    assert half(IDS).logits.dtype == half.dtype == dtype
    assert mean_kl(expected, door.run(half, IDS[0].tolist(), stepwise=True)) < 3e-3
    embeddings = packed.get_input_embeddings()(IDS).to(dtype)
    assert mean_kl(expected, packed(inputs_embeds=embeddings).logits[0].float()) < 3e-3
    half.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    assert mean_kl(expected, half(IDS).logits[0].float()) < 3e-3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent(packed, duplicate):
    expected, twin = packed(IDS).logits, duplicate(packed)
    packed.model.layers[0].mlp.up_proj.weight.zero_()
    assert torch.equal(twin(IDS).logits, expected)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight


def test_input_gradients_are_the_dense_models(pair):
    gradients = []
    for model in pair:
        with torch.enable_grad():
            embeddings = model.get_input_embeddings()(IDS).detach().requires_grad_()
            gradients += torch.autograd.grad(model(inputs_embeds=embeddings, labels=IDS).loss, embeddings)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


class TestCompile:
    @pytest.fixture(autouse=True)
    def _forget_graphs(self):
        yield
        torch.compiler.reset()

    @staticmethod
    def compiled_steps(model, backend, **inputs):
        """transformers compiles the steps after the prefill. On the CPU it has to be asked twice."""
        settings = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
        settings._compile_all_devices = True
        return step_logits(model, **inputs, cache_implementation="static", compile_config=settings)

    def test_generate_is_one_graph_with_one_operator_for_all_layers(self, path):
        model, graphs = door.load(path), []

        def backend(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph

        expected = step_logits(model, **padded(PROMPTS))
        assert torch.equal(self.compiled_steps(model, backend, **padded(PROMPTS)), expected)
        assert [sum("_fused_mixers" in target for target in graph) for graph in graphs] == [1]

        model.model.layers[0].input_layernorm.register_forward_hook(lambda _, args, output: 2 * output)
        model.model.norm.weight.data = 2 * model.model.norm.weight.data
        hooked = step_logits(model, **padded(PROMPTS))
        assert not torch.equal(hooked, expected)
        assert torch.equal(self.compiled_steps(model, backend, **padded(PROMPTS)), hooked)

    @pytest.mark.parametrize("name", ["gemma4", "lfm2"])
    def test_shared_kv_caches_and_convolutions_compile(self, name, tmp_path):
        families.build(families.CASES[name], tmp_path)
        packwise("convert", tmp_path, "-o", tmp_path / "model.gguf", "--type", "F32")
        model, ids = door.load(tmp_path / "model.gguf", exact=True), torch.arange(12).view(2, 6)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        expected = model(ids, use_cache=False).logits
        assert torch.equal(compiled(ids, use_cache=False).logits, expected)
        for layer in model.model.layers:
            next(layer.children()).register_forward_hook(lambda *_: None)
        close(compiled(ids, use_cache=False).logits, expected)

    def test_inductor(self, shaped):
        model = door.load(shaped("tiny-llama"), exact=True)
        close(self.compiled_steps(model, "inductor", **padded(PROMPTS)), step_logits(model, **padded(PROMPTS)))

    def test_a_forward_with_the_default_cache_has_no_graph_break(self, packed):
        assert torch.equal(torch.compile(packed, fullgraph=True, backend="aot_eager")(IDS).logits, packed(IDS).logits)
