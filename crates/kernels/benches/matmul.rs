//! Times the matmul kernels on weights too large for the caches.
//!
//!     cargo bench -p packwise-kernels -- [TYPE...] [TOKENS...] [ROWSxCOLUMNS] [exact]
//!
//! It prints the median rates once the paths have been chosen, and then those paths.

use std::time::{Duration, Instant};

use packwise_gguf::TensorType;
use packwise_kernels::{Cpu, Error, Matrix, ThreadPool};

#[expect(dead_code)]
#[path = "../tests/kernels/support.rs"]
mod support;

const BYTES: usize = 400 << 20;
const TIME: Duration = Duration::from_millis(400);

fn main() -> Result<(), Error> {
    let arguments: Vec<String> = std::env::args().collect();
    let mut kinds: Vec<TensorType> = arguments.iter().filter_map(|name| TensorType::from_name(name)).collect();
    let mut batches: Vec<usize> = arguments.iter().filter_map(|count| count.parse().ok()).collect();
    let shape = |text: &String| text.split_once('x').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    let (rows, columns): (usize, usize) = arguments.iter().find_map(shape).unwrap_or((8192, 2048));
    if kinds.is_empty() {
        kinds.extend(support::kinds());
    }
    if batches.is_empty() {
        batches.extend([1, 4, 256]);
    }
    let (mut cpu, mut rng) = (Cpu::new(ThreadPool::new(ThreadPool::default_threads())?)?, fastrand::Rng::with_seed(0));
    cpu.set_exact(arguments.iter().any(|argument| argument == "exact"));
    for kind in kinds {
        let one = support::blocks(&mut rng, kind, rows * columns, None);
        let all = one.repeat(BYTES / one.len());
        print!("{kind:8} read {:4.1} GB/s", cpu.read_bandwidth(&[&all]) / 1e9);
        let mut matrices = all.chunks(one.len()).cycle();
        for &tokens in &batches {
            let (x, mut out, mut seconds) = (normal(&mut rng, tokens * columns), vec![0.0; tokens * rows], Vec::new());
            let begun = Instant::now();
            for bytes in matrices.by_ref().take_while(|_| begun.elapsed() < TIME) {
                let start = Instant::now();
                cpu.matmul(&x, &mut [(Matrix::new(kind, rows, columns, bytes)?, &mut out)]);
                seconds.push(start.elapsed().as_secs_f64());
            }
            seconds.drain(..seconds.len() / 2);
            seconds.sort_by(f64::total_cmp);
            let per_second = 1e-9 / seconds[seconds.len() / 2];
            let (bytes, products) = (one.len() as f64 * per_second, (tokens * rows * columns) as f64 * per_second);
            print!(" | {tokens}: {bytes:4.1} GB/s {products:3.0} G/s");
        }
        println!();
    }
    println!("{}", cpu.tuning().join("\n"));
    Ok(())
}

/// Nearly normal values. Uniform ones would be larger, relative to their int8 scale, than a model's activations are.
fn normal(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    support::noise(rng, 12 * len).chunks(12).map(|terms| terms.iter().sum()).collect()
}
