//! Reads a GGUF file from its input and writes the float32 logits of tokens 1 to 40 to its output: the first 37 in
//! one batch, then two together, then one, so that every matmul path runs. Those of tokens 1 to 6 in
//! exact mode follow.

use packwise_engine::{Feed, Model, Options, Want};
use packwise_gguf::Gguf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = Gguf::from_bytes(host::input())?;
    for (exact, batches) in [(false, &[1..38, 38..40, 40..41][..]), (true, &[1..6, 6..7])] {
        let mut options = Options::default();
        options.exact = exact;
        let mut model = Model::load(&file, &options)?;
        let mut sequence = model.sequence();
        for tokens in batches.iter().cloned().map(Vec::from_iter) {
            let logits = model.forward(&mut [Feed::new(&mut sequence, &tokens, Want::All)])?;
            host::output(&logits.iter().flat_map(|logit| logit.to_le_bytes()).collect::<Vec<u8>>());
        }
    }
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
mod host {
    use std::io::{Read, Write, stdin, stdout};

    pub fn input() -> Vec<u8> {
        let mut bytes = Vec::new();
        stdin().read_to_end(&mut bytes).unwrap();
        bytes
    }

    pub fn output(bytes: &[u8]) {
        stdout().write_all(bytes).unwrap();
    }
}

/// Bare WebAssembly has no streams, so `run_wasm.mjs` lends these.
#[cfg(target_family = "wasm")]
#[allow(unsafe_code)]
mod host {
    #[link(wasm_import_module = "host")]
    unsafe extern "C" {
        safe fn input_length() -> usize;
        fn read_input(destination: *mut u8);
        safe fn write_output(source: *const u8, length: usize);
    }

    pub fn input() -> Vec<u8> {
        let mut bytes = vec![0; input_length()];
        // SAFETY: the host writes as many bytes as it said.
        unsafe { read_input(bytes.as_mut_ptr()) };
        bytes
    }

    pub fn output(bytes: &[u8]) {
        write_output(bytes.as_ptr(), bytes.len());
    }
}
