// Rotary position embedding (RoPE). The host computes the sines and cosines, since a device's own are inaccurate for
// large angles.

// [token][pair], each a cosine and a sine.
@bind var<storage> angles: array<vec2f>;
@bind var<storage, read_write> rotated: array<f32>;

// Where a pair's two values are in a head.
fn places_of(pair: u32) -> vec2u {
    return select(pair + vec2u(0u, p.pairs), 2u * pair + vec2u(0u, 1u), p.adjacent != 0u);
}

fn rotate(values: vec2f, token: u32, pair: u32) -> vec2f {
    let angle = angles[token * p.pairs + pair];
    return vec2f(values.x * angle.x - values.y * angle.y, values.y * angle.x + values.x * angle.y);
}

// `at` counts the pairs of all heads of all tokens.
fn rotate_in_place(at: u32) {
    let head = at / p.pairs;
    let places = head * p.head_dim + places_of(at % p.pairs);
    let values = rotate(vec2f(rotated[places.x], rotated[places.y]), head / p.heads, at % p.pairs);
    rotated[places.x] = values.x;
    rotated[places.y] = values.y;
}
