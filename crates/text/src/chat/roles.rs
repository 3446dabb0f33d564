//! Works around templates that reject or drop some sequences of roles, so that no message is lost.

use crate::message::{Message, Role, append_paragraph};

/// Which sequences of roles a template renders in full.
#[derive(Clone, Copy)]
pub(super) struct RoleSupport {
    leading_system: bool,
    later_system: bool,
    repeated_roles: bool,
}

impl RoleSupport {
    /// `renders_all` says whether the template renders every message of a conversation with these roles.
    pub fn probe(renders_all: impl Fn(&[&str]) -> bool) -> Self {
        Self {
            leading_system: renders_all(&["system", "user"]),
            later_system: renders_all(&["system", "user", "assistant", "system", "user"]),
            repeated_roles: renders_all(&["user", "user"]),
        }
    }

    /// Turns unsupported system messages into user messages, and merges neighbours that may not share a role.
    pub fn adapt(self, messages: Vec<Message>) -> Vec<Message> {
        let mut adapted: Vec<Message> = Vec::new();
        for mut message in messages {
            let is_leading = adapted.iter().all(|earlier| earlier.role == Role::System);
            let allows_system = if is_leading { self.leading_system } else { self.later_system };
            // Moving a late system message to the top would change the whole prompt, and so defeat the prefix cache.
            if message.role == Role::System && !allows_system {
                message.role = Role::User;
            }
            let must_merge = message.role == Role::System || (!self.repeated_roles && message.role != Role::Tool);
            match adapted.last_mut() {
                Some(last) if must_merge && last.role == message.role && last.tool_calls.is_empty() => {
                    append_paragraph(&mut last.content, &message.content);
                    last.tool_calls = message.tool_calls;
                }
                _ => adapted.push(message),
            }
        }
        adapted
    }
}
