// Nibbles that index sixteen uneven levels. The table is the signed bytes of one vector, because some devices keep an
// indexed constant array in slow memory.

const IQ4_LEVELS = vec4u(0xBFAD9881u, 0xF6EADDCFu, 0x26190D01u, 0x71594535u);
// Twice the values of a four-bit float.
const FP4_LEVELS = vec4u(0x03020100u, 0x0C080604u, 0xFDFEFF00u, 0xF4F8FAFCu);

fn four_levels(table: vec4u, word: u32) -> u32 {
    let codes = four_bytes(word);
    let odd = (codes & vec4u(4u)) != vec4u(0u);
    let quarter = select(select(table.xxxx, table.yyyy, odd), select(table.zzzz, table.wwww, odd), codes >= vec4u(8u));
    let bytes = ((quarter >> (codes % 4u * 8u)) & vec4u(0xFFu)) << vec4u(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// `nibbles` has one in each byte.
fn look_up(table: vec4u, nibbles: vec4u, scale: f32) -> Run {
    let codes = vec4u(
        four_levels(table, nibbles.x),
        four_levels(table, nibbles.y),
        four_levels(table, nibbles.z),
        four_levels(table, nibbles.w),
    );
    return Run(codes, scale, 0.0);
}

// One side of the 16 bytes of nibbles at `at`.
fn levels(table: vec4u, at: u32, side: u32, scale: f32) -> Run {
    return look_up(table, bits(bytes_at(at), 4u * side, 4u, 0u), scale);
}
