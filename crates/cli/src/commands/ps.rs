//! `packwise ps`: the models that a running server has loaded.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{DecimalBytes, HumanDuration};
use serde::Deserialize;
use serde_json::Value;

use super::serve::{DEFAULT_HOST, DEFAULT_PORT};
use crate::terminal::{self, one_line};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's address or host name
    #[arg(long, default_value = DEFAULT_HOST)]
    host: String,

    /// The server's port
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,

    /// The server's key, if it has one
    #[arg(long, value_name = "K", env = "PACKWISE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Print the server's list as JSON
    #[arg(long)]
    json: bool,
}

/// An item of `/api/ps`.
#[derive(Deserialize)]
struct LoadedModel {
    name: String,
    size: u64,
    context_length: u64,
    device: String,
    requests: u64,
    /// In seconds.
    expires_in: Option<f64>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let host = args.host.trim_matches(['[', ']']);
    if host.contains('/') || host.matches(':').count() == 1 {
        return Err(crate::exit::usage("--host takes only an address or a name, such as localhost; see also --port"));
    }
    let address = if host.contains(':') { format!("[{host}]:{}", args.port) } else { format!("{host}:{}", args.port) };
    let list = fetch(&address, args.api_key.as_deref())?;
    let models: Vec<LoadedModel> = serde_json::from_str(&list.to_string()).ok().with_context(|| not_ours(&address))?;
    let mut stdout = terminal::stdout();
    if args.json {
        return Ok(writeln!(stdout, "{list:#}")?);
    }
    let mut rows = vec![["NAME", "MEMORY", "CONTEXT", "DEVICE", "STATE"].map(String::from)];
    rows.extend(models.iter().map(row));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in &rows {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
        writeln!(stdout, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// The `models` of the server's `/api/ps`.
fn fetch(address: &str, key: Option<&str>) -> Result<Value> {
    // A proxy in the environment is meant for downloads, and must not see the key.
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
    let mut request = agent.get(format!("http://{address}/api/ps"));
    if let Some(key) = key {
        request = request.header("Authorization", format!("Bearer {key}"));
    }
    let mut response = request.call().with_context(|| {
        format!("no server answers at {address}; start one with `packwise serve`, or see --host and --port")
    })?;
    let text = response.body_mut().read_to_string().with_context(|| not_ours(address))?;
    let mut body: Value = serde_json::from_str(&text).unwrap_or_default();
    match (response.status().as_u16(), body["error"].as_str()) {
        (200, _) => body.get_mut("models").map(Value::take).with_context(|| not_ours(address)),
        (401, _) if key.is_some() => bail!("the server at {address} has another key; see --api-key"),
        (401, _) => bail!("the server at {address} needs its key; give it with --api-key or PACKWISE_API_KEY"),
        (_, Some(message)) => bail!("the server at {address} says: {}", one_line(message)),
        (_, None) => bail!(not_ours(address)),
    }
}

fn not_ours(address: &str) -> String {
    format!("what answers at {address} is not this version of `packwise serve`; see --host and --port")
}

fn row(model: &LoadedModel) -> [String; 5] {
    let time_left = model.expires_in.and_then(|seconds| Duration::try_from_secs_f64(seconds.ceil()).ok());
    let state = match (model.requests, time_left) {
        (0, None) => "idle".to_owned(),
        (0, Some(time)) => format!("idle, unloads in {}", HumanDuration(time)),
        (1, _) => "busy with 1 request".to_owned(),
        (requests, _) => format!("busy with {requests} requests"),
    };
    let device = one_line(model.device.strip_prefix("the ").unwrap_or(&model.device));
    [one_line(&model.name), DecimalBytes(model.size).to_string(), model.context_length.to_string(), device, state]
}
