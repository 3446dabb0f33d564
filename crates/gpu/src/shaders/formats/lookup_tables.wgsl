// Nibbles that index sixteen uneven levels. The table is the bytes of one vector, each a level plus 128, because
// some devices keep an indexed constant array in slow memory.

const IQ4_LEVELS = vec4u(0x3F2D1801u, 0x766A5D4Fu, 0xA6998D81u, 0xF1D9C5B5u);
// Twice the values of a four-bit float.
const FP4_LEVELS = vec4u(0x83828180u, 0x8C888684u, 0x7D7E7F80u, 0x74787A7Cu);

fn four_levels(table: vec4u, word: u32) -> vec4f {
    let codes = four_bytes(word);
    let odd = (codes & vec4u(4u)) != vec4u(0u);
    let quarter = select(select(table.xxxx, table.yyyy, odd), select(table.zzzz, table.wwww, odd), codes >= vec4u(8u));
    return vec4f((quarter >> (codes % 4u * 8u)) & vec4u(0xFFu)) - 128.0;
}

// One side of the 16 bytes of nibbles at `at`.
fn levels(table: vec4u, at: u32, side: u32, scale: f32) -> Run {
    let codes = bits(bytes_at(at), 4u * side, 4u, 0u);
    let values = mat4x4f(
        four_levels(table, codes.x),
        four_levels(table, codes.y),
        four_levels(table, codes.z),
        four_levels(table, codes.w),
    );
    return Run(values, scale, 0.0);
}
