//! Times the matmul kernels on weights too large for the caches.
//!
//!     cargo bench -p packwise-kernels -- [TYPE...] [TOKENS...]

use std::time::Instant;

use packwise_gguf::TensorType;
use packwise_kernels::{Cpu, Error, Matrix, Pool};

#[expect(dead_code)]
#[path = "../tests/kernels/support.rs"]
mod support;

const ROWS: usize = 8192;
const COLUMNS: usize = 2048;
const BYTES: usize = 400 << 20;

fn main() -> Result<(), Error> {
    let arguments: Vec<String> = std::env::args().collect();
    let mut kinds: Vec<TensorType> = arguments.iter().filter_map(|name| TensorType::from_name(name)).collect();
    let mut batches: Vec<usize> = arguments.iter().filter_map(|count| count.parse().ok()).collect();
    if kinds.is_empty() {
        kinds.extend(support::kinds());
    }
    if batches.is_empty() {
        batches.extend([1, 4, 256]);
    }
    let (mut cpu, mut rng) = (Cpu::new(Pool::new(Pool::default_threads())?)?, fastrand::Rng::with_seed(0));
    for kind in kinds {
        let one = support::blocks(&mut rng, kind, ROWS * COLUMNS, None);
        let all = one.repeat(BYTES / one.len());
        print!("{kind:8} read {:4.1} GB/s", cpu.read_bandwidth(&[&all]) / 1e9);
        let mut matrices = all.chunks(one.len()).cycle();
        for &tokens in &batches {
            let (x, mut out, mut seconds) =
                (support::noise(&mut rng, tokens * COLUMNS), vec![0.0; tokens * ROWS], Vec::new());
            for bytes in matrices.by_ref().take(6 + 150 / tokens) {
                let start = Instant::now();
                cpu.matmul(&x, &mut [(Matrix::new(kind, ROWS, COLUMNS, bytes)?, &mut out)]);
                seconds.push(start.elapsed().as_secs_f64());
            }
            seconds.sort_by(f64::total_cmp);
            let per_second = 1e-9 / seconds[seconds.len() / 2];
            let (bytes, products) = (one.len() as f64 * per_second, (tokens * ROWS * COLUMNS) as f64 * per_second);
            print!(" | {tokens}: {bytes:4.1} GB/s {products:3.0} G/s");
        }
        println!();
    }
    Ok(())
}
