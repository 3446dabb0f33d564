// The run of a float format is its values.

alias Run = mat4x4f;

fn values_of(run: Run) -> mat4x4f {
    return run;
}
