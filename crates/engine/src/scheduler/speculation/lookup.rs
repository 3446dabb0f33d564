//! Prompt lookup: text that has come before is likely to go on as it did then.

use super::Guess;

/// A longer match is no surer than this.
const LONGEST_MATCH: usize = 32;
/// The length of a match that is as often right as wrong, until the job's own record says otherwise.
const EVEN_ODDS: f32 = 2.5;

/// What followed the latest of the longest earlier runs that `tokens` ends with, without end.
///
/// One scan of the tokens takes far less time than attending to them does, so there is no index to keep.
pub(super) fn continuation(tokens: &[u32]) -> impl Iterator<Item = Guess> {
    let (mut length, mut next) = (0, 0);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let common = pairs.take_while(|(earlier, latest)| earlier == latest).count();
        if common > length {
            (length, next) = (common, end);
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    // A copy that reaches the end of the text goes on copying itself.
    let following = if length > 0 { &tokens[next..] } else { &[] };
    following.iter().cycle().zip(length..).map(|(&token, length)| {
        let length = length.min(LONGEST_MATCH) as f32;
        Guess { token, confidence: length / (length + EVEN_ODDS) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let guesses = |tokens: &[u32]| continuation(tokens).take(4).map(|guess| guess.token).collect::<Vec<_>>();
        assert_eq!(guesses(&[1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2]), [3, 4, 5, 6]);
        assert_eq!(guesses(&[2, 3, 3, 2, 4, 5, 6, 7, 2]), [4, 5, 6, 7]);
        assert_eq!(guesses(&[9, 1, 2, 1]), [2, 1, 2, 1]);
        assert!(guesses(&[1, 2, 3]).is_empty() && guesses(&[1]).is_empty());
    }
}
