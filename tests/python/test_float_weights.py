"""`weights="float"`: whatever is done to a packed `.weight` gives what the dense model gives."""

import copy
import io
import pickle
import warnings

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

import packwise
from packwise._modules import PackedConv1D, PackedExperts, PackedLinear
from support import door, mean_kl

IDS = list(range(3, 280, 23))
LAYOUTS = ["llama", "gemma3", "qwen35moe", "gpt2", "gpt-oss"]
"""Between them: permuted rows and columns, biases, a tied and scaled embedding, Conv1D, and both kinds of experts."""

pytestmark = pytest.mark.filterwarnings("error:packwise unpacked")


def assert_same_logits(ours, dense, tolerance=1e-8):
    assert mean_kl(door.run(dense, IDS), door.run(ours, IDS, stepwise=True, first=9)) < tolerance


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_parameter_has_the_dense_models_name_dtype_and_values(family_gguf, name):
    ours, dense = door.pair(family_gguf(name))
    torch.testing.assert_close(ours.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert ours.get_memory_footprint() < 0.45 * dense.get_memory_footprint()
    blocks = door.load(family_gguf(name), exact=True)
    for options in ({}, {"exclude_embeddings": True}):
        assert ours.num_parameters(**options) == blocks.num_parameters(**options) == dense.num_parameters(**options)
    with door.never_dequantizing():
        np.testing.assert_array_equal(door.run(ours, IDS), door.run(blocks, IDS))
    assert_same_logits(ours, dense)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layers_are_still_fused(family_gguf, name):
    model = door.load(family_gguf(name), weights="float")
    for cls, expected in ((PackedLinear, 1), (PackedConv1D, 0), (PackedExperts, 0)):
        with door.calls_of(cls) as calls:
            logits = door.run(model, IDS)
        assert len(calls) == expected, "only the head runs outside the fused layers"
    np.testing.assert_array_equal(logits, door.run(door.load(family_gguf(name)), IDS))


CHANGES = {
    "a write through a view": lambda weight: weight[:, 8:24].zero_(),
    "new data": lambda weight: setattr(weight, "data", randn(*weight.shape)),
    "a swap": lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(randn(*weight.shape), requires_grad=False)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_fused_layer_notices_a_change_to_a_weight(family_gguf, change):
    ours, dense = door.pair(family_gguf("llama"))
    for model in (ours, dense):
        door.run(model, IDS)
        with warnings.catch_warnings(action="ignore"):
            CHANGES[change](model.model.layers[0].self_attn.o_proj.weight)
    assert_same_logits(ours, dense)


def test_a_fused_layer_notices_a_write_to_an_interleaved_bias(family_gguf):
    ours, dense = door.pair(family_gguf("gpt-oss"))
    for model in (ours, dense):
        door.run(model, IDS)
        model.model.layers[0].mlp.experts.gate_up_proj_bias.data[:, 1::2] += 1
    assert_same_logits(ours, dense)


WEIGHTS = {
    "permuted rows": ("llama", "model.layers.0.self_attn.q_proj.weight"),
    "permuted columns": ("qwen35moe", "model.layers.0.linear_attn.out_proj.weight"),
    "embedding": ("gemma3", "model.embed_tokens.weight"),
    "conv1d": ("gpt2", "transformer.h.0.mlp.c_fc.weight"),
    "experts": ("qwen35moe", "model.layers.0.mlp.experts.gate_up_proj"),
    "interleaved experts": ("gpt-oss", "model.layers.0.mlp.experts.gate_up_proj"),
}


@pytest.fixture(scope="module", params=WEIGHTS)
def weights(request, family_gguf):
    """One matrix of each layout, packed and dense."""
    name, parameter = WEIGHTS[request.param]
    pair = [model.get_parameter(parameter) for model in door.pair(family_gguf(name))]
    return [weight[2] if weight.ndim == 3 else weight for weight in pair]


PRODUCTS = [
    lambda w: randn(3, w.shape[1]) @ w.T,
    lambda w: randn(2, 3, len(w)).transpose(0, 1) @ w,
    lambda w: w @ randn(w.shape[1]),
    lambda w: w.t() @ randn(len(w), 5),
    lambda w: functional.linear(randn(2, 3, w.shape[1]), w, randn(len(w))),
    lambda w: torch.einsum("bti,oi->bto", randn(2, 3, w.shape[1]), w),
    lambda w: torch.mm(randn(3, w.shape[1]), w.data.t(), out=torch.zeros(3, len(w) + 9)[:, 9:]),
    lambda w: randn(3, w.shape[1]).addmm_(randn(3, len(w)), w.detach(), alpha=2, beta=0.5),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_products_stay_packed(weights, mode):
    ours, dense = weights
    for product in PRODUCTS:
        with mode(), door.never_dequantizing():
            result = product(ours)
        torch.testing.assert_close(result, product(dense), atol=2e-4, rtol=1e-4)


def test_row_slices_and_lookups_stay_packed_in_any_dtype(family_gguf):
    for layout in ("permuted rows", "permuted columns", "embedding"):
        name, parameter = WEIGHTS[layout]
        ours, dense = (model.get_parameter(parameter) for model in door.pair(family_gguf(name)))
        x, rows = randn(3, dense.shape[1]), torch.tensor([5, -1, 5])
        for use in (
            lambda w: x @ w[7:40].T,  # noqa: B023
            lambda w: randn(3, 33) @ w[7:40].bfloat16().float(),
            lambda w: w[rows],  # noqa: B023
            lambda w: w[7:40].index_select(0, rows.abs()),  # noqa: B023
            lambda w: functional.embedding(rows.abs()[None], w),  # noqa: B023
        ):
            with door.never_dequantizing():
                result = use(ours)
            assert (result - use(dense)).norm() < 3e-3 * result.norm()


def test_gradients_flow_through_products(weights):
    def gradient(weight):
        x = randn(3, weight.shape[1]).requires_grad_()
        return torch.autograd.grad((x @ weight.T).sin().sum(), x)[0]

    with door.never_dequantizing():
        ours = gradient(weights[0])
    torch.testing.assert_close(ours, gradient(weights[1]), atol=1e-3, rtol=1e-3)


READS = [
    lambda w: w.float(),
    lambda w: w.double(),
    lambda w: w.clone(),
    lambda w: w.T.contiguous(),
    lambda w: w.norm(dim=1),
    lambda w: w[3],
    lambda w: w[3:9, 5:40:3],
    lambda w: w[:0],
    lambda w: w.view(4, -1, w.shape[1])[2].permute(1, 0),
    lambda w: w[w[:, 0] > 0],
    lambda w: torch.cat([w, w * 2]),
    lambda w: w[:, :32] @ w[:7, :32].T,
    lambda w: torch.zeros_like(w),
    lambda w: torch.zeros(w.shape).copy_(w),
    lambda w: torch.tensor(w[2, 3].item()),
    lambda w: torch.tensor(float(f"{w[2, 3]:.5f}")),
    lambda w: torch.tensor(list(repr(w[2, :5]).encode())),
    lambda w: torch.tensor(w[:2].tolist()),
    lambda w: torch.tensor(np.array(w)),
    lambda w: torch.tensor(w.cpu().numpy()),
    lambda w: pickle.loads(pickle.dumps(w[1:3])),
    lambda w: safetensors.torch.load(safetensors.torch.save({"w": w}))["w"],
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_other_read_gives_the_dense_values(weights, mode):
    for read in READS:
        with mode():
            torch.testing.assert_close(*map(read, weights), rtol=1e-6, atol=1e-6)
    with pytest.raises(ValueError, match="read-only"):
        weights[0].numpy()[0] = 0


def test_data_ptr_shows_which_weights_are_tied(family_gguf):
    model = door.load(family_gguf("gemma3"), weights="float")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.data_ptr() == model.state_dict()["model.embed_tokens.weight"].data_ptr()
    assert len({each.data_ptr() for each in model.parameters()}) == len(list(model.parameters()))


def assign_columns(weight):
    weight[..., 16:32] = 0


def add_through_data(weight):
    weight.data += 0.05 * randn(*weight.shape)


def replace_data(weight):
    weight.data = 0.5 * weight.data


def write_through_old_views(weight):
    rows, flat = weight[1:3], weight.view(-1)
    rows.mul_(3)
    flat[::2] += 0.1
    rows.sub_(0.05)


def write_through_another_parameter(weight):
    other = nn.Parameter(torch.empty(0), requires_grad=False)
    other.data = weight.data
    other.mul_(0.5)


def write_in_inference_mode(weight):
    with torch.inference_mode():
        weight.mT[1:9].zero_()


WRITES = [
    assign_columns,
    add_through_data,
    replace_data,
    write_through_old_views,
    write_through_another_parameter,
    write_in_inference_mode,
    lambda weight: torch.mul(weight, 0.5, out=weight),
    lambda weight: torch._foreach_mul_([weight], 0.5),
    lambda weight: nn.init.constant_(weight, 0.01),
]


@pytest.mark.parametrize("layout", WEIGHTS)
def test_a_write_unpacks_that_one_module_and_says_so(family_gguf, layout):
    name, parameter = WEIGHTS[layout]
    originals = door.pair(family_gguf(name))
    before, owner = door.run(originals[0], IDS), parameter.rpartition(".")[0]
    for write in WRITES:
        ours, dense = copy.deepcopy(originals)
        door.run(ours, IDS[:1])
        weight = ours.get_parameter(parameter)
        with pytest.warns(UserWarning, match=f"unpacked {parameter} because") as caught:
            write(weight)
        write(dense.get_parameter(parameter))
        assert len(caught) == 1
        assert_same_logits(ours, dense)
        assert mean_kl(before, door.run(ours, IDS)) > 1e-7
        assert ours.get_parameter(parameter) is weight
        assert type(weight) is nn.Parameter
        assert door.packed_names(originals[0]) - door.packed_names(ours) <= {owner, "lm_head"}
    np.testing.assert_array_equal(door.run(originals[0], IDS), before)


@pytest.mark.parametrize("layout", WEIGHTS)
@pytest.mark.parametrize("holds_view", [False, True])
def test_a_weight_that_requires_a_gradient_trains_as_the_dense_one(family_gguf, layout, holds_view):
    (name, parameter), ids = WEIGHTS[layout], torch.tensor([IDS])
    ours, dense = door.pair(family_gguf(name))
    weights = [model.get_parameter(parameter) for model in (ours, dense)]
    view, optimizer = weights[0][1] if holds_view else None, torch.optim.SGD(weights, 0.1)
    with pytest.warns(UserWarning, match="now requires a gradient"):
        weights[0].requires_grad_()
    weights[1].requires_grad = True
    for model in (ours, dense):
        model(ids, labels=ids).loss.backward()
    assert (weights[0].grad - weights[1].grad).norm() < 1e-3 * weights[1].grad.norm()
    optimizer.step()
    assert_same_logits(ours, dense)
    assert view is None or torch.equal(view, weights[0][1])


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("weights", ["uint8", "float"])
def test_unpack_gives_dense_modules_that_save_gguf_copies_byte_for_byte(family_gguf, tmp_path, name, weights):
    path = family_gguf(name)
    model, dense = door.load(path, exact=True, weights=weights), door.load(path, dense=True)
    packed = door.packed_names(model)
    unpacked = packwise.unpack(model, ["*.0", "lm_head"])
    assert set(unpacked) == packed - door.packed_names(model) > {"lm_head"}
    assert not any(".1." in name for name in unpacked)
    assert type(model.lm_head) is nn.Linear
    assert_same_logits(model, dense)
    assert not packwise.save_gguf(model, None, tmp_path / "same.gguf").written
    assert (tmp_path / "same.gguf").read_bytes() == path.read_bytes()

    packwise.unpack(model)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_save_gguf_writes_only_what_a_write_changed(family_gguf, tmp_path):
    model = door.load(family_gguf("llama"), exact=True, weights="float")
    packwise.unpack(model, "*.o_proj")
    model.model.layers[1].self_attn.o_proj.weight[:, 64:128] = 0
    assert list(packwise.save_gguf(model, None, tmp_path / "edited.gguf").written) == ["blk.1.attn_output.weight"]
    assert_same_logits(model, door.load(tmp_path / "edited.gguf", exact=True))


@pytest.mark.parametrize("name", ["qwen35moe", "gpt2"])
def test_pack_takes_what_was_unpacked_and_leaves_the_rest(family_gguf, name):
    ours, dense = door.pair(family_gguf(name))
    packed, layer = (
        door.packed_names(ours),
        ours.get_submodule("transformer.h.0" if name == "gpt2" else "model.layers.0"),
    )
    with pytest.warns(UserWarning, match="unpacked"):
        layer.mlp.requires_grad_(True)
    assert all(".0.mlp." in each for each in packwise.pack(ours, "Q8_0", exact=True, weights="float").packed)
    assert door.packed_names(ours) == packed
    assert_same_logits(ours, dense, 1e-7)


def test_bad_arguments_are_refused(family_gguf):
    with pytest.raises(ValueError, match="'lm-head' names no module"):
        packwise.unpack(door.load(family_gguf("llama")), ["lm-head"])
    for call in (packwise.enable, packwise.PackConfig, lambda **options: packwise.pack(nn.Linear(1, 1), **options)):
        with pytest.raises(ValueError, match="weights must be 'float'"):
            call(weights="dense")


@pytest.mark.parametrize("name", ["llama", "gemma3"], ids=["untied", "tied"])
def test_resize_token_embeddings(family_gguf, name):
    ours, dense = door.pair(family_gguf(name))
    with pytest.warns(UserWarning, match="unpacked model.embed_tokens.weight"):
        ours.resize_token_embeddings(300, mean_resizing=False)
    dense.resize_token_embeddings(300, mean_resizing=False)
    for model in (ours, dense):
        model.lm_head.weight[288:] = 0.01
    assert_same_logits(ours, dense)
    assert ours.num_parameters() == dense.num_parameters()


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "gpt-oss"])
def test_to_keeps_weights_packed_tied_and_the_same_objects(family_gguf, name):
    ours, dense = door.pair(family_gguf(name))
    weight, packed = ours.lm_head.weight, door.packed_names(ours)
    view = weight.T
    with door.never_dequantizing():
        ours.to("cpu").share_memory().to(torch.bfloat16)
        assert {each.dtype for each in ours.parameters()} == {torch.bfloat16}
        assert ours(torch.tensor([IDS])).logits.dtype == torch.bfloat16
        ours.float()
    assert (ours.lm_head.weight is weight, door.packed_names(ours), view.dtype) == (True, packed, torch.float32)
    assert_same_logits(ours, dense, 1e-3)
    assert {each.device.type for each in ours.to("meta").parameters()} == {"meta"}
    assert door.packed_names(ours) == packed


def test_accelerate_offloads_them(family_gguf):
    ours, dense = door.pair(family_gguf("llama"))
    with door.never_dequantizing():
        logits = accelerate.cpu_offload(ours, torch.device("cpu"))(torch.tensor([IDS])).logits[0]
    assert mean_kl(door.run(dense, IDS), logits) < 1e-8


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen35moe"])
def test_a_pickle_refers_to_the_file_and_keeps_edits(shaped, name):
    model = door.load(shaped(name), weights="float")
    with pytest.warns(UserWarning, match="unpacked"):
        model.model.layers[3].self_attn.k_proj.weight.data[:8] = 0
    data = pickle.dumps(model)
    assert len(data) < 0.4 * shaped(name).stat().st_size
    twin = pickle.loads(data)
    np.testing.assert_array_equal(door.run(twin, IDS), door.run(model, IDS))
    assert twin.num_parameters() == model.num_parameters()
    assert door.packed_names(twin) == door.packed_names(model)


def test_a_state_dict_brings_its_own_blocks(family_gguf):
    checkpoint = family_gguf("llama").with_name("checkpoint")
    source, target, dense = (transformers.AutoModelForCausalLM.from_pretrained(checkpoint) for _ in range(3))
    packwise.pack(source, "Q4_0", exact=True, weights="float")
    packwise.pack(target, "Q8_0", exact=True, weights="float")
    door.run(target, IDS)
    torch.save(source.state_dict(), stored := io.BytesIO())
    state = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    target.load_state_dict(state)
    dense.load_state_dict(state)
    target.load_state_dict(dense.state_dict())
    assert target.lm_head.kind == "Q4_0"
    np.testing.assert_array_equal(door.run(target, IDS), door.run(source, IDS))
    assert_same_logits(target, dense)


class TestCompile:
    @pytest.fixture(autouse=True)
    def _forget_graphs(self):
        yield
        torch.compiler.reset()

    def test_generate_is_one_graph(self, shaped):
        model, ids = door.load(shaped("tiny-llama"), weights="float"), torch.tensor([IDS])
        settings = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        settings._compile_all_devices = True
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        compiled = model.generate(ids, cache_implementation="static", compile_config=settings, **options)
        torch.testing.assert_close(compiled.logits, model.generate(ids, **options).logits, rtol=0, atol=0)

    def test_modules_products_and_gradients_follow_a_later_write(self, family_gguf):
        ours, dense = (model.model.layers[0].self_attn.q_proj for model in door.pair(family_gguf("llama")))

        def result(function, module):
            x = randn(3, 64).requires_grad_()
            return (y := function(module, x)), torch.autograd.grad(y.sum(), x)[0]

        def function(module, x):
            return module(x).sin() @ module.weight + (x @ module.weight[:64].T)

        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        with door.never_dequantizing():
            torch.testing.assert_close(result(compiled, ours), result(function, dense), atol=1e-4, rtol=1e-4)
        with pytest.warns(UserWarning, match="unpacked"):
            ours.weight[:5] = 0
        dense.weight[:5] = 0
        torch.testing.assert_close(result(compiled, ours), result(function, dense), atol=1e-4, rtol=1e-4)

    def test_experts(self, family_gguf):
        experts = door.load(family_gguf("gpt-oss"), weights="float").model.layers[0].mlp.experts
        inputs = randn(2, 64), torch.tensor([[0, 3], [5, 1]]), randn(2, 2)
        assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), experts(*inputs))
