// Prepended to every kernel. `@bind` stands for the next binding's attributes; see `source.rs`.

// A grid's x axis overflows into z, because a device allows only 65,535 workgroups along each.
const MAX_GRID_X = 32768u;

const MINUS_INFINITY_BITS = 0xFF800000u;

// A sequence's rows in the batch, its recurrent state, and how many tokens it had before.
struct Span { first_row: u32, rows: u32, state: u32, first_slot: u32 }

fn workgroup_index(group: vec3u) -> u32 {
    return group.x + group.z * MAX_GRID_X;
}

// The argument is bounded because infinities are undefined where a compiler uses fast arithmetic.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn soft_cap(x: f32, cap: f32) -> f32 {
    return cap * tanh(clamp(x / cap, -15.0, 15.0));
}

fn sum4(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

fn dot16(a: mat4x4f, b: mat4x4f) -> f32 {
    return sum4(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
}

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // Near 1, a device's logarithm has too few good digits.
    let series = small * (1.0 - small * (1.0 / 2.0 - small * (1.0 / 3.0 - small * (1.0 / 4.0 - small / 5.0))));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.05);
}

// Integers in the order of the values' magnitudes. A maximum of these keeps a NaN, which one of floats may drop.
fn magnitude_bits(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) & vec4u(0x7FFFFFFFu);
}
