//! Which of the candidates to use.

use super::{megabytes, with_error};
use crate::compare::{Candidate, Comparison};

impl Comparison {
    /// Has the report recommend the best candidate that runs in this much memory.
    pub fn recommend_within(&mut self, bytes: u64) {
        self.memory = Some(bytes);
    }

    /// Those without a fault that no smaller one beats, smallest first.
    fn front(&self) -> Vec<(&Candidate, f64)> {
        let usable = self.candidates.iter().filter(|candidate| candidate.sound);
        let mut front: Vec<_> = usable.filter_map(|candidate| Some((candidate, candidate.loss()?))).collect();
        front.sort_by(|(a, a_loss), (b, b_loss)| a.memory_bytes.cmp(&b.memory_bytes).then(a_loss.total_cmp(b_loss)));
        front.dedup_by(|(_, loss), (_, smaller_ones)| loss >= smaller_ones);
        front
    }

    /// The one that loses least among those that fit.
    pub(super) fn recommended(&self) -> Option<&Candidate> {
        let fits = |candidate: &&Candidate| self.memory.is_none_or(|memory| candidate.memory_bytes <= memory);
        self.front().into_iter().map(|(candidate, _)| candidate).rfind(fits)
    }

    /// Sentences on what to choose, if there is a choice or a budget.
    pub(super) fn advice(&self) -> Vec<String> {
        let front = self.front();
        let Some((smallest, _)) = front.first().filter(|_| self.memory.is_some() || self.candidates.len() > 1) else {
            return Vec::new();
        };
        let mut lines = vec![format!("Memory counts the file and a KV cache of {} tokens.", self.context)];
        match (self.memory, self.recommended()) {
            (None, _) => lines.extend(front.iter().map(|(candidate, _)| {
                format!("From {} of memory, use {}.", megabytes(candidate.memory_bytes), candidate.summary())
            })),
            (Some(memory), Some(best)) => lines.push(format!("For {}, use {}.", megabytes(memory), best.summary())),
            (Some(memory), None) => lines.push(format!(
                "None fits in {}; the smallest needs {}. `packwise convert --size` makes a file of any size.",
                megabytes(memory),
                megabytes(smallest.memory_bytes)
            )),
        }
        if let Some(best) = self.recommended()
            && let Some((close, _)) = front.iter().find(|(other, _)| other.is_within_error_of(best))
            && close.memory_bytes < best.memory_bytes
        {
            lines.push(format!(
                "{} is smaller than {}, and this text is too short to tell them apart.",
                close.model, best.model
            ));
        }
        lines
    }
}

impl Candidate {
    fn loss(&self) -> Option<f64> {
        self.outputs.mean_kl.or(self.outputs.embedding_cosine.map(|cosine| 1.0 - cosine))
    }

    fn summary(&self) -> String {
        let divergence =
            self.outputs.mean_kl.map(|kl| format!(", mean KL {}", with_error(kl, self.outputs.mean_kl_error)));
        format!("{} ({}{})", self.model, self.rating, divergence.unwrap_or_default())
    }

    /// Whether their error bars overlap.
    fn is_within_error_of(&self, better: &Self) -> bool {
        let range = |candidate: &Self| candidate.outputs.mean_kl.zip(candidate.outputs.mean_kl_error);
        range(self).zip(range(better)).is_some_and(|((kl, error), (best, best_error))| kl - error <= best + best_error)
    }
}
