//! `packwise list`: the models that are on this machine already.

use std::io::Write;

use indicatif::DecimalBytes;
use packwise_hub::{Origin, Part, Pulled};
use serde_json::{Value, json};

use crate::source;
use crate::terminal::{self, one_line};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print a JSON list, with paths and sizes in bytes
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let (models, mut out) = (source::pulled()?, terminal::stdout());
    if args.json {
        return Ok(writeln!(out, "{}", models.iter().map(as_json).collect::<Value>())?);
    }
    if models.is_empty() {
        tracing::info!("There is no model yet. Try: packwise pull {}", source::DEFAULT_MODEL);
        return Ok(());
    }
    let width = models.iter().map(|model| model.name.chars().count()).max().unwrap_or_default();
    writeln!(out, "{:width$}  {:>10}  STORED AS", "NAME", "SIZE")?;
    for model in &models {
        let describe = |part: &Part| match model.parts.len() {
            1 => part.what.clone(),
            _ => format!("{} {}", part.what, DecimalBytes(part.bytes)),
        };
        let parts = one_line(&model.parts.iter().map(describe).collect::<Vec<_>>().join(" + "));
        let remark = if model.origin == Origin::Orphan { " of an unknown checkpoint" } else { "" };
        let (name, size) = (one_line(&model.name), DecimalBytes(model.bytes()).to_string());
        writeln!(out, "{name:width$}  {size:>10}  {parts}{remark}")?;
    }
    Ok(())
}

fn as_json(model: &Pulled) -> Value {
    let part = |part: &Part| json!({"what": part.what, "path": part.path.to_string_lossy(), "bytes": part.bytes});
    json!({
        "name": model.name,
        "origin": match model.origin {
            Origin::Hub => "hub",
            Origin::Folder => "folder",
            Origin::Orphan => "unknown",
            Origin::Ollama => "ollama",
        },
        "bytes": model.bytes(),
        "gguf": model.gguf.as_ref().map(|path| path.to_string_lossy()),
        "projector": model.projector.as_ref().map(|path| path.to_string_lossy()),
        "parts": model.parts.iter().map(part).collect::<Value>(),
    })
}
