//! A comparison as text, as JSON and as a web page.

mod advice;
mod html;
mod plot;

use std::fmt;

use serde_json::{Value as Json, json};

use crate::compare::{Candidate, Comparison};

/// The text lists this many differences; the JSON and the page have them all.
const LISTED: usize = 20;
const COLUMNS: [&str; 8] = ["model", "size", "bits", "tokens/s", "mean KL", "late KL", "top-1", "verdict"];

impl Comparison {
    /// With one candidate, its fields are at the top level. With several, they are a list under `candidates`.
    pub fn to_json(&self) -> Json {
        let mut json = if let [only] = &self.candidates[..] { json!(only) } else { json!(self) };
        (json["reference"], json["text"]) = (json!(self.reference), json!(self.text));
        json["recommended"] = json!(self.recommended().map(|candidate| &candidate.model));
        json
    }

    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> =
            [COLUMNS.map(str::to_owned)].into_iter().chain(self.candidates.iter().map(Candidate::row)).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        for row in &rows {
            write!(f, "{:1$}", printable(&row[0]), width(0))?;
            (1..COLUMNS.len()).try_for_each(|column| write!(f, "  {:>1$}", row[column], width(column)))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for candidate in &self.candidates {
            writeln!(f, "{} against {}", printable(&candidate.model), printable(&self.reference))?;
            for (label, value) in candidate.facts(&self.text) {
                writeln!(f, "  {label:17} {}", printable(&value))?;
            }
            for difference in candidate.differences.iter().take(LISTED) {
                let label = if difference.fault { "FAULT" } else { "note " };
                writeln!(f, "  {label} {}: {}", printable(&difference.name), printable(&difference.detail))?;
            }
            if let more @ 1.. = candidate.differences.len().saturating_sub(LISTED) {
                writeln!(f, "  and {more} more, which --json and --html list")?;
            }
            writeln!(f, "{}", candidate.verdict)?;
            if self.candidates.len() > 1 {
                writeln!(f)?;
            }
        }
        if self.candidates.len() > 1 {
            self.write_table(f)?;
            writeln!(f)?;
        }
        self.advice().iter().try_for_each(|line| writeln!(f, "{}", printable(line)))
    }
}

impl Candidate {
    /// The cells under [`COLUMNS`].
    fn row(&self) -> [String; 8] {
        let cell = |figure: Option<f64>, show: fn(f64) -> String| figure.map_or("-".into(), show);
        [
            self.model.clone(),
            megabytes(self.file_bytes),
            format!("{:.2}", self.bits_per_weight),
            self.speed().unwrap_or("-".into()),
            self.outputs.mean_kl.map_or("-".into(), |kl| with_error(kl, self.outputs.mean_kl_error)),
            cell(self.outputs.late_kl, figure),
            cell(self.outputs.top1_agreement, percent),
            self.rating.into(),
        ]
    }

    /// The median, and the quartiles on either side.
    fn speed(&self) -> Option<String> {
        let (median, [slow, fast]) = self.outputs.decode_tok_s.zip(self.outputs.decode_tok_s_range)?;
        Some(format!("{} ({} to {})", figure(median), figure(slow), figure(fast)))
    }

    /// The findings that are not differences, each with a label.
    fn facts(&self, text: &str) -> Vec<(&'static str, String)> {
        let (outputs, faulty) = (&self.outputs, self.tensors.iter().filter(|tensor| tensor.fault).count());
        let divergence = outputs.mean_kl.zip(outputs.late_kl).zip(outputs.p99_kl).map(|((mean, late), p99)| {
            format!(
                "{} (at late positions {}, 99th percentile {})",
                with_error(mean, outputs.mean_kl_error),
                figure(late),
                figure(p99)
            )
        });
        let parting = match outputs.first_parting_layer {
            None => "they differ only by quantization".into(),
            Some(-1) => "quantization aside, they diverge at the embedding".into(),
            Some(layer) => format!("quantization aside, they first diverge at layer {layer}"),
        };
        let facts = [
            ("size", Some(format!("{}, {:.2} bits per weight", megabytes(self.file_bytes), self.bits_per_weight))),
            (
                "tensors",
                Some(format!(
                    "{} of {} are as close as their types allow",
                    self.tensors.len() - faulty,
                    self.tensors.len()
                )),
            ),
            ("text", (outputs.tokens > 0).then(|| format!("{} tokens of {text}", outputs.tokens))),
            ("mean KL", divergence),
            ("top-1 agreement", outputs.top1_agreement.map(percent)),
            ("tokens/s", self.speed()),
            ("embedding cosine", outputs.embedding_cosine.map(|cosine| format!("{cosine:.5}"))),
            ("layers", (!outputs.stream_errors.is_empty()).then_some(parting)),
        ];
        facts.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
    }
}

/// Three significant digits.
fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size @ 1e-4..1e6 => format!("{value:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.2e}"),
    }
}

/// A figure with its standard error, which has the same decimals.
fn with_error(value: f64, error: Option<f64>) -> String {
    let text = figure(value);
    match (error.filter(|&error| error > 0.0), text.split_once('.')) {
        (None, _) => text,
        (Some(error), Some((_, decimals))) if !text.contains('e') => format!("{text} ± {error:.*}", decimals.len()),
        (Some(error), _) => format!("{text} ± {}", figure(error)),
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Names come from files, so control characters are replaced before they reach a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{FFFD}")
}
