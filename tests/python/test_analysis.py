"""Interventions and attributions: `set_exact`, the warning without it, and the libraries that people use for them."""

import copy
import warnings

import pytest
import torch
from torch.autograd import forward_ad

import packwise
from support import door, families

IDS = torch.arange(3, 280, 31)[None]
ROUNDING = "rounds activations to eight bits"

pytestmark = pytest.mark.filterwarnings(f"error:.*{ROUNDING}")


@pytest.fixture
def path(family_gguf):
    return family_gguf("llama")


@pytest.fixture(params=["uint8", "float"])
def model(request, path):
    return door.load(path, weights=request.param)


def close(ours, dense, tolerance=1e-3):
    assert (ours - dense).norm() < tolerance * dense.norm()


@torch.no_grad()
def steering_effect(model, size=1e-3):
    before = model(IDS).logits
    with model.model.layers[0].register_forward_hook(lambda _, __, output: output + size):
        return model(IDS).logits - before


def test_set_exact_makes_a_small_intervention_right(model, path):
    expected, fast = steering_effect(door.load(path, dense=True)), door.run(model, IDS[0].tolist())
    with packwise.set_exact(model):
        close(steering_effect(model), expected, 0.02)
    assert (door.run(model, IDS[0].tolist()) == fast).all()
    with pytest.warns(UserWarning, match=f"A hook on LlamaDecoderLayer changed a value.*{ROUNDING}.*set_exact"):
        assert (steering_effect(model) - expected).norm() > expected.norm()
    steering_effect(model)  # It warns only once.
    packwise.set_exact(model)
    close(steering_effect(model), expected, 0.02)
    with pytest.raises(ValueError, match="packed weights"):
        packwise.set_exact(torch.nn.Linear(1, 1))


def in_place(_, __, output):
    output.data[:, -1] *= 2


CHANGING_HOOKS = [
    lambda mlp: mlp.register_forward_hook(in_place),
    lambda mlp: mlp.register_forward_pre_hook(lambda _, args: args[0] + 1),
    lambda mlp: mlp.register_forward_pre_hook(lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True),
    lambda mlp: mlp.act_fn.register_forward_hook(lambda _, args, kwargs, output: 0 * output, with_kwargs=True),
]


@pytest.mark.parametrize("register", CHANGING_HOOKS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_kind_of_changing_hook_warns_also_in_a_copy(path, register, mode):
    model = copy.deepcopy(door.load(path))
    register(model.model.layers[1].mlp)
    with mode(), pytest.warns(UserWarning, match=ROUNDING):
        model(IDS)


def test_hooks_that_only_look_do_not_warn(model):
    seen = []
    for module in model.modules():
        module.register_forward_hook(lambda _, __, output: seen.append(output) or output)
        module.register_forward_pre_hook(lambda _, args: tuple(copy.copy(each) for each in args))
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 3
    assert len(seen) == len(list(model.modules())) - 1


def test_a_model_whose_weights_are_not_quantized_does_not_warn(tmp_path):
    model = families.build(families.CASES["llama"], tmp_path)
    expected = steering_effect(model)
    packwise.pack(model, "F16")
    close(steering_effect(model), expected, 0.02)


def score(model):
    return lambda embeddings: model(inputs_embeds=embeddings, use_cache=False).logits[0, -1, 7]


def by_backward(function, x):
    function(x := x.clone().requires_grad_()).backward()
    return x.grad


def by_dual_numbers(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


DERIVATIVES = {
    "backward": by_backward,
    "grad": lambda function, x: torch.autograd.grad(function(x := x.clone().requires_grad_()), x)[0],
    "func.grad": lambda function, x: torch.func.grad(function)(x),
    "func.jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "dual": by_dual_numbers,
}


@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_input_derivatives_warn_and_with_exact_are_the_dense_ones(model, path, derivative):
    dense = door.load(path, dense=True, attn_implementation="eager")
    embeddings = model.get_input_embeddings()(IDS)
    with packwise.set_exact(model):
        close(derivative(score(model), embeddings), derivative(score(dense), embeddings))
    with pytest.warns(UserWarning, match=ROUNDING):
        derivative(score(model), embeddings)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"])
def test_derivatives_by_a_packed_weight_itself(path, name):
    def derivatives(model):
        def loss(weight):
            return torch.func.functional_call(model, {name: weight}, (IDS,), {"labels": IDS}).loss

        weight = model.get_parameter(name).detach()
        return torch.func.grad(loss)(weight), by_dual_numbers(loss, weight)

    for ours, dense in zip(*map(derivatives, door.pair(path, attn_implementation="eager")), strict=True):
        close(ours, dense)


def test_forward_mode_passes_through_experts(family_gguf):
    ours, dense = door.pair(family_gguf("mixtral"), attn_implementation="eager", experts_implementation="eager")
    embeddings = dense.get_input_embeddings()(IDS)
    close(by_dual_numbers(score(ours), embeddings), by_dual_numbers(score(dense), embeddings))


def test_a_model_from_pack_warns_of_attributions_but_not_of_training(tmp_path):
    model = families.build(families.CASES["llama"], tmp_path)
    packwise.pack(model, "Q8_0")
    model(IDS, labels=IDS).loss.backward()
    with pytest.warns(UserWarning, match="Gradients are being taken"):
        by_backward(score(model), model.get_input_embeddings()(IDS).detach())


@pytest.mark.parametrize("checkpointing", [None, False, True], ids=["eval", "checkpointed", "reentrant"])
def test_lora_training_does_not_warn(model, checkpointing):
    import peft

    model.enable_input_require_grads()
    if checkpointing is not None:
        model.train().activation_checkpointing_enable({"use_reentrant": checkpointing})
    tuned = peft.get_peft_model(model, peft.LoraConfig(layers_to_transform=[0]))
    tuned(IDS, labels=IDS).loss.backward()
    assert any(each.grad.any() for each in tuned.parameters() if each.requires_grad)


def test_captum(path):
    from captum.attr import LayerIntegratedGradients

    def attributions(model):
        method = LayerIntegratedGradients(lambda ids: model(ids).logits[:, -1], model.get_input_embeddings())
        return method.attribute(IDS, torch.zeros_like(IDS), target=7, n_steps=4)

    close(*map(attributions, door.pair(path)))
    with pytest.warns(UserWarning, match=ROUNDING):
        attributions(door.load(path, weights="float"))


def test_nnsight_intervenes_and_reads_source(path):
    import nnsight

    def traced(model):
        wrapped = nnsight.NNsight(model)
        with wrapped.trace(IDS):
            gated = wrapped.model.layers[0].mlp.source.self_act_fn_0.output.save()
            wrapped.model.layers[1].self_attn.o_proj.input[:, :, :32] = 0
            logits = wrapped.lm_head.output.save()
        return gated, logits

    for ours, dense in zip(*map(traced, door.pair(path)), strict=True):
        close(ours, dense)
    with pytest.warns(UserWarning, match=ROUNDING):
        nnsight.NNsight(door.load(path))


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_transformer_lens(family_gguf, name):
    from transformer_lens.model_bridge import TransformerBridge

    path = family_gguf(name)

    def bridged(model):
        source, tokenizer = str(path.with_name("checkpoint")), door.tokenizer(path)
        return TransformerBridge.boot_transformers(source, hf_model=model, tokenizer=tokenizer, device="cpu")

    def ablated(bridge):
        return bridge.run_with_hooks(IDS, fwd_hooks=[("blocks.0.hook_mlp_out", lambda value, hook: 0.5 * value)])

    def results(model):
        bridge = bridged(model)
        logits, cache = bridge.run_with_cache(IDS)
        return logits, cache["blocks.1.attn.hook_z"], ablated(bridge), bridge.W_U[:, 7], bridge.W_O[1, 1]

    ours, dense = door.pair(path, attn_implementation="eager")
    packed = len(door.packed_names(ours))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "packwise unpacked")
        for each, expected in zip(results(ours), results(dense), strict=True):
            close(each, expected)
    assert len(door.packed_names(ours)) >= packed - 2, "it splits each of GPT-2's joint projections into dense ones"
    with pytest.warns(UserWarning, match=ROUNDING):
        ablated(bridged(door.load(path, weights="float", attn_implementation="eager")))
