// The elementwise functions, by the numbers of `Function::encode`.

// Formula 7.1.26 of Abramowitz and Stegun.
fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.453152 + t * 1.0614054))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < 0.0);
}

fn apply(x: f32, other: f32, has_other: bool) -> f32 {
    switch p.function {
        case 0u { return x + other; }
        case 1u { return x * p.a * other; }
        case 2u { return x * sigmoid(other); }
        case 3u { return soft_cap(x, p.a); }
        case 4u { return x * sigmoid(x) * other; }
        case 5u { return x * sigmoid(1.5957692 * x * (1.0 + 0.044715 * x * x)) * other; }
        case 6u { return x * normal_cdf(x) * other; }
        case 7u { return sigmoid(x) * other; }
        case 8u { return max(x, 0.0) * other; }
        case 9u { return softplus(x) * other; }
        case 10u {
            let gate = min(x, p.b);
            return gate * sigmoid(gate) * select(1.0, clamp(other, -p.b, p.b), has_other);
        }
        case 11u { return x - other; }
        case 12u { return select(x, other, x < other); }
        case 13u { return select(x, other, x > other); }
        default {
            let gate = min(x, p.b);
            return gate * sigmoid(p.a * gate) * select(1.0, clamp(other, -p.b, p.b) + 1.0, has_other);
        }
    }
}
