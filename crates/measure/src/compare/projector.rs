//! How a candidate's vision tower differs from the reference's.

use packwise_arch::Description;
use packwise_gguf::Gguf;
use serde_json::Value as Json;

use super::Difference;
use super::settings::{changed, equivalent};
use super::tensors::{self, TensorError};
use crate::Result;

/// Each side has its language model, and the file with its tower if it has one. Returns the errors of the tower's tensors.
pub(super) fn compare(
    sides: [(&Description, Option<&Gguf>); 2],
    differences: &mut Vec<Difference>,
) -> Result<Vec<TensorError>> {
    let [reference, candidate] = sides
        .map(|(model, file)| file.map(|file| Description::projector(file, Some(model)).map(|tower| (file, tower))));
    let note = |detail: String| Difference::note("projector", "mmproj", detail);
    differences.push(match (reference, candidate) {
        (None, None) => return Ok(Vec::new()),
        (_, Some(Err(error))) => Difference::fault("projector", "mmproj", format!("it cannot be run: {error}")),
        (Some(Err(error)), _) => note(format!("the reference's cannot be run, so it is not compared: {error}")),
        (Some(_), None) => note("there is none beside this file, so it cannot see images".into()),
        (None, Some(_)) => note("the reference has none, so it is not compared".into()),
        (Some(Ok((a_file, a))), Some(Ok((b_file, b)))) => {
            let [a_config, b_config] = [&a, &b].map(|side| side.for_transformers()["config"].take());
            compare_settings("", &a_config, &b_config, differences);
            return tensors::compare([(a_file, &a), (b_file, &b)], differences);
        }
    });
    Ok(Vec::new())
}

fn compare_settings(path: &str, a: &Json, b: &Json, differences: &mut Vec<Difference>) {
    if let (Some(ours), Some(theirs)) = (a.as_object(), b.as_object()) {
        for name in ours.keys().chain(theirs.keys().filter(|name| !ours.contains_key(*name))) {
            compare_settings(&format!("{path}.{name}"), &a[name], &b[name], differences);
        }
        return;
    }
    let is_same = match (a.as_array(), b.as_array()) {
        (Some(a), Some(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equivalent(a, b)),
        _ => equivalent(a, b),
    };
    if !is_same {
        // llama.cpp's converter leaves out most of how images are sized, and that changes no weight.
        let is_sizing = path.starts_with(".image_processor.") && !path.ends_with("_mean") && !path.ends_with("_std");
        let difference = if is_sizing { Difference::note } else { Difference::fault };
        differences.push(difference("projector", &path[1..], changed(a, b)));
    }
}
