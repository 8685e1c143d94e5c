//! Shows text, which may be a task's or a model's, on a terminal or a pipe.

use std::io::{self, Write};

const CHARACTERS_SHOWN: usize = 200;

/// With no control characters left to act on the terminal.
pub fn inert(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// One short line.
pub fn excerpt(text: &str) -> String {
    let mut shown = inert(&text.trim().chars().take(CHARACTERS_SHOWN).collect::<String>());
    shown.extend(text.trim().chars().nth(CHARACTERS_SHOWN).map(|_| '…'));
    shown
}

/// [`inert`], but with its line breaks.
pub fn inert_lines(text: &str) -> String {
    text.lines().map(inert).collect::<Vec<_>>().join("\n")
}

/// To standard output. Returns whether anyone is still reading, which `head` soon isn't.
pub fn print(text: &str) -> io::Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}
