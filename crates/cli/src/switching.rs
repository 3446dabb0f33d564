//! What to type instead of a command or a flag of Ollama's or llama.cpp's. `docs/switching.md` has the same in tables.

use clap::CommandFactory;

use crate::Cli;

/// Their spellings, with spaces between them, and the advice.
type Table = &'static [(&'static str, &'static str)];

const COMMANDS: Table = &[
    ("show info", "use `packwise inspect MODEL`"),
    ("stop", "`run` frees its model when it exits, and `packwise serve --idle-unload TIME` frees idle ones"),
    (
        "create cp",
        "`packwise serve --config FILE` gives a model a name, a system prompt and defaults; `packwise convert` makes a GGUF file",
    ),
    ("push signin signout login", "models come from Hugging Face; use `hf auth login` and `hf upload`"),
    ("start server", "use `packwise serve`"),
    ("chat", "use `packwise run MODEL`"),
    ("remove delete", "use `packwise rm MODEL`"),
    ("quantize", "use `packwise convert MODEL --type TYPE -o FILE`"),
];

const FLAGS: Table = &[
    ("-m --model", "give the model as an argument, as in `packwise run model.gguf` or `packwise serve model.gguf`"),
    (
        "-hf -hfr --hf-repo -hff --hf-file",
        "give the model as an argument: owner/repo, owner/repo:Q4_K_M or owner/repo:file.gguf",
    ),
    ("-mu --model-url", "give the model's Hugging Face URL as an argument"),
    ("-hft --hf-token", "set HF_TOKEN"),
    ("--offline", "set HF_HUB_OFFLINE=1"),
    ("-cl --cache-list", "use `packwise list`"),
    ("--models-dir", "use `packwise serve FOLDER`"),
    ("-p --prompt", "give the prompt after the model, as in `packwise run MODEL \"PROMPT\"`"),
    ("-f --file", "`run` takes a prompt's file as `packwise run MODEL < FILE`, and `tokenize` as --file FILE"),
    ("-i --interactive -cnv --conversation", "`packwise run MODEL` chats when it is given no prompt"),
    ("-no-cnv --no-conversation", "use `run --raw`"),
    ("-sys --system-prompt", "use `run --system TEXT`, or `serve --config FILE`"),
    ("-c --ctx-size --num-ctx", "use --ctx N"),
    ("--predict --n-predict --num-predict", "use `run --max-tokens N`, or max_tokens in a request"),
    ("-r --reverse-prompt", "use `run --stop TEXT`"),
    ("-s", "use `run --seed S`"),
    (
        "--temp --temperature --top-k --top-p --min-p --repeat-penalty --seed --system",
        "`run` takes it, and `serve --config FILE` sets each model's defaults",
    ),
    ("--format", "use `run --schema FILE`, or for any JSON, --schema '{\"type\": \"object\"}'"),
    ("-j --json-schema -jf --json-schema-file", "use `run --schema FILE`, or response_format in a request"),
    ("--grammar --grammar-file", "use `run --schema FILE` for JSON; the server takes GBNF as a request's grammar"),
    (
        "--think -rea --reasoning --reasoning-budget",
        "use `run --reasoning-effort LEVEL` (none, low, medium or high), or reasoning_effort in a request",
    ),
    ("--hidethinking", "reasoning goes to stderr, so add 2>/dev/null; --reasoning-effort none turns it off"),
    (
        "-ngl --gpu-layers --n-gpu-layers -dev",
        "leave it out: as many layers as fit go on the GPU if that is faster, or with --device gpu",
    ),
    ("-ctk -ctv --cache-type-k --cache-type-v", "use --kv-type TYPE, which sets both"),
    ("-tb --threads-batch", "use --threads N, for both prefill and decoding"),
    ("-md --model-draft --spec-draft-model -hfd --spec-type", "use --speculate with a draft model, ngram or mtp"),
    ("-mm", "use --mmproj FILE"),
    ("-np", "use `serve --parallel N`"),
    ("-to", "use `serve --timeout SECONDS`"),
    (
        "--keepalive --keep-alive --sleep-idle-seconds",
        "use `serve --idle-unload TIME`; `run` keeps its model until it exits",
    ),
    ("--models-max", "use `serve --memory SIZE`"),
    ("-cram --cache-ram", "use `serve --cache-memory SIZE`"),
    ("--slot-save-path", "use `serve --disk-cache DIR`"),
    ("--api-key-file", "use `serve --api-key K`, or set PACKWISE_API_KEY"),
    ("--log-disable", "use `serve --quiet`"),
    (
        "-a --alias --chat-template --chat-template-file --models-preset",
        "`serve --config FILE` gives each model an alias, a template and defaults",
    ),
    ("--jinja", "leave it out; the file's chat template is always used"),
    (
        "--embedding --embeddings --rerank --reranking --metrics -cb --cont-batching",
        "leave it out; `serve` does this with no flag",
    ),
    (
        "-fa --flash-attn -b --batch-size -ub --ubatch-size --mlock --mmap --no-mmap --nowordwrap",
        "leave it out; packwise has no such setting",
    ),
];

/// The advice for the first word of a command line that is theirs and not ours. `args` begin with the program's name.
pub(crate) fn advice(args: &[String]) -> Option<String> {
    let cli = Cli::command();
    let first = args.get(1)?;
    let command = cli.find_subcommand(first);
    if command.is_none() && !first.starts_with('-') {
        return look_up(COMMANDS, first).map(|advice| format!("packwise has no command {first}: {advice}"));
    }
    let ours = |flag: &str| {
        let has_name = |arg: &&clap::Arg| match flag.strip_prefix("--") {
            Some(long) => arg.get_long() == Some(long) || arg.get_all_aliases().is_some_and(|all| all.contains(&long)),
            None => arg.get_short().is_some_and(|short| flag == format!("-{short}")),
        };
        command?.get_arguments().find(has_name)
    };
    let mut words = args[1..].iter().take_while(|word| *word != "--");
    while let Some(word) = words.next() {
        let flag = word.split('=').next().unwrap_or(word);
        match ours(flag) {
            Some(arg) if arg.is_allow_hyphen_values_set() && flag == word => _ = words.next(),
            Some(_) => {}
            None => {
                if let Some(advice) = look_up(FLAGS, flag) {
                    let name = command.map_or("packwise", clap::Command::get_name);
                    return Some(format!("{name} has no flag {flag}: {advice}"));
                }
            }
        }
    }
    None
}

fn look_up(table: Table, word: &str) -> Option<&'static str> {
    table.iter().find(|(theirs, _)| theirs.split(' ').any(|spelling| spelling == word)).map(|&(_, advice)| advice)
}
