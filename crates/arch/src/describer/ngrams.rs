//! The hash table of n-gram embeddings. A file stores its constants as keys, and transformers as buffers that it derives
//! from the config.

use super::{Describer, Setting};
use crate::blueprint::NgramTable;
use crate::{Constant, Error, Result, Role, Transform};

const TABLE: &str = "per_layer_token_embd.weight";
const MAX_LENGTH: usize = 8;
const MAX_HEADS_PER_LENGTH: usize = 64;

impl Describer<'_> {
    /// `module` is the full name of the module that has the table.
    pub fn ngram_table(&mut self, module: &str) -> Result<NgramTable> {
        self.setting("ple.ngram_size", "ngram_size").within(2, MAX_LENGTH)?;
        self.setting("ple.heads_per_ngram", "heads_per_ngram").within(1, MAX_HEADS_PER_LENGTH)?;
        let length = self.count("ple.ngram_size", "ngram_size")?;
        let heads = (length - 1) * self.count("ple.heads_per_ngram", "heads_per_ngram")?;
        let (width, separator) = (self.ngram_width(heads)?, self.ngram_separator()?);
        let (constants, rows) =
            if self.reads_gguf() { self.stored_hash(length, heads)? } else { self.derived_hash(length, heads)? };
        let names = [
            ("ple.layer_multipliers", "layer_multipliers"),
            ("ple.head_offsets", "ngram_heads_offsets"),
            ("ple.head_vocab_sizes", "ngram_heads_vocab_sizes"),
        ];
        for ((key, buffer), values) in names.into_iter().zip(constants.clone()) {
            self.set_gguf(key, values.clone());
            let (key, parameter) = (format!("{}.{key}", self.architecture), format!("{module}.{buffer}"));
            self.constants.push(Constant { key, parameter, values });
        }
        let [multipliers, offsets, sizes] = constants;
        self.set_config("ngram_vocab_size_base", sizes[0]);
        self.set_config("make_ngram_vocab_size_divisible_by", rows);
        let parameter = format!("{module}.ngram_embedding.weight");
        let rows = self.link(TABLE, &parameter, &[rows, width], Role::Table, Transform::NONE);
        Ok(NgramTable { rows, width, multipliers, offsets, sizes, separator })
    }

    /// The width of a row. A config has that of all heads together.
    fn ngram_width(&mut self, heads: usize) -> Result<usize> {
        const KEY: &str = "embedding_length_per_layer_input";
        let width = match self.config_value("ple_embed_dim").or_value(self.hidden) {
            _ if self.reads_gguf() => self.gguf_value(KEY).count()?,
            total if total.count()?.is_multiple_of(heads) => total.count()? / heads,
            total => return Err(total.bad(format!("a multiple of the {heads} n-gram heads"))),
        };
        self.set_gguf_count(KEY, width);
        self.set_config("ple_embed_dim", heads * width);
        Ok(width)
    }

    fn ngram_separator(&mut self) -> Result<u32> {
        let mut setting = self.setting("ple.eos_token_id", "eos_token_id");
        if let Some(first) = setting.value.get(0) {
            setting.value = first.clone();
        }
        let separator = setting.within(0, self.vocabulary - 1)?;
        self.set_gguf_count("ple.eos_token_id", separator);
        self.set_config("eos_token_id", separator);
        // Text has no image tokens.
        self.ignore_keys(&["ple.image_token_id"]);
        Ok(separator as u32)
    }

    /// The multipliers, offsets and sizes, and the table's number of rows.
    fn stored_hash(&mut self, length: usize, heads: usize) -> Result<([Vec<u64>; 3], usize)> {
        let (rows, most) = (self.file_rows(TABLE)?, self.largest_multiplier());
        let mut list = |key, length, least, most| {
            let number = |item: &Setting| {
                let number = item.value.as_u64().filter(|number| (least..=most).contains(number));
                number.ok_or_else(|| item.bad(format!("a whole number from {least} to {most}")))
            };
            self.gguf_value(key).list(length, number)
        };
        let multipliers = list("ple.layer_multipliers", length, 1, most)?;
        let offsets = list("ple.head_offsets", heads, 0, rows as u64)?;
        let sizes = list("ple.head_vocab_sizes", heads, 1, rows as u64)?;
        if offsets.iter().zip(&sizes).any(|(offset, size)| offset + size > rows as u64) {
            return Err(Error::BadTensor { name: TABLE.into(), problem: "has too few rows for its heads".into() });
        }
        Ok(([multipliers, offsets, sizes], rows))
    }

    /// The multipliers are odd numbers from SplitMix64, and the sizes are consecutive primes.
    fn derived_hash(&self, length: usize, heads: usize) -> Result<([Vec<u64>; 3], usize)> {
        let seed = self.config_value("seed").within(0, usize::MAX)? as u64;
        let half = (self.largest_multiplier() / 2).max(1);
        let multipliers = (1..=length as u64).map(|index| 2 * (split_mix(seed, index) % half) + 1).collect();

        let least = self.config_value("ngram_vocab_size_base").within(2, i32::MAX as usize / heads)? as u64;
        let is_prime = |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
        let sizes: Vec<u64> = (least..).filter(is_prime).take(heads).collect();
        let offsets = (0..heads).map(|head| sizes[..head].iter().sum()).collect();
        let multiple = self.config_value("make_ngram_vocab_size_divisible_by").within(1, i32::MAX as usize)?;
        let rows = (sizes.iter().sum::<u64>() as usize).next_multiple_of(multiple);
        Ok(([multipliers, offsets, sizes], rows))
    }

    /// Its product with any token id fits a signed 64-bit integer.
    fn largest_multiplier(&self) -> u64 {
        i64::MAX as u64 / self.vocabulary as u64
    }
}

fn split_mix(seed: u64, index: u64) -> u64 {
    // transformers starts each number's generator one step further on.
    let mut value = seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}
