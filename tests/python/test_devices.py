"""The torch operators beyond the CPU: the chunked fallback, the Triton kernels and the calls to Metal's.

Without a card, the code for devices is given CPU tensors, and Triton's kernels run in its interpreter.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode

from packwise import _ops
from packwise._integrations import hf
from packwise._ops import devices
from packwise._ops.devices import chunked, metal, tiles
from support import ROOT, door, families, gpu, mean_kl
from support.devices import DEVICE, launches, running_as
from support.newer_types import SIZES, Type, dequantize, quantize

KINDS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
KINDS += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "Q1_0", "Q2_0", "F8_E4M3"]
KINDS += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4"]
IDS = list(range(3, 288, 24))
KERNELS = "mps" if DEVICE == "mps" else "cuda"
# TF32 keeps 11 bits of each factor. Random errors of up to 2 ** -11 come to this share of a product.
TF32_ERROR = 4e-4

with_triton = pytest.mark.skipif(DEVICE == "mps", reason="there is no Triton for a Mac")


@pytest.fixture(params=["plain", KERNELS])
def _each_path(request):
    with running_as(request.param):
        yield


def weights(kind, *shape):
    """Random blocks on the device, and their values by NumPy. The values are finite and moderate."""
    (values, size), rng = SIZES[Type[kind]], np.random.default_rng(0)
    count = np.prod(shape) // values
    if values == 1:
        blocks = quantize(rng.standard_normal((count, 1), np.float32), Type[kind]).view(np.uint8)
    else:
        blocks = rng.integers(0, 256, (16 * count + 200, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(dequantize(blocks, Type[kind])).max(1)
        blocks = blocks[(sizes > 1e-20) & (sizes < (1e4 if kind == "NVFP4" else 10))][:count]
    blocks = blocks.reshape(*shape[:-1], -1)
    return torch.from_numpy(blocks).to(DEVICE), torch.from_numpy(dequantize(blocks, Type[kind]))


def columns(kind):
    """An odd number of blocks, and not a whole number of tiles where blocks allow that."""
    return {1: 112, 32: 96, 64: 192, 128: 384, 256: 768}[SIZES[Type[kind]][0]]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def assert_near(ours, expected, tolerance=1e-5):
    assert ours.shape == expected.shape
    assert (ours.cpu().float() - expected).norm() <= tolerance * expected.norm()


def test_a_run_on_a_card_has_a_torch_that_can_use_it():
    assert (DEVICE != "cpu") == gpu.ON_CARD


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", ["plain", KERNELS])
def test_every_format_unpacks_and_multiplies(path, kind):
    blocks, dense = weights(kind, 13, columns(kind))
    on_cpu = _ops.dequantize(blocks.cpu(), kind)
    with running_as(path):
        unpacked = _ops.dequantize(blocks, kind).cpu()
        torch.testing.assert_close(unpacked, dense, rtol=1e-6, atol=1e-6 * dense.abs().max())
        assert path != "cuda" or torch.equal(unpacked, on_cpu)
        for x in (randn(1, columns(kind)), randn(5, columns(kind))):
            assert_near(_ops.matmul(x.to(DEVICE), blocks, kind, True), x @ dense.T)


@with_triton
def test_cuda_has_a_kernel_for_each_promised_type():
    from packwise._ops.devices import cuda

    assert [kind for kind in KINDS if cuda.kernels(kind)] == KINDS


@with_triton
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith(("IQ1", "IQ2", "IQ3"))])
def test_every_point_of_a_codebook_unpacks_as_on_the_cpu(kind, monkeypatch):
    """These blocks name 32,768 points or more at random, from 2,048 at most. Their steps are any finite ones."""
    blocks = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1024, SIZES[Type[kind]][1]), dtype=np.uint8))
    blocks[:, 55 if kind == "IQ1_M" else 1] &= 0xBF
    expected = _ops.dequantize(blocks, kind)
    if DEVICE == "cpu":
        monkeypatch.setattr(tiles, "DEQUANTIZE", tiles.Tile(1024, 16, 1, 4, 1))
    with running_as("cuda"):
        assert torch.equal(_ops.dequantize(blocks.to(DEVICE), kind).cpu(), expected)


@with_triton
@pytest.mark.parametrize("tile", [*tiles.GEMV, *tiles.SMALL_BATCH, *tiles.GEMM, None], ids=str)
def test_every_candidate_of_the_tuner_multiplies(tile, monkeypatch):
    """Each side is a little more than one tile. No tile stands for cuBLAS on unpacked chunks."""
    from packwise._ops.devices import autotune

    def choose(device, key, candidates, run):
        assert tile in candidates
        return tile

    outputs, runs, rows = (tile or tiles.GEMM[0])[:3]
    tokens = {1: 1, tiles.SMALL_BATCH_ROWS: 13}.get(rows, rows + 3)
    (blocks, dense), x = weights("Q8_0", outputs + 3, 16 * runs + 32), randn(tokens, 16 * runs + 32)
    monkeypatch.setattr(autotune, "fastest", choose)
    # The interpreter computes with NumPy, which has no bfloat16.
    dtypes = [torch.float32] * bool(tile) + [torch.float16] * (gpu.ON_CARD or not tile) + [torch.bfloat16] * gpu.ON_CARD
    with running_as("cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked, "CHUNK_VALUES", 4000)
        for dtype in dtypes:
            tolerance = max(2 * torch.finfo(dtype).eps, 1e-5 if tokens == 1 else TF32_ERROR)
            assert_near(_ops.matmul(x.to(DEVICE, dtype), blocks, "Q8_0"), x.to(dtype).float() @ dense.T, tolerance)


@with_triton
def test_tiles_are_timed_once_for_a_class_of_shapes_and_only_where_that_is_safe(monkeypatch):
    from triton.runtime.errors import OutOfResources

    from packwise._ops.devices import autotune

    def milliseconds(call):
        call()
        if seen[-1][1]["OUTPUTS"] == 128:
            raise OutOfResources(2, 1, "shared memory")
        return 1 / seen[-1][1].get("ROWS", seen[-1][1]["OUTPUTS"])

    def tiles_for(tokens, exact=False):
        seen.clear()
        _ops.matmul(randn(tokens, 64).to(DEVICE), blocks, "Q8_0", exact)
        return [(each["OUTPUTS"], each["RUNS"], each.get("ROWS", 1)) for _, each in seen]

    blocks, gemv, gemm = weights("Q8_0", 9, 64)[0], [t[:3] for t in tiles.GEMV], [t[:3] for t in tiles.GEMM]
    monkeypatch.setattr(autotune, "_chosen", {})
    monkeypatch.setattr(autotune, "_milliseconds", milliseconds)
    with running_as("cuda"), launches(run=False) as seen, pytest.MonkeyPatch.context() as patch:
        assert tiles_for(200) == gemm[:1]
        patch.setattr(autotune, "_can_time", lambda _: True)
        assert tiles_for(200) == [*gemm, gemm[1]]
        assert tiles_for(300) == [gemm[1]]
        assert tiles_for(1) == [*gemv, max(gemv)]
        assert tiles_for(1, exact=True) == gemv[:1]
        assert tiles_for(300, exact=True) == [tiles.EXACT_GEMM[0][:3]]
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert tiles_for(300) == gemm[:1]


@with_triton
def test_nothing_is_timed_while_a_cuda_graph_is_captured(monkeypatch):
    from packwise._ops.devices import autotune

    monkeypatch.setattr(autotune, "_chosen", {})
    monkeypatch.setattr(autotune, "_milliseconds", lambda call: call())
    for is_capturing, expected in [(True, 3), (False, 1), (True, 1)]:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=is_capturing: answer)
        assert autotune.fastest(torch.device("cuda"), "shape", [3, 1, 2], float) == expected


@with_triton
def test_float32_is_rounded_to_the_nearest_tf32_unless_exact():
    one = torch.eye(16, device=DEVICE).view(torch.uint8)
    x = torch.tensor([1 + 3 * 2**-12, -1 - 3 * 2**-12, 1 + 2**-12, 1e30])[:, None].repeat(1, 16)
    rounded = torch.tensor([1 + 2**-10, -1 - 2**-10, 1, 1616 * 2.0**89])[:, None].repeat(1, 16)
    cudas_nan = torch.full((2, 16), 0x7FFFFFFF, dtype=torch.int32, device=DEVICE).view(torch.float32)
    with running_as("cuda"), np.errstate(all="ignore"):
        assert torch.equal(_ops.matmul(x.to(DEVICE), one, "F32", True).cpu(), x)
        assert torch.equal(_ops.matmul(x.to(DEVICE), one, "F32").cpu(), rounded)
        assert torch.equal(_ops.matmul(one.view(torch.float32), x.to(DEVICE).view(torch.uint8), "F32").cpu(), rounded.T)
        assert _ops.matmul(cudas_nan, one, "F32").isnan().all()


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter's loads can be counted")
@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (2, 1), (8, 1), (2, 2), (8, 2)])
def test_a_small_batch_reads_each_weight_once(tokens, experts, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    def counted(pointers, mask, *rest):
        offsets = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64) - stack.data_ptr()
        np.add.at(reads, offsets[(offsets >= 0) & (offsets < stack.nbytes)] // 2, 1)
        return load(pointers, mask, *rest)

    stack, x, load = weights("F16", experts, 32, 512)[0], randn(tokens, 512), interpreter_builder.create_masked_load
    reads = np.zeros(stack.nbytes // 2, int)
    monkeypatch.setattr(interpreter_builder, "create_masked_load", counted)
    kernels = devices.kernels_for("cuda", "F16")
    if experts == 1:
        kernels.matmul(x, stack[0])
    else:
        kernels.matmul_by_expert(x, stack, torch.arange(experts).repeat(tokens, 1))
    assert set(reads) == {1}


@pytest.mark.usefixtures("_each_path")
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 19)])
def test_products_and_gradients_across_tiles_and_chunks(shape):
    (blocks, dense), x, y = weights("Q5_0", 70, 544), randn(*shape, 544), randn(*shape, 70)
    leaf = x.to(DEVICE, copy=True).requires_grad_()
    product = _ops.matmul(leaf, blocks, "Q5_0", True)
    product.backward(y.to(DEVICE))
    assert_near(product.detach(), x @ dense.T)
    assert_near(leaf.grad, y @ dense)


@pytest.mark.usefixtures("_each_path")
def test_half_precision_inputs_and_ragged_float_rows():
    blocks, dense = weights("Q8_0", 9, 64)
    # The interpreter computes with NumPy, which has no bfloat16.
    for dtype in (torch.float16, torch.bfloat16)[: 1 + gpu.ON_CARD]:
        for x in (randn(1, 64).to(dtype), randn(9, 64).to(dtype)):
            product = _ops.matmul(x.to(DEVICE), blocks, "Q8_0")
            assert product.dtype == dtype
            assert_near(product, x.float() @ dense.T, 2 * torch.finfo(dtype).eps)
    blocks, dense = weights("F16", 5, 10)
    assert_near(_ops.matmul(randn(2, 10).to(DEVICE), blocks, "F16"), randn(2, 10) @ dense.T)


@pytest.mark.usefixtures("_each_path")
def test_gather():
    (blocks, dense), indices = weights("Q6_K", 11, 256), torch.tensor([[10, 0, 3], [3, 7, 1]])
    assert_near(_ops.gather(blocks, "Q6_K", indices.to(DEVICE)), dense[indices])


@pytest.mark.parametrize("path", ["plain", KERNELS])
@pytest.mark.parametrize(
    ("tokens", "fused", "activation"),
    [(1, False, ("silu", ())), (3, True, ("gelu_tanh", ())), (40, False, ("clamped_silu", (1.7, 7.0)))],
)
def test_experts_agree_with_the_cpu(path, tokens, fused, activation):
    gate, up, down = weights("Q4_0", 4, 64 if fused else 32, 64), weights("Q8_0", 4, 32, 64), weights("Q4_1", 4, 64, 32)
    blocks, kinds = [gate[0], (gate if fused else up)[0], down[0]], f"Q4_0 {'Q4_0' if fused else 'Q8_0'} Q4_1"
    biases = [randn(*part.shape[:2]).to(DEVICE) for part in blocks]
    # Expert 0 gets every token, which is more than a tile, and expert 2 none.
    indices = torch.tensor([[0, 1], [3, 0]]).repeat(tokens, 1)[:tokens]
    inputs = [randn(tokens, 64), indices, randn(tokens, 2)]
    on_cpu = ([part.cpu() for part in blocks], kinds, [bias.cpu() for bias in biases])
    if fused:
        on_cpu[0][1] = on_cpu[0][0]
    expected = _ops.experts(*inputs, *on_cpu, *activation, True)
    with running_as(path):
        ours = _ops.experts(*(x.to(DEVICE) for x in inputs), blocks, kinds, biases, *activation, True)
    assert_near(ours, expected)


@with_triton
@pytest.mark.parametrize("tokens", [1, 40])
def test_cuda_calls_never_bring_a_value_to_the_host(tokens):
    """A CUDA graph could not capture that. Tensors on the meta device have no values, so there it raises."""
    with running_as("cuda"), launches(run=False) as launched, torch.device("meta"):
        x, indices, stack = torch.empty(tokens, 64), torch.zeros(tokens, 2).long(), torch.empty(4, 64, 68).byte()
        devices.gather(stack[0], "Q8_0", indices)
        devices.matmul_backward(devices.matmul(x, stack[0], "Q8_0"), stack[0], "Q8_0")
        devices.experts(x, indices, x[:, :2], [stack] * 3, "Q8_0 " * 3, [torch.empty(4, 64)] * 3, "silu", (), False)
    product = "gemv" if tokens == 1 else "gemm"
    assert [name for name, _ in launched] == ["dequantize", product, "matmul_backward", product, product, product]


@pytest.mark.usefixtures("_each_path")
def test_wrong_arguments_are_refused_before_any_kernel_reads_them():
    blocks, x = weights("Q8_0", 4, 64)[0], randn(2, 64).to(DEVICE)
    for arguments, message in [
        ((x[:, :32], blocks, "Q8_0"), "rows of 64 floats"),
        ((x.long(), blocks, "Q8_0"), "rows of 64 floats"),
        ((x, blocks, "Q4_K"), "not whole Q4_K blocks"),
        ((x, blocks.float(), "Q8_0"), "contiguous uint8"),
        ((x, blocks[::2], "Q8_0"), "contiguous uint8"),
    ]:
        with pytest.raises(ValueError, match=message):
            _ops.matmul(*arguments)


def test_the_fallback_warns_once_and_names_a_missing_package(monkeypatch):
    monkeypatch.setattr(devices, "_warned", set())
    monkeypatch.setattr(hf, "metal_kernels", lambda: (False, 8))
    with pytest.warns(UserWarning, match="a chunk at a time") as caught:
        chosen = [devices.kernels_for.__wrapped__(d, kind) for d in ("xpu", "mps") for kind in ("F16", "Q4_K", "Q6_K")]
    assert {type(kernels) for kernels in chosen} == {chunked.TorchKernels}
    assert ["`kernels` package" in str(warning.message) for warning in caught] == [False, True]


def test_the_fallback_never_unpacks_more_than_a_chunk(monkeypatch):
    blocks, sizes, unpack = weights("Q4_K", 300, 256)[0], [], chunked.dequantize_rows
    monkeypatch.setattr(chunked, "dequantize_rows", lambda rows, kind: sizes.append(len(rows)) or unpack(rows, kind))
    with running_as("plain"):
        _ops.matmul(randn(2, 256).to(DEVICE).requires_grad_(), blocks, "Q4_K").sum().backward()
    assert sizes == [117, 117, 66] * 2


def logits(model):
    """A prefill, and then one step."""
    ids = torch.tensor([IDS], device=model.device)
    with torch.no_grad():
        first = model(ids[:, :-1], use_cache=True)
        return torch.cat([first.logits[0], model(ids[:, -1:], cache=first.cache).logits[0]]).float().cpu().numpy()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A small file with experts, and its logits on the CPU. test_architectures.py has the other families."""
    path = gpu.converted(families.CASES["qwen2moe"], tmp_path_factory.mktemp("mixture"), "Q8_0")
    return path, logits(door.load(path, exact=True))


@pytest.mark.parametrize("path", ["plain", KERNELS])
def test_a_whole_model_gives_the_same_logits(mixture, path, monkeypatch):
    if (path, DEVICE) == ("cuda", "cpu"):
        # The interpreter's time goes by the number of tiles.
        monkeypatch.setattr(tiles, "GEMV", [tiles.Tile(128, 4, 1, 4, 1)])
        monkeypatch.setattr(tiles, "SMALL_BATCH", [tiles.Tile(128, 4, 16, 4, 1)])
    with running_as(path), launches() if path == "cuda" else contextlib.nullcontext() as launched:
        assert mean_kl(mixture[1], logits(door.load(mixture[0], device_map=DEVICE, exact=path == "cuda"))) < 1e-8
    assert path != "cuda" or {name for name, _ in launched} == {"dequantize", "gemv", "gemm", "rms_norm", "rope"}


def test_float_weights_multiply_read_and_unpack_on_the_device(mixture):
    here, x = door.load(mixture[0], exact=True, weights="float"), randn(3, 64)
    with running_as("plain" if DEVICE == "cpu" else KERNELS):
        model = door.load(mixture[0], exact=DEVICE == "cuda", weights="float").to(DEVICE)
        assert mean_kl(mixture[1], logits(model)) < 1e-8
        weight, expected = model.lm_head.weight, here.lm_head.dequantize().cpu()
        assert_near(x.to(DEVICE) @ weight[5:40].T, x @ expected[5:40].T, 1e-4)
        with pytest.warns(UserWarning, match="unpacked lm_head.weight"):
            weight[:, :9] = 0
        expected[:, :9] = 0
        assert_near(model.lm_head(x.to(DEVICE)), x @ expected.T, 1e-4)


@pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in takes CPU tensors")
def test_on_mps_a_model_calls_the_library_as_transformers_does(mixture):
    with running_as("mps") as library:
        assert metal.kernels("Q5_0") is None
        assert mean_kl(mixture[1], logits(door.load(mixture[0]))) < 1e-8
    assert library.calls.keys() == {"get_rows", "mul_mat_vec", "mul_mat_id"}


def tensors_of(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors}, {t.device.type for _, t in tensors}


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen35moe"])
@pytest.mark.parametrize("how", ["to", "device_map"])
def test_moving_a_model_moves_its_blocks(shaped, name, how):
    path, target = shaped(name), "meta" if DEVICE == "cpu" else DEVICE
    here = door.load(path, exact=True)
    load = functools.partial(door.load, path, exact=DEVICE == "cuda")
    there = load().to(target) if how == "to" else load(device_map=target, use_kernels=False)
    assert here.get_memory_footprint() < 1.2 * path.stat().st_size
    assert tensors_of(there) == (tensors_of(here)[0], {target})
    # torch unties any model's weights on their way to the meta device.
    if (how, target) != ("to", "meta"):
        assert there.get_memory_footprint() == here.get_memory_footprint()
    if DEVICE != "cpu":
        assert mean_kl(logits(here), logits(there)) < 1e-8


@with_triton
def test_a_moved_model_leaves_no_tensor_behind(shaped):
    """Fake tensors have no values, but torch checks their devices as it would a card's."""
    model = door.load(shaped("tiny-qwen35moe"))
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            model._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda"))
            assert model(torch.zeros(1, 5, dtype=torch.long, device="cuda")).logits.is_cuda
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    orders = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    assert {order.device.type for order in orders} == {"cuda"}


def test_an_automatic_device_map_is_planned_by_packed_sizes(shaped, monkeypatch):
    path, planned = shaped("tiny-qwen35moe"), []

    def plan(model, device_map, _, quantizer):
        sizes, _ = transformers.integrations.accelerate.compute_module_sizes(model, quantizer)
        planned.append((device_map, sizes[""]))
        return {"": "cpu"}

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(transformers.modeling_utils, "_get_device_map", plan)
    door.load(path, device_map="auto")
    assert planned == [("auto", pytest.approx(path.stat().st_size, rel=0.2))]


def test_generate_compiles_to_one_graph(mixture):
    """On a card, that is with Inductor and CUDA graphs."""
    on_cuda = DEVICE == "cuda"
    options = {"mode": "reduce-overhead"} if on_cuda else {"backend": "eager", "mode": None}
    settings = transformers.CompileConfig(fullgraph=True, **options)
    settings._compile_all_devices = True
    with running_as("cuda" if on_cuda else "plain", timed=True):
        model = door.load(mixture[0], device_map=DEVICE)
        greedy = {"inputs": torch.tensor([IDS], device=DEVICE), "max_new_tokens": 5, "do_sample": False}
        compiled = model.generate(**greedy, cache_implementation="static", compile_config=settings)
        assert torch.equal(compiled, model.generate(**greedy))
    torch.compiler.reset()


@with_triton
def test_the_triton_kernels_compile_for_a_real_card(tmp_path):
    """The interpreter accepts much that the compiler does not. A process can have only one of the two."""
    settings = {"TRITON_INTERPRET": "0", "TRITON_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment = os.environ | settings
    script = ROOT / "tests/support/compile_triton.py"
    done = subprocess.run([sys.executable, "-P", script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    candidates = len(tiles.SMALL_BATCH) + len(tiles.GEMM)
    assert [(name, *mma) for name, _, mma in built] == [
        *[(" ".join(KINDS),), ("dequantize",)],
        *[("gemv",)] * len(tiles.GEMV),
        *[("gemm float32", "tf32")] * candidates,
        *[("gemm bfloat16", "bf16"), ("gemm float16", "f16"), ("gemm exact",), ("backward", "bf16")],
        *[("norm",), ("rope",), ("rope",), ("delta",)],
    ]
    # Every card since Ampere gives a program 99 KiB. The first candidates, which are used untimed, need only 48.
    assert max(shared for _, shared, _ in built) <= 99 << 10
    gemms = [shared for name, shared, _ in built if name == "gemm float32"]
    assert max(gemms[0], gemms[len(tiles.SMALL_BATCH)]) <= 48 << 10
