// Shared by the GEMMs. A workgroup computes 64 outputs for ROWS rows, 32 inputs at a time, from tiles of the type
// `Stored` in workgroup memory. Sums are float32. `routing` is from `moe_group.wgsl`.

const OUTPUTS = 64u;

// If IS_HALF, what each row of input is multiplied by so that it fits half precision.
@bind var<storage> row_factors: array<f32>;

struct Tile {
    expert: u32,
    first_output: u32,
    // An expert's rows are numbered by their places in its queue.
    first_place: u32,
    places: u32,
}

fn tile_of(group: vec3u) -> Tile {
    let tiles = (p.tokens + ROWS - 1u) / ROWS;
    var tile = Tile(group.y / tiles, (p.first_group + group.x) * OUTPUTS, group.y % tiles * ROWS, p.tokens);
    if p.routed != 0u {
        tile.places = routing[tile.expert * (p.tokens + 1u)];
    }
    return tile;
}

fn has_work(tile: Tile) -> bool {
    return tile.first_place < tile.places && any_is_in_part(tile.expert, tile.first_output, OUTPUTS);
}

// A row of the tile that is past the end repeats the last.
fn row_of(tile: Tile, index: u32) -> u32 {
    let place = min(tile.first_place + index, tile.places - 1u);
    if p.routed != 0u {
        return routing[tile.expert * (p.tokens + 1u) + 1u + place];
    }
    return place * p.heads + tile.expert;
}

fn factor_of(row: u32) -> f32 {
    if IS_HALF {
        return row_factors[row / p.rows_per_input];
    }
    return 1.0;
}

// Here and in the next, a run past the end of the row is zeros.
fn tile_weights(tile: Tile, index: u32, run: u32) -> mat4x4f {
    if run >= p.runs {
        return mat4x4f();
    }
    return values_of(unpack(weights_offset(tile.expert, tile.first_output + index), run));
}

fn tile_inputs(tile: Tile, index: u32, run: u32) -> mat4x4f {
    if run >= p.runs {
        return mat4x4f();
    }
    let row = row_of(tile, index);
    return input_run(row, run) * factor_of(row);
}

fn store_in_tile(tile: Tile, index: u32, output_index: u32, sum: f32) {
    if tile.first_place + index < tile.places {
        let row = row_of(tile, index);
        let column = tile.first_output + output_index;
        store(tile.expert, row, column, with_bias(tile.expert, column, sum / factor_of(row)));
    }
}
