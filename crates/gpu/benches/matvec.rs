//! How fast the matvec kernels read weights, beside how fast the device copies memory. A copy counts the bytes read
//! and the bytes written. On a software adapter the sizes are tiny, and no speed is printed.

use std::time::Instant;

use packwise_gguf::TensorType::{F16, Q4_0, Q4_K, Q6_K, Q8_0};
use packwise_gpu::{Activations, Gpu, Projection, Result, Settings};

/// Llama 3.2 3B's gate, up and down matrices.
const SHAPES: [(usize, usize); 2] = [(8192, 3072), (3072, 8192)];
/// Each pass reads this much, so that no cache can hold it.
const BYTES: usize = 512 << 20;
const PASSES: usize = 5;

/// The best of several passes, after one that compiles the pipeline.
fn seconds(gpu: &mut Gpu, mut pass: impl FnMut(&mut Gpu)) -> Result<f64> {
    let mut time = || {
        let start = Instant::now();
        pass(gpu);
        gpu.finish().map(|()| start.elapsed().as_secs_f64())
    };
    time()?;
    (0..PASSES).try_fold(f64::INFINITY, |best, _| Ok(best.min(time()?)))
}

fn main() -> Result<()> {
    let mut gpu = Gpu::open(&Settings::from_env()?)?;
    let smoke = gpu.is_software();
    let (bytes, repeats) = if smoke { (1 << 20, 1) } else { (BYTES, 8) };
    println!("{}", gpu.name());

    let (from, to) = (gpu.upload(&vec![1; bytes])?, gpu.upload(&vec![0; bytes])?);
    let copying = seconds(&mut gpu, |gpu| (0..repeats).for_each(|_| gpu.copy(&from, &to)))?;
    let copy_rate = (2 * repeats * bytes) as f64 / copying / 1e9;
    drop((from, to));
    if !smoke {
        println!("copy: {copy_rate:.0} GB/s");
    }

    for (kind, (outputs, columns)) in
        [Q4_K, Q6_K, Q4_0, Q8_0, F16].into_iter().flat_map(|kind| SHAPES.map(|s| (kind, s)))
    {
        let outputs = if smoke { 16 } else { outputs };
        // Without the top bit of its exponent, every half-precision number is finite.
        let blocks: Vec<u8> =
            (0..outputs * kind.row_bytes(columns).unwrap_or(0)).map(|_| fastrand::u8(..) & 0xBF).collect();
        let copies =
            (0..if smoke { 1 } else { bytes / blocks.len() }).map(|_| gpu.upload_matrix(kind, columns, &blocks));
        let (matrices, mut input, mut output) =
            (copies.collect::<Result<Vec<_>>>()?, Activations::default(), Activations::default());
        gpu.write_rows(&vec![0.5; columns], columns, &mut input);
        let multiplying = seconds(&mut gpu, |gpu| {
            for matrix in matrices.iter().cycle().take(repeats * matrices.len()) {
                gpu.project(Projection { matrix, bias: None, first_row: 0, outputs }, &input, None, &mut output);
            }
        })?;
        let rate = (repeats * matrices.len() * blocks.len()) as f64 / multiplying / 1e9;
        match smoke {
            true => println!("{kind} {outputs} x {columns}: ran"),
            false => println!(
                "{kind} {outputs} x {columns}: {rate:.0} GB/s, {:.2} of the copy (target 0.50)",
                rate / copy_rate
            ),
        }
    }
    Ok(())
}
