"""Layers in the quantized formats of checkpoints, with random codes.

A packer takes a generator and a shape. It gives the stored tensors, by what their names add to the parameter's (or to
the module's, if that starts with a dot), and the float32 values that they stand for.
"""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def pack(tensors, packer, chosen, random=None):
    """The stored tensors with the chosen matrices replaced, and those of the dense twin."""
    random, stored, dense = random or np.random.default_rng(0), dict(tensors), dict(tensors)
    for name in [name for name, values in tensors.items() if values.ndim > 1 and chosen(name)]:
        pieces, values = packer(random, stored.pop(name).shape)
        dense[name] = np.ascontiguousarray(values, np.float32)
        for ending, piece in pieces.items():
            stem = name.removesuffix(".weight") if ending.startswith(".") else name
            stored.setdefault(stem + ending, piece.copy() if isinstance(piece, np.ndarray) else piece)
    return stored, dense


def words(codes, bits, axis=-1):
    """Packs unsigned codes along an axis into int32 words, as a little-endian stream of bits."""
    codes = np.moveaxis(codes, axis, -1)
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    packed = np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little"))
    return np.moveaxis(packed.view(np.int32), -1, axis)


def integers(random, shape, bits, group, symmetric, reordered=False):
    """Unsigned codes, zero points and scales, outputs first, with each input's group and the values."""
    inputs = shape[-1]
    of_input = np.arange(inputs) // (inputs if group == -1 else group)
    grid = (*shape[:-1], of_input[-1] + 1)
    of_input = (random.permutation(of_input) if reordered else of_input).astype(np.int32)
    codes = random.integers(0, 2**bits, shape)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else random.integers(0, 2**bits, grid)
    scales = (random.uniform(0.1, 0.3, grid) / 2**bits).astype(np.float16)
    return codes, zeros, scales, of_input, (codes - zeros[..., of_input]) * scales[..., of_input].astype(np.float32)


def gptq(bits, group, *, symmetric=True, reordered=False, v2=False, g_idx=True, bias=False):
    def packer(random, shape):
        codes, zeros, scales, of_input, values = integers(random, shape, bits, group, symmetric, reordered)
        if v2:
            zeros = words(zeros.T, bits)
        elif bits == 3:
            zeros = words((zeros.T - 1) % 8, bits)
        else:
            zeros = words(zeros.T, bits) - words(np.ones(32, int), bits)[0]
        pieces = {".qweight": words(codes.T, bits, axis=0), ".qzeros": zeros, ".scales": scales.T}
        pieces |= {".g_idx": of_input} if g_idx else {}
        return pieces | ({".bias": np.zeros(shape[0], np.float16)} if bias else {}), values

    return packer


def awq(group):
    def interleaved(codes):
        return words(codes.T.reshape(-1, len(codes) // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)[..., 0]

    def packer(random, shape):
        codes, zeros, scales, _, values = integers(random, shape, 4, group, symmetric=False)
        return {".qweight": interleaved(codes), ".qzeros": interleaved(zeros), ".scales": scales.T}, values

    return packer


def compressed(bits, group, *, zero_points=None, reordered=False, packed=True):
    """compressed-tensors' integers. `zero_points` is None, "packed" or "plain"."""

    def packer(random, shape):
        codes, zeros, scales, of_input, values = integers(random, shape, bits, group, not zero_points, reordered)
        signed = [(unsigned - 2 ** (bits - 1)).astype(np.int8) for unsigned in (codes, zeros)]
        pieces = {"_packed": words(codes, bits), "_shape": np.array(shape)} if packed else {"": signed[0]}
        if zero_points:
            pieces["_zero_point"] = words(zeros, bits, axis=-2) if zero_points == "packed" else signed[1]
        return pieces | {"_scale": scales} | ({"_g_idx": of_input} if reordered else {}), values

    return packer


def fp8(block, ending="_scale", *, dtype="float8_e4m3fn", exponents=False, stored_as=lambda scales: scales):
    """`block` is the rows and columns that share a scale, with None for all."""
    import torch

    def packer(random, shape):
        # Cubing gives subnormal codes too.
        codes = torch.tensor(random.uniform(-7.6, 7.6, shape) ** 3).to(getattr(torch, dtype))
        rows, columns = (np.arange(length) // (size or length) for length, size in zip(shape[-2:], block, strict=True))
        grid = (*shape[:-2], rows[-1] + 1, columns[-1] + 1)
        stored = scales = random.uniform(2e-4, 6e-4, grid).astype(np.float32)
        if exponents:
            stored = random.integers(114, 118, grid, np.uint8)
            scales = np.exp2(stored - np.float32(127))
        pieces = {"": codes, ending: stored_as(stored), ".input_scale": np.ones(1, np.float32)}
        return pieces, codes.float().numpy() * scales[..., rows[:, None], columns]

    return packer


def fp4_codes(random, shape):
    codes = random.integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes]


def nvfp4(library):
    import torch

    def packer(random, shape):
        codes, levels = fp4_codes(random, shape)
        scales = torch.tensor(random.uniform(0, 7.6, (*shape[:-1], shape[-1] // 16)) ** 3).to(torch.float8_e4m3fn)
        divisor = np.array(random.uniform(5e3, 2e4, shape[:-2]), np.float32)
        factor = np.array(1 / divisor)
        if library == "modelopt":
            pieces = {"": codes, "_scale": scales, "_scale_2": factor, ".input_scale": factor}
        else:
            pieces = {"_packed": codes, "_scale": scales, "_global_scale": divisor, ".input_global_scale": divisor}
        return pieces, levels * scales.float().numpy().repeat(16, -1) * factor[..., None, None]

    return packer


def mxfp4(ending):
    def packer(random, shape):
        codes, levels = fp4_codes(random, shape)
        exponents = random.integers(119, 123, (*shape[:-1], shape[-1] // 32), np.uint8)
        return {ending: codes, "_scale": exponents}, levels * np.exp2(exponents - np.float32(127)).repeat(32, -1)

    return packer


def exl2(random, shape):
    """Groups of 32 inputs with every bit width in turn, and outputs padded to a multiple of 32."""
    outputs, inputs = -(-shape[0] // 32) * 32, shape[1]
    widths = np.resize(random.permutation([8, 6, 5, 4, 3, 2]), inputs // 32)
    largest = (random.uniform(0.1, 0.2, len(widths)) / 2.0**widths).astype(np.float16)
    roots = random.integers(1, 17, (len(widths), outputs))
    codes = [random.integers(0, 2**bits, (32, outputs)) for bits in widths]
    groups = zip(codes, widths, roots, largest, strict=True)
    rows = [(codes - 2 ** (bits - 1)) * (root / 16) ** 2 * float(top) for codes, bits, root, top in groups]
    inverse = random.permutation(inputs)
    pieces = {
        ".q_weight": np.concatenate([words(*group, axis=0) for group in zip(codes, widths, strict=True)]),
        ".q_scale": words(roots - 1, 4),
        ".q_scale_max": largest,
        ".q_groups": np.stack([widths, np.cumsum(widths) - widths], 1).ravel().astype(np.int16),
        ".q_invperm": inverse.astype(np.int32),
    }
    return pieces, np.concatenate(rows)[inverse].T[: shape[0]]
