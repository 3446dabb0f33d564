//! Attention over a cache that the caller owns: how its tasks are shared out.

use std::cell::RefCell;

use packwise_simd::attention::{State, Task, Work};
use packwise_simd::{AlignedBuffer, Output};

use crate::tuning::Class;
use crate::{Attention, Cpu, KvCache, Queries, supports};

/// The most floats of states that are kept to let threads share a sequence's spans.
const SPAN_STATES: usize = 1 << 22;

impl Cpu {
    /// `queries` and `out` are `[tokens][heads][head_dim]`, with the tokens of one sequence after another's.
    pub fn attention(
        &mut self,
        shape: &Attention,
        queries: &[f32],
        sequences: &[Queries],
        cache: &dyn KvCache,
        out: &mut [f32],
    ) {
        let tokens: usize = sequences.iter().map(|sequence| sequence.tokens).sum();
        assert!(queries.len() == tokens * shape.heads * shape.head_dim && out.len() == queries.len());
        assert!(shape.kv_heads > 0 && shape.heads > 0 && shape.heads.is_multiple_of(shape.kv_heads));
        assert!(supports(shape.kv_type) && shape.kv_type.row_bytes(shape.head_dim).is_some());
        assert!(shape.window.is_none_or(|window| window > 0 && shape.causal));
        assert!(shape.sinks.is_none_or(|sinks| sinks.len() == shape.heads));

        thread_local!(static SCRATCH: RefCell<[AlignedBuffer; 3]> = RefCell::default());
        let (threads, group, out) = (self.pool.threads(), shape.heads / shape.kv_heads, Output::new(out));
        let count_spans = |tasks: &[Task]| tasks.iter().map(|task| task.spans().len()).sum::<usize>();
        let mut tasks = Task::all(shape, sequences, group);
        if (1..threads).contains(&count_spans(&tasks)) {
            // A short context has one span for each KV head, so its query heads are shared out too.
            tasks = Task::all(shape, sequences, group.div_ceil(threads.div_ceil(count_spans(&tasks))));
        }

        let class = Class::attention(sequences.iter().map(|sequence| sequence.tokens).max().unwrap_or(0));
        let scores = tasks.iter().map(|task| task.queries() * task.positions()).fold(0, usize::saturating_add);
        let trial = self.tuner.begin(class, [shape.head_dim, tokens], scores.saturating_mul(2 * shape.head_dim));
        let (level, state_len) = (trial.plan.level, State::len(shape.head_dim));
        let work = Work { shape, queries, cache, blocks: level.blocks };
        let states_len = |task: &Task| task.queries() * state_len;
        let attend = |span: &Task, states: &mut [f32], scratch: &mut AlignedBuffer| {
            trial.run(|| level.floats.attend(&work, span, states, scratch));
        };
        let merge = |total: &mut [f32], part: &mut [f32]| {
            for (total, part) in total.chunks_exact_mut(state_len).zip(part.chunks_exact_mut(state_len)) {
                State(total).merge(State(part));
            }
        };

        // With few tasks, as in decoding, each span becomes a task. That takes memory for every span's states.
        let largest = tasks.iter().map(states_len).max().unwrap_or(0);
        let span_count = count_spans(&tasks);
        if tasks.len() < 4 * threads && span_count > tasks.len() && span_count * largest <= SPAN_STATES {
            let spans: Vec<Task> = tasks.iter().flat_map(Task::spans).collect();
            let mut states = self.scratch[0].resize(span_count * largest);
            self.pool.for_chunks(states, largest, |index, states| {
                let span = &spans[index];
                SCRATCH.with_borrow_mut(|[scratch, ..]| attend(span, &mut states[..states_len(span)], scratch));
            });
            let mut parts: Vec<&mut [f32]> =
                tasks.iter().filter_map(|task| states.split_off_mut(..task.spans().len() * largest)).collect();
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
                    for (index, span) in task.spans().enumerate() {
                        attend(&span, if index == 0 { total } else { part }, scratch);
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
