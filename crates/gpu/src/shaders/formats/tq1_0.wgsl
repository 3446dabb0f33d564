// Groups of 32, 16 and 4 bytes, then `d`. A byte is a base-3 fraction of five digits (four in the last group), and a
// group holds all its first digits' values, then all its second digits', and so on.

// The leading digit of the two fractions in each word's even bytes, after they are multiplied by `powers`.
fn leading_digits(fractions: vec4u, powers: vec4u) -> vec4u {
    let even = vec4u(0x00FF00FFu);
    return (((((fractions & even) * powers) & even) * 3u) >> vec4u(8u)) & vec4u(0x00030003u);
}

fn unpack(row: u32, run: u32) -> Run {
    let block = row + run / 16u * BLOCK_BYTES;
    let group = run % 16u;
    let digit = select(group - 10u, group / 2u, group < 10u);
    var fractions = bytes_at(block + select(32u, group % 2u * 16u, group < 10u));
    var powers = vec4u(select((0x1B090301u >> (digit % 4u * 8u)) & 0xFFu, 81u, digit == 4u));
    if group == 15u {
        fractions = vec4u(u32_at(block + 48u));
        powers = vec4u(1u, 3u, 9u, 27u);
    }
    let codes = leading_digits(fractions, powers) | (leading_digits(fractions >> vec4u(8u), powers) << vec4u(8u));
    return centered(codes, f16_at(block + 52u), 1.0);
}
