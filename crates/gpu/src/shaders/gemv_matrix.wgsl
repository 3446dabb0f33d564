// The GEMV's loop over one matrix. Each run of weights is read once, and multiplied by all the tokens.

fn multiply(lane: Lane, task: Task, first_sum: u32) {
    var sums: array<vec4f, TOKENS * QUADS>;
    var squares: array<vec4f, SQUARE_SUMS>;
    let runs = select(0u, p.runs, any_is_in_part(task.expert, task.first, ROWS));
    for (var run = lane.index; run < runs; run += LANES) {
        var weights: array<Run, ROWS>;
        for (var i = 0u; i < ROWS; i++) {
            weights[i] = unpack(weights_offset(task.expert, task.first + i), run);
        }
        for (var token = 0u; token < TOKENS; token++) {
            let values = input_run(row_of(task, token), run);
            if NORMED {
                squares[token / 4u][token % 4u] += dot16(values, values);
            }
            let x = prepare(values, run);
            for (var quad = 0u; quad < QUADS; quad++) {
                let i = 4u * quad;
                sums[token * QUADS + quad] += vec4f(
                    dot_run(weights[i], x),
                    dot_run(weights[i + 1u], x),
                    dot_run(weights[i + 2u], x),
                    dot_run(weights[i + 3u], x),
                );
            }
        }
    }
    for (var i = 0u; i < TOKENS * QUADS; i++) {
        leave_sum(lane, first_sum + i, sums[i]);
    }
    if NORMED && first_sum == 0u {
        for (var i = 0u; i < SQUARE_SUMS; i++) {
            leave_sum(lane, PRODUCT_SUMS + i, squares[i]);
        }
    }
}
