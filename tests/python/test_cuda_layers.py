"""The norm, RoPE and delta net kernels for CUDA, against transformers' own modules.

The models here are dense, so that the interpreter spends no time on matmuls. test_devices.py has a packed one.
"""

import copy
import functools
import importlib
import pickle
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5 import modeling_qwen3_5

from packwise import _fusion
from packwise._fusion import cuda, cuda_families
from support import families, gpu
from support.devices import DEVICE, launches, running_as

pytestmark = pytest.mark.skipif(DEVICE == "mps", reason="there is no Triton for a Mac")

# The interpreter computes with NumPy, which has no bfloat16.
HALF = torch.bfloat16 if gpu.ON_CARD else torch.float16
OTHER_NORMS = ["deepseek_v2", "deepseek_v3", "deepseek_v4", "glm4_moe_lite", "nemotron_h", "qwen4_exp"]


@pytest.fixture
def launched():
    """Gives how often each kernel was launched since it was last asked."""

    def counts():
        found = Counter(name for name, _ in seen)
        seen.clear()
        return found

    torch.manual_seed(0)
    with running_as("cuda"), launches() as seen, torch.no_grad():
        yield counts


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(ours, theirs):
    """In half precision, transformers rounds after each operation."""
    first = ours[0] if isinstance(ours, tuple) else ours
    tolerance = max(4 * torch.finfo(first.dtype).eps, 1e-5)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def classes_of(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]


def test_every_listed_norm_computes_what_its_class_does(launched):
    found = {cls.__name__: cls for family in [*cuda_families.ROPES, *OTHER_NORMS] for cls in classes_of(family)}
    for index, (name, style) in enumerate(cuda_families.NORMS.items()):
        norm, dtype = found[name](24, eps=0.3).eval(), HALF if index % 4 == 0 else torch.float32
        norm.weight.data = randn(24, dtype=dtype)
        # These are more rows than one program takes, and they are not contiguous.
        inputs = [randn(5, 7, 30, dtype=dtype)[..., :24].transpose(0, 1) for _ in range(1 + style.is_gated)]
        assert_close(cuda.call(norm, inputs[0], tuple(inputs), {}), norm(*inputs))
        assert launched() == {"rms_norm": 1}, name


@pytest.mark.parametrize(("family", "style"), cuda_families.ROPES.items(), ids=cuda_families.ROPES)
def test_every_listed_rope_computes_what_its_family_does(family, style, launched):
    callers = [
        cls for cls in classes_of(family) if cls.__name__.endswith("Attention") and cuda._replacements(cls.forward)
    ]
    ours = cuda._replacements(callers[0].forward)["apply_rotary_pos_emb"]
    theirs = importlib.import_module(callers[0].__module__).apply_rotary_pos_emb
    # One family of each style gets a batch, and more heads than a program takes.
    is_first = family == next(name for name, other in cuda_families.ROPES.items() if other == style)
    batch, tokens, heads = (2, 2, 9) if is_first else (1, 1, 2)
    dtype = HALF if style.keeps_dtype else torch.float32
    q, k = randn(batch, tokens, heads, 48, dtype=dtype)[..., 24:], randn(batch, tokens, 1, 24, dtype=dtype)
    angles = (12 if style.is_partial else 24) // style.values_per_angle
    cos, sin = (randn(1 if style.is_partial else batch, tokens, angles) for _ in range(2))
    arguments = (q, cos, sin, 2) if style.takes_one_tensor else (q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    assert_close(ours(*arguments), theirs(*arguments))
    assert launched() == {"rope": 1}


@pytest.mark.parametrize(
    ("family", "dtype"), list(zip(cuda_families.DELTA_RULES, [torch.float32, HALF] * 2, strict=True)), ids=str
)
def test_the_delta_step_gives_its_familys_output_and_state(family, dtype, launched):
    (net,) = [cls for cls in classes_of(family) if cls.__name__.endswith("GatedDeltaNet")]
    ours = cuda._replacements(net.forward)["torch_recurrent_gated_delta_rule"]
    theirs = importlib.import_module(net.__module__).torch_recurrent_gated_delta_rule
    batch = 2 if family == "qwen3_5" else 1
    q, k = randn(batch, 1, 2, 24, dtype=dtype).chunk(2, -1)
    v, beta, state = randn(batch, 1, 4, 40, dtype=dtype), randn(batch, 1, 4, dtype=dtype), randn(batch, 4, 12, 40)
    options = {"g": -randn(batch, 1, 4).abs(), "beta": beta.sigmoid(), "initial_state": state}
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    (out, new_state), expected = ours(q, k, v, **options), theirs(q, k, v, **options)
    assert_close(out, expected[0])
    assert_close(new_state, expected[1])
    assert launched() == {"delta_step": 1}


@functools.cache
def _stock(name):
    case = families.CASES[name]
    settings = case.base | case.settings
    if name == "qwen35":
        settings |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = transformers.AutoConfig.for_model(case.model_type, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn(parameter.shape)
    return model.to(DEVICE)


def pair(name):
    """A model that is fused as packed ones are, and its twin, which runs none of our code."""
    ours = copy.deepcopy(_stock(name))
    _fusion.fuse(ours)
    return ours, copy.deepcopy(_stock(name))


def logits(model, steps=1):
    """Two tokens, and then one at a time."""
    outputs = [model(torch.tensor([[5, 9]], device=DEVICE), use_cache=True)]
    for token in range(steps):
        outputs.append(model(torch.tensor([[token]], device=DEVICE), cache=outputs[-1].cache))
    return torch.cat([output.logits for output in outputs], 1)


@pytest.mark.parametrize(
    ("name", "steps", "expected"),
    [("qwen35", 2, {"rms_norm": 24, "rope": 3, "delta_step": 2}), ("gemma4", 0, {"rms_norm": 30, "rope": 6})],
)
def test_a_model_uses_the_kernels_and_its_twin_does_not(name, steps, expected, launched):
    ours, twin = pair(name)
    stock = logits(twin, steps)
    assert not launched()
    # A pickle finds its kernels again.
    torch.testing.assert_close(logits(pickle.loads(pickle.dumps(ours)), steps), stock, rtol=1e-4, atol=1e-4)
    assert launched() == expected


def test_training_and_gradients_run_transformers_own_code(launched):
    ours, twin = pair("qwen35")
    assert torch.equal(logits(ours.train()), logits(twin.train()))
    gradients = []
    for model in (ours.eval(), twin.eval()):
        with torch.enable_grad():
            weight = model.model.layers[0].input_layernorm.weight.requires_grad_()
            gradients += torch.autograd.grad(logits(model, 0).square().sum(), weight)
    assert torch.equal(*gradients)
    assert not launched()


def test_a_compiled_model_is_one_graph_of_transformers_own_code(launched):
    ours, twin = pair("llama")
    compiled = torch.compile(ours.model, fullgraph=True, backend="eager")
    ids = torch.tensor([[5, 9]], device=DEVICE)
    assert_close(compiled(ids, use_cache=False).last_hidden_state, twin.model(ids).last_hidden_state)
    assert not launched()
    torch.compiler.reset()


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def test_patched_code_is_run_and_not_replaced(launched, monkeypatch):
    ours, twin = pair("qwen35")
    logits(ours, 0)
    assert launched().keys() == {"rms_norm", "rope"}
    for owner, name in [
        (modeling_qwen3_5, "rotate_half"),
        (modeling_qwen3_5, "l2norm"),
        (modeling_qwen3_5.Qwen3_5RMSNorm, "_norm"),
        (modeling_qwen3_5.Qwen3_5RMSNormGated, "forward"),
    ]:
        monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert torch.equal(logits(ours), logits(twin))
    assert not launched()


def test_norms_that_the_kernel_does_not_cover_keep_their_own_code(launched):
    class LlamaRMSNorm(modeling_llama.LlamaRMSNorm):
        """Somebody's own class, with a listed name."""

    gated, x = modeling_qwen3_5.Qwen3_5RMSNormGated(8), randn(2, 8)
    gated.activation = "sigmoid"
    for norm, inputs in [
        (LlamaRMSNorm(8), (x,)),
        (gated, (x, x)),
        (modeling_llama.LlamaRMSNorm(8), (x.to(HALF),)),
        (modeling_llama.LlamaRMSNorm(8).double(), (x.double(),)),
        (modeling_llama.LlamaRMSNorm(1), (x,)),
    ]:
        norm.to(DEVICE).eval()
        torch.testing.assert_close(cuda.call(norm, inputs[0], inputs, {}), norm(*inputs), rtol=0, atol=0)
    assert not launched()
