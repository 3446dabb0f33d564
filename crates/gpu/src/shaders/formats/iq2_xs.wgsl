// The scale `d`, 16 bits for each 8 values (nine of index, seven signs), then a nibble of scale for each run.

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let at = block + 2u + run % 16u * 4u;
    let fields = vec2u(u16_at(at), u16_at(at + 2u));
    let scale = f16_at(block) * odd_scale(block + 66u, run % 16u) * 0.125;
    return with_signs(two_points(fields & vec2u(511u)), even_signs(fields >> vec2u(9u)), scale);
}
