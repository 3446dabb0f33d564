//! `packwise tokenize`: what a model makes of a text or a conversation.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use packwise_gguf::Gguf;
use packwise_text::{ChatTemplate, Conversation, Prompt, Tokenizer};
use serde_json::Value;

use crate::output::Output;
use crate::source::{self, Needs};
use crate::{exit, input, terminal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, a folder or a Hub repository
    model: String,

    /// The text [default: standard input]
    #[arg(conflicts_with = "file")]
    text: Option<String>,

    /// Read the text from a file
    #[arg(long, value_name = "F")]
    file: Option<PathBuf>,

    /// Print a JSON list of ids instead of a table
    #[arg(long)]
    json: bool,

    /// Read the text as a chat completion request in JSON, and tokenize the prompt that it makes
    #[arg(long)]
    chat: bool,

    /// With --chat, print the prompt as text
    #[arg(long, requires = "chat", conflicts_with = "json")]
    render: bool,

    /// Write the tokenizer as a tokenizer.json file instead
    #[arg(long, value_name = "F", conflicts_with_all = ["text", "file", "json", "chat"])]
    export: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.text.is_none() && args.file.is_none() && args.export.is_none() && io::stdin().is_terminal() {
        return Err(exit::usage("give the text as an argument, with --file, or through a pipe"));
    }
    let export = args.export.as_ref().map(|path| Output::new(path, [])).transpose()?;
    let file = source::open_sparing(&args.model, Needs::Tokenizer, export.as_ref())?;
    let tokenizer = load_tokenizer(&file)?;
    if let Some(export) = export {
        return export.write(&tokenizer.to_tokenizer_json());
    }
    let text = args.text.map_or_else(|| input::read_text(&args.file.unwrap_or("-".into())), Ok)?;
    let (text, ids) = if args.chat {
        let Prompt { text, ids, .. } = chat_prompt(&file, &tokenizer, &text)?;
        (text, ids)
    } else {
        (String::new(), tokenizer.encode(&text))
    };

    let mut output = BufWriter::new(terminal::stdout());
    if args.render {
        write!(output, "{text}")?;
    } else if args.json {
        writeln!(output, "{ids:?}")?;
    } else {
        for id in ids {
            let bytes = tokenizer.bytes(id);
            match str::from_utf8(&bytes) {
                Ok(piece) => writeln!(output, "{id:>7}  {piece:?}")?,
                Err(_) => writeln!(output, "{id:>7}  \"{}\"", bytes.escape_ascii())?,
            }
        }
    }
    Ok(output.flush()?)
}

/// The file's tokenizer. Logs its warning, if it has one.
pub(crate) fn load_tokenizer(file: &Gguf) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::from_gguf(file)?;
    if let Some(warning) = tokenizer.warning() {
        tracing::warn!("{warning}");
    }
    Ok(tokenizer)
}

fn chat_prompt(file: &Gguf, tokenizer: &Tokenizer, request: &str) -> Result<Prompt> {
    let Some(template) = ChatTemplate::from_metadata(file.metadata(), tokenizer)? else {
        bail!("this model has no chat template");
    };
    let request: Value = serde_json::from_str(request.trim_start_matches('\u{FEFF}'))
        .context("--chat takes JSON such as {\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}]}")?;
    Ok(template.prompt(tokenizer, &Conversation::from_request(&request)?)?)
}
