"""The torch operators, against gguf-py and plain torch."""

import contextlib
import multiprocessing
import threading

import gguf
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from packwise import _native, _ops
from packwise._integrations import attention

ops = torch.ops.packwise


def random_blocks(kind, rows, blocks=2, seed=0):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(seed).integers(0, 256, (rows, blocks * size), dtype=np.uint8)


def gguf_py_reads(kind):
    with contextlib.suppress(NotImplementedError), np.errstate(all="ignore"):
        return gguf.dequantize(random_blocks(kind, 1), kind) is not None
    return False


KINDS = [kind for kind in gguf.GGMLQuantizationType if gguf_py_reads(kind)]


def packed(rows, columns, seed=0):
    """Q8_0 blocks by gguf-py, and their values."""
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(seed).standard_normal((rows, columns), np.float32), kind)
    return torch.from_numpy(blocks), torch.from_numpy(gguf.dequantize(blocks, kind))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_gguf_py_reads_every_family_of_formats():
    assert len(KINDS) >= 26


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_format_dequantizes_exactly_as_gguf_py_does(kind):
    blocks = random_blocks(kind, 300, blocks=max(3, 40 // gguf.GGML_QUANT_SIZES[kind][0]))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    assert np.isfinite(expected).mean() > 0.8
    np.testing.assert_array_equal(ops.dequantize(torch.from_numpy(blocks), kind.name).numpy(), expected)


@pytest.mark.parametrize("shape", [(96,), (0, 96), (1, 96), (2, 3, 96), (600, 96)])
def test_matmul_agrees_with_the_dense_product(shape):
    (blocks, dense), x = packed(50, 96), randn(*shape)
    torch.testing.assert_close(ops.matmul(x, blocks, "Q8_0", True), x @ dense.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(ops.matmul(x, blocks, "Q8_0"), x @ dense.T, atol=0.35, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_matmul_keeps_the_type_of_a_strided_input(dtype):
    (blocks, _), x = packed(50, 96), randn(96, 5).to(dtype).T
    assert torch.equal(ops.matmul(x, blocks, "Q8_0"), ops.matmul(x.float().contiguous(), blocks, "Q8_0").to(dtype))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_gather_looks_rows_up(dtype):
    (blocks, dense), indices = packed(50, 96), torch.tensor([[49, 0], [7, 7]], dtype=dtype).T
    assert torch.equal(ops.gather(blocks, "Q8_0", indices), dense[indices])


BAD_CALLS = {
    "96 columns": lambda blocks: ops.matmul(randn(2, 64), blocks, "Q8_0"),
    "float32, bfloat16 or float16": lambda blocks: ops.matmul(torch.ones(2, 96, dtype=torch.long), blocks, "Q8_0"),
    "no torch.float64": lambda blocks: ops.matmul(randn(2, 96).double(), blocks, "Q8_0"),
    "must be uint8": lambda blocks: ops.matmul(randn(2, 96), blocks.float(), "Q8_0"),
    "contiguous": lambda blocks: ops.matmul(randn(2, 96), blocks[::2], "Q8_0"),
    "2 axes": lambda blocks: ops.matmul(randn(2, 96), blocks[None], "Q8_0"),
    "not whole Q4_K blocks": lambda blocks: ops.dequantize(blocks, "Q4_K"),
    "not a GGUF type": lambda blocks: ops.dequantize(blocks, "Q9"),
    "cannot compute with I8": lambda blocks: ops.dequantize(blocks, "I8"),
    "index 50 is out of range": lambda blocks: ops.gather(blocks, "Q8_0", torch.tensor([50])),
    "index -1 is out of range": lambda blocks: ops.gather(blocks, "Q8_0", torch.tensor([-1])),
    "must be int64": lambda blocks: ops.gather(blocks, "Q8_0", torch.tensor([1.0])),
    "on the CPU": lambda blocks: _native.dequantize((blocks.to("meta"), "Q8_0"), torch.empty(50, 96)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_refused(message):
    with pytest.raises((ValueError, IndexError), match=message):
        BAD_CALLS[message](packed(50, 96)[0])


def test_operators_follow_torchs_rules():
    blocks, _ = packed(50, 96)
    torch.library.opcheck(_ops.matmul, (randn(2, 96).requires_grad_(), blocks, "Q8_0"))
    torch.library.opcheck(_ops.dequantize, (blocks, "Q8_0"))
    torch.library.opcheck(_ops.gather, (blocks, "Q8_0", torch.tensor([[3, 1]])))


def test_gradients_of_the_first_and_second_order_are_the_dense_ones(monkeypatch):
    monkeypatch.setattr(_ops, "_CHUNK_VALUES", 96 * 16)
    blocks, dense = packed(50, 96)

    def gradients(multiply):
        x = randn(2, 3, 96).requires_grad_()
        (first,) = torch.autograd.grad(multiply(x).square().mean(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)[0]

    expected = gradients(lambda x: x @ dense.T)
    torch.testing.assert_close(gradients(lambda x: ops.matmul(x, blocks, "Q8_0", True)), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_computes_the_same(two_threads):
    (blocks, _), x = packed(4096, 96), randn(4, 96)
    expected = ops.matmul(x, blocks, "Q8_0").numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(ops.matmul(x, blocks, "Q8_0").numpy(), expected), daemon=True
    )
    child.start()
    child.join(300)
    assert child.exitcode == 0


def test_another_thread_runs_during_a_kernel():
    """The output is seen with its first row written and its last not, which needs the GIL to be free."""
    blocks, x, seen = packed(1024, 1024)[0], randn(4096, 1024), False
    for _ in range(20):
        out = np.full((len(x), len(blocks)), np.nan, np.float32)
        worker = threading.Thread(target=_native.matmul, args=(x, (blocks, "Q8_0"), False, torch.from_numpy(out)))
        worker.start()
        while worker.is_alive():
            seen = seen or (not np.isnan(out[0, 0]) and np.isnan(out[-1, -1]))
        if seen:
            break
    assert seen


def random_mask(rng, tokens, length):
    """Causal, windowed or bidirectional, with padding, holes or noise."""
    positions, own = np.arange(length), np.arange(length - tokens, length)[:, None]
    window = int(rng.integers(1, length + 1))
    shapes = [positions <= own, (positions <= own) & (positions > own - window), (positions >= 0) | (own < 0)]
    cut, noise = rng.integers(0, length, (3, 1, 1, 1)), rng.random((3, 1, tokens, length)) < 0.7
    holes = [cut >= 0, positions >= cut, positions <= cut, noise[:, :, :1], noise]
    return torch.from_numpy(shapes[rng.integers(3)] & holes[rng.integers(5)])


@pytest.mark.parametrize("seed", range(4))
def test_attention_takes_any_boolean_mask(seed):
    rng = np.random.default_rng(seed)
    for case in range(40):
        length = int(rng.integers(1, 80))
        tokens = int(rng.choice([1, length, rng.integers(1, length + 1)]))
        query, key = randn(3, 4, tokens, 24, seed=case), randn(3, length + 5, 2, 24, seed=1).transpose(1, 2)[:, :, 5:]
        value, mask = randn(3, 2, length, 24, seed=2), random_mask(rng, tokens, length)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        ours, _ = attention.attention_forward(torch.nn.Module(), query, key, value, mask)
        torch.testing.assert_close(ours, expected.transpose(1, 2), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("tokens", "causal"), [(1, True), (7, True), (7, False), (30, False)])
def test_attention_without_a_mask_follows_sdpa(tokens, causal):
    query, key, value = randn(2, 4, tokens, 16), randn(2, 4, 12, 16, seed=1), randn(2, 4, 12, 16, seed=2)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal and tokens > 1)
    ours, _ = attention.attention_forward(torch.nn.Module(), query, key, value, None, is_causal=causal)
    torch.testing.assert_close(ours, expected.transpose(1, 2), atol=1e-5, rtol=0)


@pytest.mark.parametrize("transform", ["grad", "jvp", "dual", "vmap", "jacrev", "jacfwd", "hessian"])
def test_torch_func_and_forward_mode_give_the_dense_derivatives(transform):
    (blocks, dense), x, tangent = packed(50, 96), randn(3, 96), randn(3, 96, seed=1)

    def with_dual(function):
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    def result(multiply):
        def function(x):
            return (0.1 * multiply(x)).sin().sum()

        if transform in ("jvp", "dual"):
            return with_dual(function) if transform == "dual" else torch.func.jvp(function, (x,), (tangent,))[1]
        return getattr(torch.func, transform)(function)(x)

    ours = result(lambda x: ops.matmul(x, blocks, "Q8_0", True))
    torch.testing.assert_close(ours, result(lambda x: x @ dense.T), atol=1e-4, rtol=1e-4)
