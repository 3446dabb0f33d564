//! `packwise serve`: the HTTP protocols of OpenAI, Anthropic and Ollama.

mod config_file;
mod models;
mod pulled;

use std::net::TcpListener;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use packwise_engine::DiskCache;
use packwise_server::{Config, Library};
use packwise_size::parse_size;

use self::config_file::ConfigFile;
use self::models::{ModelOpener, OpenFiles};
use self::pulled::PulledModels;
use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::speculation::SpeculationArgs;
use crate::{exit, source};

pub(super) const DEFAULT_HOST: &str = "127.0.0.1";
pub(super) const DEFAULT_PORT: u16 = 8000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// GGUF files, folders or Hub repositories. Only these are served [default: the models that have been pulled]
    #[arg(value_name = "MODEL")]
    models: Vec<String>,

    /// A TOML file of models to serve, each with its alias, context, system prompt, sampling, adapter and template
    #[arg(long, value_name = "FILE", conflicts_with_all = ["lora", "mmproj"])]
    config: Option<PathBuf>,

    /// The most memory for the weights and KV caches of all models together. Idle models are unloaded to make room
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Unload a model that has had no request for this long, such as 90s, 5m or 1h [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    idle_unload: Option<Duration>,

    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = DEFAULT_HOST)]
    host: String,

    /// 0 takes any free port
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,

    /// The most tokens in one sequence [default: the model's own, or what --cache-memory holds]
    #[arg(long, value_name = "N")]
    ctx: Option<NonZeroUsize>,

    /// Cut a text that is too long to embed or rerank, instead of refusing it
    #[arg(long)]
    truncate: bool,

    /// Require this key, as a bearer token or in x-api-key
    #[arg(long, value_name = "K", env = "PACKWISE_API_KEY", hide_env_values = true)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Option<String>,

    /// Let web pages from this origin, such as http://localhost:3000, call the server. May be given more than once
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,

    /// Answer to this host name besides localhost, as behind a proxy. May be given more than once
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// Disconnect a client that is idle, stalls in sending or does not read for this long
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    timeout: NonZeroU16,

    /// Do not log requests
    #[arg(long)]
    quiet: bool,

    /// The most sequences in a model's batch
    #[arg(long, value_name = "N", default_value = "16")]
    parallel: NonZeroU16,

    /// The most sequences that wait beyond those. Further requests get the status 429
    #[arg(long, value_name = "N", default_value_t = 128)]
    queue: u16,

    /// The most memory for each model's KV cache. It is allocated only as tokens need it
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = parse_size)]
    cache_memory: u64,

    /// How many sequences each model keeps in its prefix cache; 0 turns it off
    #[arg(long, value_name = "N", default_value_t = 64)]
    cached_prompts: u16,

    /// Also keep prompts in this folder, so that they outlive the server
    #[arg(long, value_name = "DIR")]
    disk_cache: Option<PathBuf>,

    /// The most that --disk-cache holds
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = parse_size, requires = "disk_cache")]
    disk_cache_size: u64,

    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = parse_size)]
    body_limit: u64,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.runtime.lora.is_some() && args.models.len() != 1 {
        return Err(exit::usage("an adapter belongs to one model, so --lora takes only one MODEL"));
    }
    if args.vision.mmproj.is_some() && args.models.len() != 1 {
        return Err(exit::usage("a projector belongs to one model, so --mmproj takes only one MODEL"));
    }
    let config_file = args.config.as_deref().map(ConfigFile::read).transpose()?;
    let context = args.ctx.map(NonZeroUsize::get);
    let opener = ModelOpener { vision: args.vision, speculation: args.speculation, runtime: args.runtime, context };
    let (opener, mut config) = (Arc::new(opener), Config::default());
    if args.models.is_empty() && config_file.is_none() {
        let library = PulledModels::new(opener.clone());
        if library.list().map_err(anyhow::Error::msg)?.is_empty() {
            let example = source::DEFAULT_MODEL;
            return Err(exit::usage(format!("name a MODEL, since none has been pulled yet: packwise serve {example}")));
        }
        config.library = Some(Arc::new(library));
    }
    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let listener = TcpListener::bind((host, port))
        .with_context(|| format!("cannot listen on {host}, port {port}; see --host and --port"))?;

    let mut files = OpenFiles::default();
    let mut specs = opener.open_arguments(&args.models, &mut files)?;
    if let Some(file) = config_file {
        file.open_models(&opener, &mut files, &mut specs)?;
    }
    drop(files);

    config.options = match specs.first() {
        Some(first) => opener.runtime.options_for(&first.file, context)?,
        None => opener.runtime.options(context),
    };
    config.speculation = opener.speculation.open()?;
    config.memory = args.memory.map(usize::try_from).transpose()?;
    config.idle_unload = args.idle_unload;
    config.truncates = args.truncate;
    config.limits.batch = args.parallel.get().into();
    config.limits.memory = args.cache_memory.try_into()?;
    config.limits.prefixes = args.cached_prompts.into();
    config.queue = args.queue.into();
    config.body_limit = args.body_limit.try_into()?;
    config.origins = args.allow_origin.iter().map(|origin| origin.trim_end_matches('/').to_owned()).collect();
    config.hosts = args.allow_host;
    config.timeout = Duration::from_secs(args.timeout.get().into());
    config.logs_requests = !args.quiet;
    config.disk_cache = args.disk_cache.map(|folder| DiskCache::open(folder, args.disk_cache_size)).transpose()?;
    config.device_chooser = Some(Arc::new(crate::device::ForServer { has_disk_cache: config.disk_cache.is_some() }));
    config.api_key = args.api_key;
    Ok(packwise_server::serve(listener, specs, config)?)
}

/// A number of seconds, or a duration with units.
fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or("give a time such as 90s, 5m or 1h30m")
}
