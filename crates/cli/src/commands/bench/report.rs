//! What `bench --report` prints before the rates: the machine, the model, and the trial of the GPU.

use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::process::Command;

use packwise_engine::Model;
use packwise_gguf::Gguf;
use packwise_kernels::{Cpu, ThreadPool};

use crate::device::Choice;

pub(super) fn lines(file: &Gguf, model: &mut Model, choice: &Choice) -> anyhow::Result<Vec<String>> {
    let cores = ThreadPool::default_threads();
    let isa = Cpu::new(ThreadPool::shared(model.threads())?)?.isa();
    let name = file.path().file_name().unwrap_or_default().to_string_lossy();
    let mut rows = vec![
        ("packwise", format!("{} on {OS} {ARCH}", env!("CARGO_PKG_VERSION"))),
        ("processor", format!("{}, {cores} cores, {isa}", processor().unwrap_or_else(|| "unknown".to_owned()))),
        ("model", format!("{name}, {}, {}", model.description().model_type(), types(file))),
    ];
    if let Some(adapter) = &choice.adapter {
        rows.extend([("GPU", adapter.name.clone()), ("driver", adapter.driver.clone())]);
    }
    rows.push(("running on", model.device()));
    rows.extend(choice.reason.clone().map(|reason| ("because", reason)));
    rows.extend(model.gpu().map(|gpu| ("GPU kernels", gpu.tuning().to_string())));

    let mut lines: Vec<String> = rows.into_iter().map(|(label, value)| format!("{label:<13}{value}")).collect();
    if let Some((verdict, adapter)) = choice.verdict.as_ref().zip(choice.adapter.as_ref()) {
        lines.extend([String::new(), "trial, on a sample of the layers:".to_owned()]);
        lines.extend(verdict.table(!adapter.is_software));
    }
    Ok(lines)
}

/// The megabytes of each type of tensor.
fn types(file: &Gguf) -> String {
    let mut bytes = BTreeMap::<&str, usize>::new();
    file.tensors().iter().for_each(|tensor| *bytes.entry(tensor.kind().name()).or_default() += tensor.byte_len());
    let sizes: Vec<String> =
        bytes.into_iter().map(|(kind, bytes)| format!("{kind} {:.1} MB", bytes as f64 / 1e6)).collect();
    sizes.join(", ")
}

fn processor() -> Option<String> {
    let name = match OS {
        "macos" => {
            let output = Command::new("/usr/sbin/sysctl").args(["-n", "machdep.cpu.brand_string"]).output().ok()?;
            String::from_utf8(output.stdout).ok()?
        }
        "windows" => std::env::var("PROCESSOR_IDENTIFIER").ok()?,
        _ => {
            let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
            info.lines().find(|line| line.starts_with("model name"))?.split_once(':')?.1.to_owned()
        }
    };
    Some(name.trim().to_owned())
}
