//! When a failed request is made again.

use std::thread;
use std::time::{Duration, SystemTime};

use crate::{Error, Result};

/// The delays after consecutive failures, unless the server asks for longer ones.
const BACKOFF: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(800), Duration::from_secs(3)];
/// The most that the waits for one request may add up to. The Hub counts requests in windows of five minutes.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(360);

/// The failures of one request so far.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: usize,
    waited: Duration,
}

impl Backoff {
    /// Waits for the next attempt, or returns `error` if there is to be none.
    pub(crate) fn wait(&mut self, error: Error) -> Result<()> {
        let Some(mut delay) = BACKOFF.get(self.failures).copied().filter(|_| error.is_transient()) else {
            return Err(error);
        };
        if let Error::Status { url, status, retry_after: Some(asked) } = &error {
            let seconds = asked.as_secs();
            if self.waited.saturating_add(*asked) > MAX_WAIT {
                return Err(Error::LongWait { cause: Box::new(error), seconds });
            }
            tracing::info!("{url} answered HTTP {status}; waiting {seconds} s, as it asks");
            delay = delay.max(*asked);
        }
        thread::sleep(delay);
        self.failures += 1;
        self.waited += delay;
        Ok(())
    }
}

/// The wait that a response asks for, given its `RateLimit` and `Retry-After` headers.
pub(crate) fn requested_wait(status: u16, rate_limit: Option<&str>, retry_after: Option<&str>) -> Option<Duration> {
    // Every response has a RateLimit header, such as `"api";r=0;t=55`. It explains a refusal only if no requests remain.
    let seconds_to_reset = |limit: &str| {
        let value = |key| limit.split(';').find_map(|item| item.trim().strip_prefix(key)?.parse::<u64>().ok());
        value("t=").filter(|_| status == 429 && value("r=") == Some(0))
    };
    let seconds_to_retry = || {
        let text = retry_after?.trim();
        let to_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        text.parse().ok().or_else(|| Some(to_date()?.as_secs() + 1))
    };
    // The time to the reset is rounded down.
    let reset = rate_limit.and_then(|limits| limits.split(',').filter_map(seconds_to_reset).max());
    reset.map(|seconds| seconds.saturating_add(1)).or_else(seconds_to_retry).map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_counts_only_when_it_is_used_up() {
        let wait = |status, limit, after| requested_wait(status, limit, after).map(|wait| wait.as_secs());
        assert_eq!(wait(429, Some("\"api\";r=0;t=55"), Some("7")), Some(56));
        assert_eq!(wait(429, Some("\"a\"; r=9; t=99, \"b\"; t=4; r=0"), None), Some(5));
        assert_eq!(wait(429, Some("\"api\";r=12;t=55"), Some(" 7 ")), Some(7));
        assert_eq!(wait(503, Some("\"api\";r=0;t=55"), None), None);
        for useless in ["-1", "soon", "Wed, 21 Oct 2015 07:28:00 GMT"] {
            assert_eq!(wait(503, None, Some(useless)), None);
        }
        assert!(wait(503, None, Some("Fri, 31 Dec 9999 23:59:59 GMT")) > Some(1 << 30));
    }
}
