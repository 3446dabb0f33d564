//! What encoders and rerankers need: the tokens around a text or a pair of texts, and templates for pairs.

use packwise_gguf::Metadata;
use serde_json::{Map, Value, json};

use super::Tokenizer;
use crate::{Error, jinja, keys};

impl Tokenizer {
    /// The tokens that are added before a text, between the two texts of a pair, and at the end.
    pub fn added_tokens(&self) -> [Vec<u32>; 3] {
        let between = self.added_eos.or(self.added_bos).into_iter().chain(self.second_separator);
        [self.added_bos.into_iter().collect(), between.collect(), self.added_eos.into_iter().collect()]
    }

    /// The ids of `template` with each `{name}` replaced by its text, in which control tokens are ordinary text. No
    /// BOS or EOS is added.
    pub fn encode_template(&self, template: &str, fields: &[(&str, &str)]) -> Vec<u32> {
        let mut parts = template.split('{');
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let field = |&(name, text)| Some((text, part.strip_prefix::<&str>(name)?.strip_prefix('}')?));
            match fields.iter().find_map(field) {
                Some((text, rest)) => filled.extend([&self.escape_control_tokens(text), rest]),
                None => filled.extend(["{", part]),
            }
        }
        self.encode_escaped(&filled)
    }

    /// The file's chat template as sentence-transformers renders it for a pair, with `{query}` and `{document}` in
    /// place of the texts. `instruction` is the system message.
    pub fn rerank_template(
        &self,
        metadata: &Metadata,
        instruction: Option<&str>,
        mut variables: Map<String, Value>,
    ) -> Result<String, Error> {
        let messages = [("system", instruction), ("query", Some("{query}")), ("document", Some("{document}"))];
        let messages = messages.into_iter().filter_map(|(role, text)| Some(json!({"role": role, "content": text?})));
        variables.insert("messages".into(), messages.collect());
        for (name, id) in [("bos_token", self.bos), ("eos_token", self.eos)] {
            variables.insert(name.into(), id.and_then(|id| self.token(id)).unwrap_or_default().into());
        }
        let rendered = jinja::environment().render_str(metadata.require(keys::TEMPLATE)?, &variables);
        let rendered = rendered.map_err(|error| Error::Template(error.to_string()))?;
        if !rendered.contains("{query}") || !rendered.contains("{document}") {
            return Err(Error::Template("it leaves out the message of the role query or document".into()));
        }
        Ok(rendered)
    }
}
