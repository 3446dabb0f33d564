// The product of a run of codes with activations that are rounded to eight bits, as on the CPU.

fn dot_run(run: Run, x: Input) -> f32 {
    let first = dot4I8Packed(run.codes.x, x.bytes.x) + dot4I8Packed(run.codes.y, x.bytes.y);
    let second = dot4I8Packed(run.codes.z, x.bytes.z) + dot4I8Packed(run.codes.w, x.bytes.w);
    return x.step * (run.scale * f32(first + second) + run.offset * x.byte_sum);
}
