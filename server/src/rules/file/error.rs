//! What is wrong with a rules file, and where.

use std::fmt::{self, Write};

/// The most of a file's own text that a message repeats.
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct RulesError {
    pub file: String,
    pub line: Option<u64>,
    pub message: String,
}

impl RulesError {
    pub(super) fn in_file(file: impl ToString, message: impl ToString) -> Self {
        Self { file: file.to_string(), line: None, message: message.to_string() }
    }
}

/// Control characters are escaped, so that a file cannot write to the terminal or forge a log line.
impl fmt::Display for RulesError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let message = self.message.chars().take(MAX_MESSAGE_CHARS);
        self.file.chars().chain(line.chars()).chain(": ".chars()).chain(message).try_for_each(|character| {
            if character.is_control() { write!(f, "{}", character.escape_default()) } else { f.write_char(character) }
        })
    }
}

/// A mistake whose file is known to the caller.
pub(super) struct Mistake {
    pub line: u64,
    pub message: String,
}

impl Mistake {
    pub fn in_file(self, file: &str) -> RulesError {
        RulesError { file: file.to_owned(), line: (self.line > 0).then_some(self.line), message: self.message }
    }
}

/// Names the choice that `word` is a slip for, or else all of them.
pub(super) fn suggest(word: &str, choices: &[&str]) -> String {
    let word: String = word.chars().take(40).flat_map(char::to_lowercase).collect();
    let distance = |choice: &&&str| strsim::damerau_levenshtein(&word, choice);
    match choices.iter().min_by_key(distance).filter(|choice| distance(choice) <= choice.len().div_ceil(4)) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => format!("use one of: {}", choices.join(", ")),
    }
}
