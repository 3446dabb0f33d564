// The product of a run of codes with activations in float32.

fn dot_run(run: Run, x: Input) -> f32 {
    return run.scale * dot16(codes_of(run), x.values) + run.offset * x.sum;
}
