// Finding a position in one layer's paged KV cache. For each head, a page has rows of keys and then rows of values. Only
// the last of every `p.ratio` positions has a row.

const PAGE_TOKENS = 32u;

// Four words for each token, then two for each sequence, then the sequences' lists of pages.
@bind var<storage> table: array<u32>;

fn position_of(token: u32) -> u32 {
    return table[4u * token];
}

fn sequence_length(token: u32) -> u32 {
    return table[4u * token + 1u];
}

// Whether the token also sees the later ones of its sequence, as those of an image may.
fn sees_ahead(token: u32) -> bool {
    return table[4u * token + 3u] != 0u;
}

// The byte at which a head's key or value starts, at some position of this token's sequence.
fn row_at(token: u32, position: u32, head: u32, is_value: bool) -> u32 {
    let page = table[table[4u * token + 2u] + position / PAGE_TOKENS];
    let rows = (PAGE_TOKENS + p.ratio - 1u) / p.ratio;
    let row = position % PAGE_TOKENS / p.ratio;
    let start = (page * p.kv_heads + head) * rows * (p.key_bytes + p.value_bytes);
    return start + select(row * p.key_bytes, rows * p.key_bytes + row * p.value_bytes, is_value);
}
