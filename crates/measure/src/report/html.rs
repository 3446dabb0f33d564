//! One page that needs no script, font or network.

use std::fmt::{self, Write};

use super::plot::{Plot, Point, Series};
use super::{COLUMNS, figure};
use crate::compare::{Candidate, Comparison, SEVERE, TensorError};

/// Text from a file or a user, escaped for HTML.
pub(super) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            _ => f.write_char(character),
        })
    }
}

impl Comparison {
    pub fn to_html(&self) -> String {
        fmt::from_fn(|f| self.write_page(f)).to_string()
    }

    fn write_page(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = format!("Compared with {}", Escaped(&self.reference));
        writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">")?;
        writeln!(f, r#"<meta name="viewport" content="width=device-width, initial-scale=1">"#)?;
        writeln!(f, "<title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>", include_str!("style.css"))?;
        write_table(f, COLUMNS, self.candidates.iter().map(|candidate| (!candidate.sound, candidate.row())))?;
        self.advice().iter().try_for_each(|line| writeln!(f, "<p>{}</p>", Escaped(line)))?;
        f.write_str(r#"<div class="plots">"#)?;
        if self.candidates.len() > 1 {
            self.write_plot(f, "Mean KL against size", "MB", |candidate| {
                Vec::from_iter(candidate.divergence_at(candidate.file_bytes as f64 / 1e6, None))
            })?;
            self.write_plot(f, "Mean KL against speed", "tokens generated per second", |candidate| {
                let outputs = &candidate.outputs;
                Vec::from_iter(
                    outputs.decode_tok_s.and_then(|speed| candidate.divergence_at(speed, outputs.decode_tok_s_range)),
                )
            })?;
        }
        self.write_plot(f, "Mean KL by position", "position in the chunk", |candidate| {
            let bands = candidate.outputs.kl_by_position.iter();
            bands.map(|band| Point::new(band.first_position as f64, band.mean_kl, &candidate.model)).collect()
        })?;
        self.write_plot(f, "Relative error of the residual stream", "layers passed", |candidate| {
            let errors = (0..).map(f64::from).zip(&candidate.outputs.stream_errors);
            errors.map(|(layers, &error)| Point::new(layers, error, &candidate.model)).collect()
        })?;
        f.write_str("</div>\n")?;
        self.candidates.iter().try_for_each(|candidate| write_candidate(f, candidate, &self.text))?;
        f.write_str("</html>\n")
    }

    /// A plot with one series for each candidate.
    fn write_plot(
        &self,
        f: &mut fmt::Formatter<'_>,
        title: &str,
        x_label: &str,
        points: fn(&Candidate) -> Vec<Point>,
    ) -> fmt::Result {
        let series =
            self.candidates.iter().map(|candidate| Series { name: &candidate.model, points: points(candidate) });
        write!(f, "{}", Plot { title, x_label, series: series.collect(), joined: true })
    }
}

impl Candidate {
    /// Its mean KL as a point with error bars, labelled with its file's name.
    fn divergence_at(&self, x: f64, x_range: Option<[f64; 2]>) -> Option<Point<'_>> {
        let kl = self.outputs.mean_kl?;
        let y_range = self.outputs.mean_kl_error.filter(|&error| error < kl).map(|error| [kl - error, kl + error]);
        let file_name = self.model.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(&self.model);
        Some(Point {
            x_range,
            y_range,
            label: Some(file_name.trim_end_matches(".gguf")),
            ..Point::new(x, kl, &self.model)
        })
    }
}

fn write_candidate(f: &mut fmt::Formatter<'_>, candidate: &Candidate, text: &str) -> fmt::Result {
    let class = if candidate.sound && candidate.rating != SEVERE { "sound" } else { "fault" };
    writeln!(f, r#"<h2>{}</h2><p class="verdict {class}">{}</p><dl>"#, Escaped(&candidate.model), candidate.verdict)?;
    for (label, value) in candidate.facts(text) {
        writeln!(f, "<dt>{label}</dt><dd>{}</dd>", Escaped(&value))?;
    }
    f.write_str("</dl><ul>")?;
    for difference in &candidate.differences {
        let label = if difference.fault { r#"<b class="fault">Fault</b>"# } else { "<b>Note</b>" };
        writeln!(f, "<li>{label} <code>{}</code>: {}</li>", Escaped(&difference.name), Escaped(&difference.detail))?;
    }
    let series = |name, error: fn(&TensorError) -> f64| {
        let tensors = (0..).map(f64::from).zip(&candidate.tensors);
        Series { name, points: tensors.map(|(x, tensor)| Point::new(x, error(tensor), &tensor.name)).collect() }
    };
    let series = vec![series("what its type should give", |t| t.expected_error), series("found", |t| t.error)];
    let plot = Plot { title: "Relative error of each tensor", x_label: "tensor", series, joined: false };
    writeln!(f, r#"</ul><div class="plots">{plot}</div><details><summary>Every tensor</summary>"#)?;
    let rows = candidate.tensors.iter().map(
        |TensorError { name, kind, reference_type, error, expected_error, fault, .. }| {
            (*fault, [name.clone(), (*reference_type).into(), (*kind).into(), figure(*error), figure(*expected_error)])
        },
    );
    write_table(f, ["tensor", "reference", "type", "error", "expected"], rows)?;
    f.write_str("</details>\n")
}

/// Each row comes with whether it shows a fault.
fn write_table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    headings: [&str; N],
    rows: impl Iterator<Item = (bool, [String; N])>,
) -> fmt::Result {
    f.write_str("<table><tr>")?;
    headings.iter().try_for_each(|heading| write!(f, "<th>{heading}</th>"))?;
    for (fault, cells) in rows {
        f.write_str(if fault { "</tr>\n<tr class=\"fault\">" } else { "</tr>\n<tr>" })?;
        cells.iter().try_for_each(|cell| write!(f, "<td>{}</td>", Escaped(cell)))?;
    }
    f.write_str("</tr></table>\n")
}
