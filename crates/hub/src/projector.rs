//! Picks the multimodal projector (mmproj) that goes with a model, by the files' names.

use std::cmp::Reverse;

use packwise_gguf::ShardName;

use crate::choice::{base_name, has_suffix, is_type};

/// Words of a name that say nothing of which model it is for.
const GENERIC_WORDS: &[&str] = &["mmproj", "gguf", "ggml", "model", "vision", "ud", "qat", "i1", "imatrix"];

/// The projector for the file `model`, among those in its folder or above.
///
/// Another model's projector may well have the same shapes, so one whose name says that it is for another model is never
/// taken. Of the others, the nearest wins, then the one that names most of this model, then the one of the best type.
pub fn projector_file<'a>(files: &'a [String], model: &str) -> Option<&'a str> {
    let own_name = ShardName::parse(base_name(model)).map_or(base_name(model), |shard| shard.stem());
    let own_words = model_words(own_name);
    let rank = |file: &'a str| {
        let (name, folder) = (base_name(file).to_ascii_lowercase(), &file[..file.len() - base_name(file).len()]);
        let words = model_words(&name);
        let is_candidate = name.contains("mmproj") && has_suffix(&name, ".gguf") && model.starts_with(folder);
        let is_its_twin = name == format!("mmproj-{}.gguf", own_name.to_ascii_lowercase().trim_end_matches(".gguf"));
        // Q8_0 is nearly as exact as the others, and twice as fast.
        let kind = ["f32", "bf16", "f16", "q8_0"].iter().position(|kind| name.contains(kind));
        (is_candidate && words.iter().all(|word| own_words.contains(word))).then_some((
            folder.len(),
            is_its_twin,
            words.len(),
            kind,
            Reverse(file),
        ))
    };
    files.iter().filter_map(|file| rank(file)).max().map(|(.., file)| file.0)
}

/// The words of a file's name, without its type and the generic ones.
fn model_words(name: &str) -> Vec<String> {
    let name = name.to_ascii_lowercase();
    let words = name.split(['-', '.', ' ']).flat_map(|word| word.split('_').take_while(|part| !is_type(part)));
    words.filter(|word| !word.is_empty() && !GENERIC_WORDS.contains(word)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &str, model: &str) -> String {
        let files: Vec<String> = files.split(' ').map(str::to_owned).collect();
        projector_file(&files, model).unwrap_or("none").to_owned()
    }

    #[test]
    fn publishers_names_are_found() {
        for projector in [
            "mmproj-F16.gguf",
            "mmproj-model-f16.gguf",
            "mmproj-google_gemma-3-4b-it-bf16.gguf",
            "gemma-3-4b-it.mmproj-Q8_0.gguf",
        ] {
            assert_eq!(found(projector, "google_gemma-3-4b-it-UD-Q4_K_XL.gguf"), projector);
            assert_eq!(found(projector, "BF16/google_gemma-3-4b-it-BF16-00001-of-00002.gguf"), projector);
        }
    }

    #[test]
    fn the_models_own_projector_is_preferred_and_anothers_is_never_taken() {
        let generic = "mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf";
        assert_eq!(found(generic, "m-4B-Q4_0.gguf"), "mmproj-F16.gguf");
        assert_eq!(found(&format!("{generic} mmproj-m-4B-F32.gguf"), "m-4B-Q4_0.gguf"), "mmproj-m-4B-F32.gguf");
        assert_eq!(found("mmproj-m-F32.gguf mmproj-m-Q8_0.gguf", "m-F32.gguf"), "mmproj-m-F32.gguf");
        assert_eq!(found("mmproj-m-9B-F16.gguf mmproj-n-4B-F16.gguf other/mmproj-F16.gguf", "m-4B-Q4_0.gguf"), "none");
    }
}
