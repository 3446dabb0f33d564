"""Compile each unpacker and each Triton kernel to machine code for an A100, which need not be there."""

import importlib.util
import sys

import triton
from triton.backends.compiler import GPUTarget

from support.newer_types import SIZES, Type


def import_alone(name):
    """Without its package, which would spend seconds importing torch."""
    path = f"{importlib.util.find_spec('packwise').submodule_search_locations[0]}/_ops/devices/{name}.py"
    spec = importlib.util.spec_from_file_location(f"packwise._ops.devices.{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(kernel, kind, types, **constants):
    values, size = SIZES[Type[kind]]
    constants |= {"KIND": kind, "WIDTH": 48, "BLOCK_BYTES": size, "ROW_BYTES": 768 // values * size}
    signature = dict(zip(kernel.arg_names, types.split(), strict=False))
    constants |= {name: None for name, its_type in signature.items() if its_type == "None"}
    aligned = {(at,): [["tt.divisibility", 16]] for at, its_type in enumerate(signature.values()) if "*" in its_type}
    source = triton.compiler.ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]


formats = import_alone("triton_formats")
kernels = import_alone("triton_kernels")
for kind in formats.KINDS.split():
    build(kernels.dequantize, kind, "*u8 *fp32 i32", OUTPUTS=2, RUNS=4)
    print(kind)
tile = {"HEIGHT": 100, "OUTPUTS": 32, "RUNS": 2, "ROWS": 16}
for kernel, types, constants in [
    (kernels.gemv, "*u8 *bf16 *i64 *bf16", {"EXPERTS": 4, "HEIGHT": 100, "SHARE": 2, "OUTPUTS": 4, "RUNS": 32}),
    (kernels.gemm, "*u8 *bf16 None None *bf16 i32", tile | {"SHARE": 1}),
    (kernels.gemm, "*u8 *fp32 *i64 *i64 *fp32 i32", tile | {"SHARE": 2}),
    (kernels.matmul_backward, "*u8 *bf16 *bf16 i32", tile),
]:
    build(kernel, "Q4_K", types, **constants)
    print(kernel.__name__)
