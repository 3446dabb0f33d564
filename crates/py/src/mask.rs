//! Turns any boolean attention mask into groups of queries that the kernel can take.
//!
//! The kernel knows sequences, not masks. Neighbouring queries are one sequence if each sees what the one before saw
//! and one position more, or a window that has moved by one, or just the same. A sequence begins at the first position
//! that it sees and skips those it does not, so padding changes no result.

use std::ops::Range;

use pyo3::prelude::*;

use crate::tensor::{Dtype, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    Causal,
    Window(usize),
    Full,
}

/// Neighbouring queries that the kernel takes as one sequence.
#[derive(Debug)]
pub struct QueryGroup {
    pub batch: usize,
    /// Counted over the whole batch.
    pub queries: Range<usize>,
    pub pattern: Pattern,
    /// From the first position that a query sees to the last.
    pub span: Range<usize>,
    /// The positions seen, if there are gaps between them.
    pub gathered: Option<Vec<usize>>,
}

/// The keys that one query attends to.
#[derive(Clone)]
struct VisibleKeys<'a> {
    span: Range<usize>,
    count: usize,
    /// The mask within the span.
    flags: &'a [u8],
}

impl<'a> VisibleKeys<'a> {
    fn of(row: &'a [u8]) -> Option<Self> {
        let span = row.iter().position(|&seen| seen != 0)?..row.iter().rposition(|&seen| seen != 0)? + 1;
        let flags = &row[span.clone()];
        Some(Self { count: flags.iter().filter(|&&seen| seen != 0).count(), span, flags })
    }

    fn is_contiguous(&self) -> bool {
        self.count == self.span.len()
    }

    /// The pattern of `group`, whose last query sees `last`, once this query joins it.
    fn joined(&self, group: &QueryGroup, last: &Self) -> Option<Pattern> {
        let (queries, extends) = (group.queries.len(), self.span.start == last.span.start);
        let extends = extends && self.flags.starts_with(last.flags);
        let slides =
            self.is_contiguous() && last.is_contiguous() && self.span == (last.span.start + 1..last.span.end + 1);
        match group.pattern {
            Pattern::Causal if extends && self.count == last.count + 1 => Some(Pattern::Causal),
            Pattern::Causal | Pattern::Window(_) if slides => Some(Pattern::Window(self.count)),
            // The kernel takes no more queries than positions.
            pattern if extends && self.count == last.count && queries < self.count => {
                (queries == 1 || pattern == Pattern::Full).then_some(Pattern::Full)
            }
            _ => None,
        }
    }

    fn close(&self, group: QueryGroup) -> QueryGroup {
        let seen = || self.span.clone().zip(self.flags).filter(|(_, seen)| **seen != 0).map(|(at, _)| at).collect();
        QueryGroup { gathered: (!self.is_contiguous()).then(seen), ..group }
    }
}

/// The groups for `batches` sequences of `tokens` queries and `length` positions. A query that sees nothing is in none.
///
/// Without a mask this follows transformers' `sdpa`: several causal queries sit at the first positions.
pub fn query_groups(
    mask: Option<&Tensor>,
    causal: bool,
    [batches, tokens, length]: [usize; 3],
) -> PyResult<Vec<QueryGroup>> {
    let Some(mask) = mask else {
        let causal = causal && tokens > 1;
        let (pattern, seen) = if causal { (Pattern::Causal, tokens) } else { (Pattern::Full, length) };
        ensure!((1..=length).contains(&seen), "{tokens} queries cannot attend to {length} keys");
        let starts = (0..batches).flat_map(|batch| (0..tokens).step_by(seen).map(move |first| (batch, first)));
        let group = |(batch, first): (usize, usize)| {
            let queries = batch * tokens + first..batch * tokens + tokens.min(first + seen);
            QueryGroup { batch, queries, pattern, span: 0..seen, gathered: None }
        };
        return Ok(starts.map(group).collect());
    };
    mask.require(Dtype::Bool, "the mask")?;
    let [mask_batches, heads, rows, columns] = mask.axes("the mask")?;
    ensure!(
        [1, batches].contains(&mask_batches) && heads == 1 && [1, tokens].contains(&rows) && columns == length,
        "the mask must have the shape {:?}, not {:?}",
        [batches, 1, tokens, length],
        mask.shape
    );
    ensure!(mask.is_dense_in(1), "the mask's rows must be contiguous");

    let mut groups = Vec::new();
    for batch in 0..batches {
        let mut open: Option<(QueryGroup, VisibleKeys)> = None;
        for token in 0..tokens {
            let offset = batch % mask_batches * mask.strides[0] + token % rows * mask.strides[2];
            let (query, visible) = (batch * tokens + token, VisibleKeys::of(&mask.memory()[offset..][..length]));
            if let (Some((group, last)), Some(visible)) = (&mut open, &visible)
                && let Some(pattern) = visible.joined(group, last)
            {
                (group.pattern, group.queries.end, group.span.end) = (pattern, query + 1, visible.span.end);
                *last = visible.clone();
                continue;
            }
            groups.extend(open.map(|(group, last)| last.close(group)));
            open = visible.map(|visible| {
                let (queries, span) = (query..query + 1, visible.span.clone());
                (QueryGroup { batch, queries, pattern: Pattern::Causal, span, gathered: None }, visible)
            });
        }
        groups.extend(open.map(|(group, last)| last.close(group)));
    }
    Ok(groups)
}
