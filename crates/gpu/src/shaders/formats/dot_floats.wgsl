// The product of a run of floats with a run of activations.

fn dot_run(run: Run, x: Input) -> f32 {
    return dot16(run, x.values);
}
