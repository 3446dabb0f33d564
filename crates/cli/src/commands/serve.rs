//! `packwise serve`: the HTTP protocols of OpenAI, Anthropic and Ollama.

use std::net::TcpListener;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use packwise_arch::Description;
use packwise_engine::DiskCache;
use packwise_gguf::ShardName;
use packwise_server::{Config, ModelSpec};
use packwise_size::parse_size;
use packwise_text::Tokenizer;

use crate::exit;
use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs};
use crate::speculation::SpeculationArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// GGUF files, folders or Hub repositories. Only these are served
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,

    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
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
    if args.runtime.lora.is_some() && args.models.len() > 1 {
        return Err(exit::usage("an adapter belongs to one model, so --lora takes only one MODEL"));
    }
    if args.vision.mmproj.is_some() && args.models.len() > 1 {
        return Err(exit::usage("a projector belongs to one model, so --mmproj takes only one MODEL"));
    }
    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let listener = TcpListener::bind((host, port))
        .with_context(|| format!("cannot listen on {host}, port {port}; see --host and --port"))?;

    let names: Vec<&str> = args.models.iter().map(|model| short_name(model)).collect();
    let mut specs: Vec<ModelSpec> = Vec::new();
    for (model, &name) in args.models.iter().zip(&names) {
        if specs.iter().any(|spec| spec.alias == *model) {
            return Err(exit::usage(format!("{model} is named twice")));
        }
        let is_ambiguous = names.iter().filter(|&&other| other == name).count() > 1;
        let file = source::open(model, Needs::WeightsAndTokenizer)?;
        let vision = args.vision.find(model, &file, args.runtime.lora.as_deref())?;
        let mut spec = ModelSpec::new(if is_ambiguous { model } else { name }, model, file);
        if let Some(vision) = vision {
            if args.vision.mmproj.is_some() {
                // A projector that the user has named must fail now, and not at the first image.
                vision.load(
                    &vision.open()?,
                    &Description::from_gguf(&spec.file)?,
                    &args.runtime.options(None),
                    &Tokenizer::from_gguf(&spec.file)?,
                )?;
            }
            spec.vision = Some(Arc::new(move |model, options, tokenizer| {
                let loaded = vision.open().and_then(|file| {
                    file.watch();
                    vision.load(&file, model, options, tokenizer)
                });
                loaded.map_err(|error| format!("{error:#}"))
            }));
        }
        specs.push(spec);
    }

    let mut config = Config::default();
    config.options = args.runtime.options_for(&specs[0].file, args.ctx.map(NonZeroUsize::get))?;
    config.speculation = args.speculation.open()?;
    for spec in &specs {
        let mtp_file = args.speculation.mtp_file(&spec.alias, &spec.file)?;
        config.mtp_files.extend(mtp_file.map(|file| (spec.name.clone(), file)));
    }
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
    config.api_key = args.api_key;
    Ok(packwise_server::serve(listener, specs, config)?)
}

/// The name to serve a model under: a file's or folder's name without directory or suffix, or a repository as typed.
fn short_name(model: &str) -> &str {
    let path = Path::new(model);
    let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| path.exists()) else { return model };
    ShardName::parse(name).map_or(name.strip_suffix(".gguf").unwrap_or(name), |shard| shard.stem())
}
