//! A conversation, and the part of it that fits the context.

use packwise_text::{Message, Role};

/// The most tokens that are kept free for an answer of no set length.
const MAX_ANSWER_ROOM: usize = 4096;

#[derive(Clone, Default)]
pub(super) struct Transcript {
    pub system: Option<String>,
    /// All the other messages, those that the model no longer sees included.
    pub messages: Vec<Message>,
    /// The first message that the model sees.
    pub start: usize,
}

impl Transcript {
    /// The system prompt, and the messages from `start` on.
    pub fn messages_from(&self, start: usize) -> Vec<Message> {
        let system = self.system.iter().map(|text| Message::new(Role::System, text));
        system.chain(self.messages[start..].iter().cloned()).collect()
    }

    /// Where the prompt should start so that the answer has room. `tokens` counts the prompt from a given message.
    ///
    /// Dropping a turn makes the whole prompt new to the KV cache, so it then frees another quarter of the context.
    pub fn fitting_start(&self, context: usize, max_tokens: Option<usize>, tokens: impl Fn(usize) -> usize) -> usize {
        let room = max_tokens.map_or((context / 4).min(MAX_ANSWER_ROOM), |most| most.min(context / 2));
        if tokens(self.start) <= context - room {
            return self.start;
        }
        let later = self.start + 1..self.messages.len();
        let turns: Vec<usize> = later.filter(|&index| self.messages[index].role == Role::User).collect();
        let first_within = |limit: usize| turns.partition_point(|&start| tokens(start) > limit);
        // That quarter is not worth the turn just before the question.
        let ample = first_within(context - room - context / 4).min(turns.len().saturating_sub(2));
        turns.get(ample.max(first_within(context - room))).or(turns.last()).copied().unwrap_or(self.start)
    }

    /// The number of questions before the message `start`.
    pub fn turns_before(&self, start: usize) -> usize {
        self.messages[..start].iter().filter(|message| message.role == Role::User).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a context of 100, and messages of these lengths that alternate between the user and the model.
    fn start(lengths: &[usize], max_tokens: Option<usize>) -> usize {
        let message = |index: usize| Message::new([Role::User, Role::Assistant][index % 2], "");
        let transcript = Transcript { messages: (0..lengths.len()).map(message).collect(), ..Transcript::default() };
        transcript.fitting_start(100, max_tokens, |start| lengths[start..].iter().sum())
    }

    #[test]
    fn whole_turns_are_dropped_until_the_answer_has_room() {
        assert_eq!(start(&[10; 7], None), 0);
        assert_eq!(start(&[10; 9], None), 4);
        assert_eq!(start(&[10; 9], Some(10)), 0);
        assert_eq!(start(&[10; 7], Some(1000)), 4);
        assert_eq!(start(&[10, 10, 30, 30, 10], None), 2);
        assert_eq!(start(&[10, 10, 90], None), 2);
        assert_eq!(start(&[200], None), 0);
    }
}
