// Floats as they are.

fn unpack(row: u32, run: u32) -> Run {
    let at = row / 16u + 4u * run;
    return mat4x4f(
        bitcast<vec4f>(quads[at]),
        bitcast<vec4f>(quads[at + 1u]),
        bitcast<vec4f>(quads[at + 2u]),
        bitcast<vec4f>(quads[at + 3u]),
    );
}
