//! Whether a served model thinks before it answers, which only its replies can tell.

use std::{cell::Cell, sync::Once};

use rubrium_actors::split_thinking;

use super::reply::{Finish, Reply};

/// What a default limit on the output grows by for a model that thinks.
pub const ROOM: usize = 16_384;

#[derive(Default)]
struct Habit {
    thinks: Cell<bool>,
    /// Its template writes `<think>`, and the server leaves the rest in the content.
    is_opened: Cell<bool>,
}

/// For each value of `sampling.thinking`.
pub struct Habits {
    unsaid: Habit,
    off: Habit,
    on: Habit,
    warning: Once,
}

impl Habits {
    pub fn new() -> Self {
        let on = Habit { thinks: true.into(), is_opened: true.into() };
        Self { unsaid: Habit::default(), off: Habit::default(), on, warning: Once::new() }
    }

    fn under(&self, thinking: Option<bool>) -> &Habit {
        thinking.map_or(&self.unsaid, |is_on| if is_on { &self.on } else { &self.off })
    }

    pub fn thinks(&self, thinking: Option<bool>) -> bool {
        self.under(thinking).thinks.get()
    }

    /// For a model that writes on and on where a word would do, as one does that has not closed its thinking yet.
    pub fn suspect_open_thinking(&self) {
        self.unsaid.thinks.set(true);
        self.unsaid.is_opened.set(true);
    }

    /// Moves any thinking out of the reply's content, and remembers what it has seen.
    pub fn set_apart(&self, reply: &mut Reply, thinking: Option<bool>) {
        let (habit, is_cut) = (self.under(thinking), reply.finish == Finish::Cut);
        let is_parsed = !reply.reasoning.is_empty() || reply.reasoning_tokens > 0;
        let (inline, answer) = split_thinking(&reply.content, is_cut && !is_parsed && habit.is_opened.get());
        if reply.content.contains("</think>") && !reply.content.contains("<think>") {
            habit.is_opened.set(true);
        }
        // Some servers hide the thinking altogether.
        if is_parsed || !inline.is_empty() || (is_cut && answer.is_empty()) {
            habit.thinks.set(true);
        }
        let thought = if inline.is_empty() { reply.reasoning.trim() } else { inline };
        (reply.reasoning, reply.content) = (thought.into(), answer.into());
    }

    pub fn warn_of_no_answer(&self, model: &str, tokens: usize) {
        self.warning.call_once(|| {
            eprintln!(
                "warning: `{model}` was cut off after {tokens} tokens of thinking, and so gave no answer; \
                 raise `sampling.max_tokens`, or set `sampling.thinking = false`"
            );
        });
    }
}
