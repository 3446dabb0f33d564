//! What the server tells its operator when it starts.

use crate::footprint::Footprint;
use crate::model::LoadedModel;
use crate::server::Server;

/// `first` is the model that was loaded at start-up, if one was.
pub(crate) fn log_start(server: &Server, names: &[String], first: Option<&LoadedModel>) {
    let (address, list) = (server.address, printable(&names.join(", ")));
    if server.config.api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach this machine may use the server; see --api-key");
    }
    warn_of_oversized_models(server);
    match first {
        Some(first @ LoadedModel { context, runner, .. }) => {
            let device = printable(&runner.device());
            warn_of_lowered_context(server, first);
            let whose = if names.len() > 1 { " for the first" } else { "" };
            tracing::info!("Serving {list}, with a context of {context} tokens{whose}, on {device}");
        }
        None => tracing::info!("Serving the models that have been pulled, each loaded on first use: {list}"),
    }
    tracing::info!("Chat at http://{address}/ or give clients the base URL http://{address}/v1");
}

fn warn_of_oversized_models(server: &Server) {
    let Some(bound) = server.config.memory else { return };
    for entry in server.catalog.entries() {
        let mut footprint = Footprint::default();
        footprint.add_file(&entry.file());
        if let Err(cause) = footprint.check_weights(bound) {
            tracing::warn!("requests for {} will be refused: {cause}", printable(&entry.name));
        }
    }
}

fn warn_of_lowered_context(server: &Server, model: &LoadedModel) {
    let (context, budget, cache_memory) = (model.context, server.worker.memory_budget, server.config.limits.memory);
    if context == model.requested_context || model.has_warned_of_context {
        return;
    }
    if budget < cache_memory {
        let megabytes = budget / 1_000_000;
        tracing::warn!("this process has only {megabytes} MB left for the KV cache, which holds {context} tokens");
    } else if server.config.options.context.is_some() {
        tracing::warn!("--cache-memory holds only {context} tokens, fewer than --ctx asks for");
    }
}

/// A name or a cause as one line, with the control characters that a terminal would obey written as escapes.
pub(crate) fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}
