"""Compile each unpacker and each Triton kernel to machine code for an A100, which need not be there.

Prints a line of JSON for each: its name, its bytes of shared memory, and the types of its tensor core instructions.
"""

import importlib.util
import json
import re
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from support.newer_types import SIZES, Type


def import_alone(name):
    """Without its package, which would spend seconds importing torch."""
    path = f"{importlib.util.find_spec('packwise').submodule_search_locations[0]}/_ops/devices/{name}.py"
    spec = importlib.util.spec_from_file_location(f"packwise._ops.devices.{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(name, kernel, types, options, **constants):
    signature = dict(zip(kernel.arg_names, types.split(), strict=False))
    constants |= {name: None for name, its_type in signature.items() if its_type == "None"}
    aligned = {(at,): [["tt.divisibility", 16]] for at, its_type in enumerate(signature.values()) if "*" in its_type}
    source = triton.compiler.ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32), options=options | {"enable_fp_fusion": True})
    assert compiled.asm["cubin"]
    mma = set(re.findall(r"\bmma\.sync\.aligned\.\w+\.row\.col\.f32\.(\w+)", compiled.asm["ptx"]))
    print(json.dumps([name, compiled.metadata.shared, sorted(mma)]), flush=True)


def build_tiled(name, kernel, kind, types, tile, **constants):
    values, size = SIZES[Type[kind]]
    constants |= {"KIND": kind, "WIDTH": 48, "BLOCK_BYTES": size, "ROW_BYTES": 768 // values * size}
    constants |= {"OUTPUTS": tile.outputs, "RUNS": tile.runs}
    if "ROWS" in kernel.arg_names:
        constants["ROWS"] = tile.rows
    codebook = "*i8" if kind.startswith(("IQ1", "IQ2", "IQ3")) else "None"
    build(name, kernel, f"*u8 {codebook} {types}", {"num_warps": tile.warps, "num_stages": tile.stages}, **constants)


def build_gemm(name, kind, dtype, tile, *, experts=False, tf32=True):
    types = f"*{dtype} {'*i64 *i64' if experts else 'None None'} *{dtype} i32 i32"
    build_tiled(name, kernels.gemm, kind, types, tile, SHARE=1 + experts, TF32=tf32)


@triton.jit
def unpack_each(blocks, codebook, out, KINDS: tl.constexpr, SIZES: tl.constexpr):
    """One kernel for all the formats compiles sooner than one for each."""
    runs = tl.program_id(0) * 4 + tl.arange(0, 4)
    places = tl.reshape(tl.arange(0, 128), (2, 4, 16))
    for index in tl.static_range(len(KINDS)):
        values = formats.unpack(blocks + tl.arange(0, 2) * 4096, codebook, runs, KINDS[index], SIZES[index])
        tl.store(out + index * 128 + places, values)


def main():
    kinds = tuple(formats.KINDS.split())
    build(formats.KINDS, unpack_each, "*u8 *i8 *fp32", {}, KINDS=kinds, SIZES=tuple(SIZES[Type[k]][1] for k in kinds))
    build_tiled("dequantize", kernels.dequantize, "IQ3_S", "*bf16 i32", tiles.DEQUANTIZE)
    for tile in tiles.GEMV:
        build_tiled("gemv", kernels.gemv, "Q4_K", "*bf16 *i64 *bf16 i32", tile, EXPERTS=4, SHARE=2)
    # Float32 weights and activations take the most shared memory.
    for tile in (*tiles.SMALL_BATCH, *tiles.GEMM):
        build_gemm("gemm float32", "F32", "fp32", tile)
    build_gemm("gemm bfloat16", "Q4_K", "bf16", tiles.GEMM[0])
    build_gemm("gemm float16", "Q8_0", "fp16", tiles.SMALL_BATCH[0], experts=True)
    build_gemm("gemm exact", "F32", "fp32", tiles.EXACT_GEMM[0], experts=True, tf32=False)
    build_tiled("backward", kernels.matmul_backward, "Q4_K", "*bf16 *bf16 i32 i32", tiles.BACKWARD)

    sizes = {"WIDTH": 96, "WIDTH_TILE": 128}
    build("norm", layers.rms_norm, "*bf16 *bf16 *bf16 *bf16 i32 fp32", {}, OFFSET=1.0, ROWS=8, **sizes)
    sizes |= {"Q_HEADS": 12, "K_HEADS": 2, "ANGLES": 32, "ROTATED": 32, "HEADS": 8}
    build("rope", layers.rope, "*bf16 " * 6 + "i32 " * 8, {}, INTERLEAVED=False, **sizes)
    build("rope", layers.rope, "*bf16 None *bf16 None *fp32 *fp32" + " i32" * 8, {}, INTERLEAVED=True, **sizes)
    sizes = {"GROUP": 2, "KEYS": 128, "KEYS_TILE": 128, "VALUES": 128, "COLUMNS": 32}
    build("delta", layers.delta_step, "*bf16 *bf16 *bf16 *fp32 *bf16 *fp32 *fp32 *bf16 fp32", {}, **sizes)


formats, kernels, layers, tiles = map(import_alone, ("triton_formats", "triton_kernels", "triton_layers", "tiles"))
if __name__ == "__main__":
    main()
