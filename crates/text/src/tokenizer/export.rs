//! The tokenizer in the `tokenizer.json` format of Hugging Face's `tokenizers`, giving the same ids as ours.

use std::cmp::Reverse;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::bpe::Bpe;
use super::byte_encoding::METASPACE;
use super::pretokenizers::{Alphabet, Pretokenizer};
use super::unigram::Unigram;
use super::wordpiece::{MAX_WORD_CHARS, WordPiece};
use super::{Algorithm, Tokenizer};

/// The four parts that differ between algorithms.
struct Pipeline {
    normalizers: Vec<Value>,
    pre_tokenizer: Value,
    model: Value,
    decoder: Value,
}

impl Tokenizer {
    /// The text of a `tokenizer.json` that encodes as [`encode`](Self::encode) does.
    pub fn to_tokenizer_json(&self) -> String {
        let pipeline = match &self.algorithm {
            Algorithm::Bpe(bpe) => self.bpe_pipeline(bpe),
            Algorithm::SentencePiece { ranks, space_prefix } => {
                self.byte_fallback_pipeline(self.merges_by_rank(ranks), *space_prefix)
            }
            Algorithm::Unigram(unigram) => self.unigram_pipeline(unigram),
            Algorithm::WordPiece(wordpiece) => self.wordpiece_pipeline(wordpiece),
        };
        let added_tokens = self.specials.iter().map(|special| {
            json!({
                "id": special.id, "content": self.tokens.get(special.id), "special": self.is_control(special.id),
                "lstrip": special.lstrip, "rstrip": special.rstrip,
                "single_word": false, "normalized": false,
            })
        });
        let mut whole = json!({"version": "1.0", "truncation": null, "padding": null});
        whole["added_tokens"] = added_tokens.collect();
        let common = [(self.normalizer.nfc, "NFC"), (self.normalizer.lowercase, "Lowercase")];
        let common = common.into_iter().filter(|&(is_on, _)| is_on).map(|(_, step)| json!({"type": step}));
        let mut normalizers: Vec<Value> = common.chain(pipeline.normalizers).collect();
        whole["normalizer"] = match normalizers.len() {
            0 | 1 => normalizers.pop().into(),
            _ => json!({"type": "Sequence", "normalizers": normalizers}),
        };
        whole["pre_tokenizer"] = pipeline.pre_tokenizer;
        whole["post_processor"] = self.post_processor();
        whole["decoder"] = pipeline.decoder;
        whole["model"] = pipeline.model;
        whole.to_string()
    }

    fn bpe_pipeline(&self, bpe: &Bpe) -> Pipeline {
        let known = |piece: &str| self.tokens.find(piece).is_some();
        let merges = bpe.merges.iter().filter(|&(rank, merge)| bpe.merges.find(merge) == Some(rank));
        let merges = merges.filter_map(|(_, merge)| merge.split_once(' '));
        let merges = merges.filter(|&(left, right)| known(left) && known(right) && known(&[left, right].concat()));
        let is_prefixed = bpe.prefixes_text || bpe.pretokenizer.prefixes_lines;
        let mut pipeline = self.byte_fallback_pipeline(merges.collect(), is_prefixed);
        let [normalizers, steps] = bpe_steps(bpe.pretokenizer, bpe.prefixes_text);
        pipeline.normalizers = normalizers;
        pipeline.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
        pipeline.model["ignore_merges"] = bpe.ignore_merges.into();
        match bpe.pretokenizer.alphabet {
            Alphabet::Bytes => {
                pipeline.decoder = byte_level();
                pipeline.model["byte_fallback"] = false.into();
                pipeline.model["unk_token"] = Value::Null;
            }
            Alphabet::Characters => {
                pipeline.decoder =
                    json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]});
            }
            Alphabet::Metaspace => {}
        }
        pipeline
    }

    /// BPE over characters, with metaspace and byte fallback.
    fn byte_fallback_pipeline(&self, merges: Vec<(&str, &str)>, space_prefix: bool) -> Pipeline {
        let mut normalizers = vec![replace("String", " ", METASPACE)];
        let mut decoders =
            vec![replace("String", METASPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if space_prefix {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": METASPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = self.unknown.map(|id| self.tokens.get(id));
        let mut model = json!({"type": "BPE", "byte_fallback": true, "fuse_unk": false, "unk_token": unknown});
        model["vocab"] = self.vocabulary(|_, token| token.to_owned());
        model["merges"] = merges.into_iter().map(|(left, right)| json!([left, right])).collect();
        Pipeline {
            normalizers,
            pre_tokenizer: Value::Null,
            model,
            decoder: json!({"type": "Sequence", "decoders": decoders}),
        }
    }

    /// Every way to make a token from two others. Runs of spaces share one score, and SentencePiece then grows the
    /// leftmost run; putting longer left halves first has the same effect.
    fn merges_by_rank(&self, ranks: &[u32]) -> Vec<(&str, &str)> {
        let mut merges = Vec::new();
        for (id, token) in self.tokens.iter() {
            let halves = token.char_indices().skip(1).map(|(middle, _)| token.split_at(middle));
            let known = halves.filter(|(left, right)| self.tokens.find(left).and(self.tokens.find(right)).is_some());
            merges.extend(known.map(|(left, right)| (ranks[id as usize], left, right)));
        }
        merges.sort_by_key(|&(rank, left, right)| (rank, Reverse(left.len()), Reverse(right.len())));
        merges.into_iter().map(|(_, left, right)| (left, right)).collect()
    }

    fn unigram_pipeline(&self, unigram: &Unigram) -> Pipeline {
        let precompiled = |bytes| json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(bytes)});
        let mut normalizers: Vec<Value> = unigram.character_map.iter().map(|map| precompiled(&map.bytes)).collect();
        let scheme = if unigram.space_prefix { "always" } else { "never" };
        let metaspace = json!({"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": scheme, "split": true});
        let mut steps = vec![metaspace.clone()];
        if unigram.collapses_whitespace && unigram.space_prefix {
            steps.insert(0, json!({"type": "WhitespaceSplit"}));
        } else if unigram.collapses_whitespace {
            normalizers.push(json!({"type": "Strip", "strip_left": true, "strip_right": true}));
            normalizers.push(replace("Regex", r"\s+", " "));
        }
        // Scores are widened first, since the shortest decimals of an f32 would break ties differently.
        let pieces = self.tokens.iter().zip(&unigram.scores).map(|((id, token), score)| match score {
            Some(score) if self.tokens.find(token) == Some(id) => json!([token, f64::from(*score)]),
            // An unused or repeated token keeps its place. No text matches it, since spaces have been replaced.
            _ => json!([format!("{token} "), f64::from(unigram.lowest_score)]),
        });
        let mut model = json!({"type": "Unigram", "unk_id": unigram.unknown, "byte_fallback": false});
        model["vocab"] = pieces.collect();
        Pipeline {
            normalizers,
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
            model,
            decoder: metaspace,
        }
    }

    fn wordpiece_pipeline(&self, wordpiece: &WordPiece) -> Pipeline {
        let respell = |id: u32, token: &str| match token.strip_prefix(METASPACE) {
            Some(word_start) => word_start.to_owned(),
            None if self.token_types[id as usize] == super::TokenType::Normal => format!("##{token}"),
            None => token.to_owned(),
        };
        let mut model = json!({
            "type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": MAX_WORD_CHARS,
            "unk_token": respell(wordpiece.unknown, self.tokens.get(wordpiece.unknown)),
        });
        model["vocab"] = self.vocabulary(respell);
        Pipeline {
            normalizers: vec![json!({
                "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                "lowercase": wordpiece.lowercase, "strip_accents": wordpiece.strip_accents,
            })],
            pre_tokenizer: json!({"type": "BertPreTokenizer"}),
            model,
            decoder: json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
        }
    }

    fn vocabulary(&self, spell: impl Fn(u32, &str) -> String) -> Value {
        let distinct = self.tokens.iter().filter(|&(id, token)| self.tokens.find(token) == Some(id));
        distinct.map(|(id, token)| (spell(id, token), id)).collect()
    }

    fn post_processor(&self) -> Value {
        let special = |id: u32, part: u32| json!({"SpecialToken": {"id": self.tokens.get(id), "type_id": part}});
        let template = |name: &str, first: Option<u32>, part: u32| -> Vec<Value> {
            let text = json!({"Sequence": {"id": name, "type_id": part}});
            let (first, last) = (first.map(|id| special(id, part)), self.added_eos.map(|id| special(id, part)));
            first.into_iter().chain([text]).chain(last).collect()
        };
        let tokens: Map<_, _> = (self.added_bos.into_iter().chain(self.added_eos).chain(self.second_separator))
            .map(|id| (id, self.tokens.get(id)))
            .map(|(id, token)| (token.to_owned(), json!({"id": token, "ids": [id], "tokens": [token]})))
            .collect();
        // The second text of a pair gets a BOS only if no EOS separates it from the first.
        let second = self.added_bos.filter(|_| self.added_eos.is_none()).or(self.second_separator);
        let pair = [template("A", self.added_bos, 0), template("B", second, 1)].concat();
        json!({"type": "TemplateProcessing", "single": template("A", self.added_bos, 0), "pair": pair, "special_tokens": tokens})
    }
}

/// The steps of the normalizer, less NFC and lower-casing, and those of the pre-tokenizer.
pub(crate) fn bpe_steps(pretokenizer: &Pretokenizer, prefixes_text: bool) -> [Vec<Value>; 2] {
    let replacements = pretokenizer.replacements.iter();
    let mut normalizers: Vec<Value> = replacements.map(|(pattern, to)| replace("Regex", pattern, to)).collect();
    if pretokenizer.alphabet == Alphabet::Metaspace {
        normalizers.push(replace("String", " ", METASPACE));
    }
    if pretokenizer.prefixes_lines {
        normalizers.extend([
            json!({"type": "Prepend", "prepend": METASPACE}),
            replace("Regex", r"\A▁(?=[▁\n])", ""),
            replace("Regex", r"\n(?=[^▁\n])", "\n▁"),
        ]);
    }
    let mut steps = Vec::new();
    if prefixes_text {
        steps.push(json!({"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": "first", "split": false}));
    }
    let (behavior, invert) = if pretokenizer.drops_whitespace { ("Removed", true) } else { ("Isolated", false) };
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert});
    steps.extend(pretokenizer.patterns.iter().map(split));
    if pretokenizer.alphabet == Alphabet::Bytes {
        steps.push(byte_level());
    }
    [normalizers, steps]
}

/// `kind` says whether the pattern is a `String` or a `Regex`.
fn replace(kind: &str, pattern: &str, content: &str) -> Value {
    json!({"type": "Replace", "pattern": {kind: pattern}, "content": content})
}

fn byte_level() -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})
}
