//! Divides attention over the caller's KV cache into tasks for the thread pool.

use std::cell::RefCell;

use packwise_simd::attention::{AttentionArgs, AttentionTask, SoftmaxState};
use packwise_simd::{AlignedBuffer, Output};

use crate::tuning::JobClass;
use crate::{Attention, Cpu, KvCache, Queries, supports};

/// The most floats of softmax state to keep so that threads can share one sequence's splits.
const MAX_SPLIT_STATE_FLOATS: usize = 1 << 22;

impl Cpu {
    /// `queries` are `[tokens][heads][head_dim]` and `out` is `[tokens][heads][value_dim]`, with the tokens of one
    /// sequence after another's.
    pub fn attention(
        &mut self,
        shape: &Attention,
        queries: &[f32],
        sequences: &[Queries],
        cache: &dyn KvCache,
        out: &mut [f32],
    ) {
        let tokens: usize = sequences.iter().map(|sequence| sequence.tokens).sum();
        assert!(queries.len() == tokens * shape.heads * shape.head_dim);
        assert!(out.len() == tokens * shape.heads * shape.output_dim());
        assert!(shape.kv_heads > 0 && shape.heads > 0 && shape.heads.is_multiple_of(shape.kv_heads));
        assert!(!shape.latent || shape.output_dim() < shape.head_dim);
        assert!(
            supports(shape.kv_type) && shape.cached_dims().iter().all(|&dim| shape.kv_type.row_bytes(dim).is_some())
        );
        assert!(shape.window != Some(0));
        assert!(shape.sinks.is_none_or(|sinks| sinks.len() == shape.heads));

        thread_local!(static SCRATCH: RefCell<[AlignedBuffer; 3]> = RefCell::default());
        let (threads, group, out) = (self.pool.threads(), shape.heads / shape.kv_heads, Output::new(out));
        let count_splits = |tasks: &[AttentionTask]| tasks.iter().map(|task| task.splits().len()).sum::<usize>();
        let mut tasks = AttentionTask::all(shape, sequences, group);
        if (1..threads).contains(&count_splits(&tasks)) {
            // A short context has one split for each KV head, so the query heads are divided among the threads too.
            tasks = AttentionTask::all(shape, sequences, group.div_ceil(threads.div_ceil(count_splits(&tasks))));
        }

        let class = JobClass::attention(sequences.iter().map(|sequence| sequence.tokens).max().unwrap_or(0));
        let scores = tasks.iter().map(|task| task.queries() * task.positions()).fold(0, usize::saturating_add);
        let trial = self.tuner.begin(class, [shape.head_dim, tokens], scores.saturating_mul(2 * shape.head_dim));
        let (level, state_len) = (trial.config.level, SoftmaxState::len(shape.output_dim()));
        let args = AttentionArgs { shape, queries, cache, blocks: level.blocks };
        let states_len = |task: &AttentionTask| task.queries() * state_len;
        let attend = |split: &AttentionTask, states: &mut [f32], scratch: &mut AlignedBuffer| {
            trial.run(|| level.floats.attend(&args, split, states, scratch));
        };
        let merge = |total: &mut [f32], part: &mut [f32]| {
            for (total, part) in total.chunks_exact_mut(state_len).zip(part.chunks_exact_mut(state_len)) {
                SoftmaxState(total).merge(SoftmaxState(part));
            }
        };

        // With few tasks, as in decoding, each split becomes a task (flash-decoding). That keeps a state for every
        // split.
        let largest = tasks.iter().map(states_len).max().unwrap_or(0);
        let split_count = count_splits(&tasks);
        if tasks.len() < 4 * threads && split_count > tasks.len() && split_count * largest <= MAX_SPLIT_STATE_FLOATS {
            let splits: Vec<AttentionTask> = tasks.iter().flat_map(AttentionTask::splits).collect();
            let mut states = self.scratch[0].resize(split_count * largest);
            self.pool.for_chunks(states, largest, |index, states| {
                let split = &splits[index];
                SCRATCH.with_borrow_mut(|[scratch, ..]| attend(split, &mut states[..states_len(split)], scratch));
            });
            let mut parts: Vec<&mut [f32]> =
                tasks.iter().filter_map(|task| states.split_off_mut(..task.splits().len() * largest)).collect();
            self.pool.for_chunks(&mut parts, 1, |index, parts| {
                let (task, (total, parts)) = (&tasks[index], parts[0].split_at_mut(largest));
                let total = &mut total[..states_len(task)];
                parts.chunks_exact_mut(largest).for_each(|part| merge(total, part));
                task.finish(shape, total, out);
            });
        } else {
            self.pool.for_each(tasks.len(), |index| {
                let task = &tasks[index];
                SCRATCH.with_borrow_mut(|[scratch, total, part]| {
                    let (total, part) = (total.resize(states_len(task)), part.resize(states_len(task)));
                    for (index, split) in task.splits().enumerate() {
                        attend(&split, if index == 0 { total } else { part }, scratch);
                        if index > 0 {
                            merge(total, part);
                        }
                    }
                    task.finish(shape, total, out);
                });
            });
        }
        self.tuner.end(trial);
        self.floats = self.tuner.best(class).level.floats;
    }
}
