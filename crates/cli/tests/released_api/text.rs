//! The public items of `packwise-text` 0.1.0.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use packwise_gguf::{KeyError, Metadata};
use packwise_text::{
    AddedToken, ChatTemplate, Conversation, Error, Part, Prompt, Reply, Tokenizer, ToolCall, amend_vocabulary,
    import_tokenizer,
};
use serde_json::{Map, Value};

implements!(ChatTemplate => Send + Sync + Unpin);
implements!(Conversation, Error, Part, Prompt, Reply, Tokenizer, ToolCall
    => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Conversation => Clone + Debug + Default);
implements!(Error => std::error::Error + From<KeyError>);
implements!(Part, ToolCall => Clone + Debug + PartialEq);
implements!(Reply => Clone);

signatures! {
    None::<AddedToken> => Option<(usize, String, bool)>;
    amend_vocabulary => fn(&mut Metadata, usize, &[AddedToken]) -> Result<(), KeyError>;
    import_tokenizer => fn(&Path, usize) -> Result<Metadata, Error>;

    Conversation::from_request => fn(&Value) -> Result<Conversation, Error>;
    Conversation::set_reasoning_effort => fn(&mut Conversation, &str);

    ChatTemplate::from_metadata => fn(&Metadata, &Tokenizer) -> Result<Option<ChatTemplate>, Error>;
    ChatTemplate::prompt => fn(&ChatTemplate, &Tokenizer, &Conversation) -> Result<Prompt, Error>;

    Reply::plain => fn(&[String]) -> Reply;
    Reply::chat => fn(&ChatTemplate, &Tokenizer, &Prompt, &[Value], &[String]) -> Reply;
    Reply::push => fn(&mut Reply, &Tokenizer, u32) -> Vec<Part>;
    Reply::shows => fn(&Reply, &Tokenizer, u32) -> bool;
    Reply::has_ended => fn(&Reply) -> bool;
    Reply::finish => fn(&mut Reply) -> Vec<Part>;
    Reply::json_grammar => fn(&Reply, &Value) -> String;
    Reply::call_grammar => fn(&Reply, Option<&str>, bool) -> Option<String>;

    Tokenizer::from_metadata => fn(&Metadata) -> Result<Tokenizer, Error>;
    Tokenizer::to_tokenizer_json => fn(&Tokenizer) -> String;
    Tokenizer::encode => fn(&Tokenizer, &str) -> Vec<u32>;
    Tokenizer::encode_bare => fn(&Tokenizer, &str) -> Vec<u32>;
    Tokenizer::encode_plain => fn(&Tokenizer, &str) -> Vec<u32>;
    Tokenizer::bytes => fn(&Tokenizer, u32) -> Vec<u8>;
    Tokenizer::decode => fn(&Tokenizer, &[u32]) -> String;
    Tokenizer::vocabulary_size => fn(&Tokenizer) -> usize;
    Tokenizer::token => fn(&Tokenizer, u32) -> Option<&str>;
    Tokenizer::special_id => fn(&Tokenizer, &str) -> Option<u32>;
    Tokenizer::is_control => fn(&Tokenizer, u32) -> bool;
    Tokenizer::bos => fn(&Tokenizer) -> Option<u32>;
    Tokenizer::eos => fn(&Tokenizer) -> Option<u32>;
    Tokenizer::end_ids => fn(&Tokenizer) -> &[u32];
    Tokenizer::warning => fn(&Tokenizer) -> Option<&str>;

    Part::Reasoning => fn(String) -> Part;
    Part::Content => fn(String) -> Part;
    Part::Call => fn(ToolCall) -> Part;

    Error::Key => fn(KeyError) -> Error;
    Error::Tokenizer => fn(String) -> Error;
    Error::Template => fn(String) -> Error;
    Error::Conversation => fn(String) -> Error;
    |path, problem| Error::Checkpoint { path, problem } => fn(PathBuf, String) -> Error;
}

fields!(Conversation { messages: Vec<Value>, tools: Vec<Value>, variables: Map<String, Value> });
fields!(Prompt { text: String, ids: Vec<u32>, boundaries: Vec<usize> });
fields!(ToolCall { name: String, arguments: Value });

/// `Part` can be matched exhaustively, so it may not gain a variant.
fn parts(part: Part) {
    match part {
        Part::Reasoning(_) | Part::Content(_) | Part::Call(_) => {}
    }
}
