//! Prompt lookup (n-gram) drafting: text that occurred earlier is likely to continue as it did then.

use super::DraftToken;

/// Matches are compared up to this length.
const MAX_MATCH: usize = 32;
/// The match length that gets a confidence of one half. The job's acceptance rates then correct that.
const HALF_CONFIDENCE_MATCH: f32 = 2.5;

/// Finds the longest suffix of `tokens` that also occurs earlier, and yields what followed its latest occurrence.
///
/// One scan of the tokens takes far less time than attending to them does, so there is no index to keep.
pub(super) fn continuation(tokens: &[u32]) -> impl Iterator<Item = DraftToken> {
    let (mut length, mut next) = (0, 0);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(MAX_MATCH);
        let common = pairs.take_while(|(earlier, latest)| earlier == latest).count();
        if common > length {
            (length, next) = (common, end);
        }
        if length == MAX_MATCH {
            break;
        }
    }
    // A continuation that reaches the end of the text repeats.
    let following = if length > 0 { &tokens[next..] } else { &[] };
    following.iter().cycle().zip(length..).map(|(&token, length)| {
        let length = length.min(MAX_MATCH) as f32;
        DraftToken { token, confidence: length / (length + HALF_CONFIDENCE_MATCH) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let drafts = |tokens: &[u32]| continuation(tokens).take(4).map(|draft| draft.token).collect::<Vec<_>>();
        assert_eq!(drafts(&[1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2]), [3, 4, 5, 6]);
        assert_eq!(drafts(&[2, 3, 3, 2, 4, 5, 6, 7, 2]), [4, 5, 6, 7]);
        assert_eq!(drafts(&[9, 1, 2, 1]), [2, 1, 2, 1]);
        assert!(drafts(&[1, 2, 3]).is_empty() && drafts(&[1]).is_empty());
    }
}
