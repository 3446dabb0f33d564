//! Shows the progress of a long step on stderr: as a bar on a terminal, and otherwise as a line now and then.

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use packwise_measure::Progress;

/// The time before the first line, and between lines.
const LINE_INTERVAL: Duration = Duration::from_secs(15);

/// Runs `work`, which reports its steps done and their total. `label` says what it does, such as `writing`.
pub(crate) fn with_progress<T>(label: &'static str, work: impl FnOnce(Progress) -> T) -> T {
    if io::stderr().is_terminal() {
        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {eta:>4}").expect("a valid template");
        let bar = ProgressBar::new(1).with_style(style).with_prefix(label);
        return work(&|done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        });
    }
    // Resumed work starts part of the way through, so the rate counts from the first report.
    let (first, latest_line) = (Cell::new(None), Cell::new(Instant::now()));
    work(&|done, total| {
        let (start, first_done) = first.get().unwrap_or((Instant::now(), done));
        first.set(Some((start, first_done)));
        if done > first_done && latest_line.get().elapsed() >= LINE_INTERVAL {
            latest_line.set(Instant::now());
            let left = start.elapsed().mul_f64(total.saturating_sub(done) as f64 / (done - first_done) as f64);
            tracing::info!("{label}: {}%, about {} left", 100 * done / total.max(1), HumanDuration(left));
        }
    })
}
