// Finding a position in one layer's paged KV cache. A page is [head][keys, values][position] rows of `p.row_bytes`.
// `table` begins with three words for each token, and the sequences' lists of pages follow.

const PAGE_TOKENS = 32u;

fn position_of(token: u32) -> u32 {
    return table[3u * token];
}

fn sequence_length(token: u32) -> u32 {
    return table[3u * token + 1u];
}

// The byte at which a head's key or value starts, at some position of this token's sequence.
fn row_at(token: u32, position: u32, head: u32, is_value: u32) -> u32 {
    let page = table[table[3u * token + 2u] + position / PAGE_TOKENS];
    return (((page * p.kv_heads + head) * 2u + is_value) * PAGE_TOKENS + position % PAGE_TOKENS) * p.row_bytes;
}
