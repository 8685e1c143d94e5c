//! Words and sentences as the reference checker's NLTK finds them, but without its trained tables.

/// Those that NLTK's English model knows, of the commonest. It doesn't know "e.g.", "i.e." or "etc.".
const ABBREVIATIONS: &[&str] = &[
    "mr", "mrs", "ms", "dr", "prof", "sr", "jr", "st", "vs", "inc", "corp", "co", "ltd", "bros", "gen", "col", "lt",
    "maj", "sen", "rep", "ave", "ft", "u.s", "u.k", "u.n", "u.s.a", "a.m", "p.m", "d.c", "l.a", "n.y", "ph.d", "jan",
    "feb", "aug", "sep", "sept", "oct", "nov", "dec",
];

/// Words that show a new sentence to have begun, even after an abbreviation.
const OPENERS: &[&str] = &[
    "The",
    "This",
    "These",
    "There",
    "It",
    "He",
    "They",
    "I",
    "In",
    "But",
    "Yet",
    "However",
    "Although",
    "Though",
    "While",
    "When",
    "If",
    "Since",
    "So",
    "Thus",
    "Instead",
    "Meanwhile",
    "Moreover",
    "Despite",
    "Both",
    "Many",
    "Most",
    "Some",
    "Even",
];

/// Marks that end a word with no space before them.
const BREAKS: [char; 14] = ['(', ')', '[', ']', '{', '}', '"', '\'', ';', ':', '*', '@', '?', '!'];

/// Python's `\w`, which unlike Rust's leaves out combining marks.
fn word_pattern() -> &'static regex::Regex {
    pattern!(r"[\p{L}\p{N}_]+")
}

pub(super) fn words(text: &str) -> usize {
    word_pattern().find_iter(text).count()
}

/// Whether `word` occurs with the edge of a word at each end.
pub(super) fn has_word(text: &str, word: &str) -> bool {
    let is_inside = |c: Option<char>| c.is_some_and(|c| word_pattern().is_match(c.encode_utf8(&mut [0; 4])));
    let is_edge = |at: usize| is_inside(text[..at].chars().next_back()) != is_inside(text[at..].chars().next());
    text.match_indices(word).any(|(at, _)| is_edge(at) && is_edge(at + word.len()))
}

pub(super) fn is_in_capitals(text: &str) -> bool {
    text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)
}

/// Hyphens and slashes join words, and a contraction is two: "DON'T" is "DO" and "N'T".
pub(super) fn capital_words(text: &str) -> usize {
    let gaps = pattern!(r#"[\s;@#$%&?!*()\[\]{}<>"`«»“”‘’„:,]|--|\.\.+|''"#);
    let contraction = pattern!(
        r"^(?:(.*[^'])('[sSmMdD]|'ll|'LL|'re|'RE|'ve|'VE|n't|N'T)|(?i:(can)(not)|(gon|wan)(na)|(got)(ta)|(gim|lem)(me)))[.']*$"
    );
    let count = |word: &str| match contraction.captures(word) {
        Some(parts) => parts.iter().skip(1).flatten().filter(|part| is_in_capitals(part.as_str())).count(),
        None => is_in_capitals(word).into(),
    };
    gaps.split(text).filter(|word| word.contains(char::is_uppercase)).map(count).sum()
}

pub(super) fn sentences(text: &str) -> usize {
    let mut chunks = text.split_whitespace().peekable();
    let (mut count, mut is_open) = (0, false);
    while let Some(chunk) = chunks.next() {
        is_open = true;
        let next = chunks.peek().copied();
        // Only the last mark that something follows can end a sentence.
        let mut marks = chunk.rmatch_indices(['.', '?', '!']).map(|(at, _)| chunk.split_at(at + 1));
        let last = marks.find(|(_, rest)| rest.starts_with(BREAKS) || rest.is_empty() && next.is_some());
        if let Some((end, rest)) = last
            && ends_sentence(end, if rest.is_empty() { next.unwrap_or_default() } else { rest })
        {
            count += 1;
            is_open = !rest.trim_start_matches(['"', '\'', ')', ']', '}']).is_empty();
        }
    }
    count + usize::from(is_open)
}

/// `end` runs from a space to a mark, and `next` from there to the next space.
fn ends_sentence(end: &str, next: &str) -> bool {
    if end.contains(['?', '!']) {
        return true;
    }
    let word = end.rsplit(BREAKS).next().unwrap_or_default().trim_start_matches(['#', '&', '`', '-', ',']);
    let word = word.strip_suffix('.').unwrap_or(word).to_lowercase();
    let is_opener = OPENERS.contains(&next.split(BREAKS).next().unwrap_or_default().trim_end_matches([',', '.']));
    let carries_on = next.starts_with(|c: char| c.is_lowercase() || ";:,.!?".contains(c));
    if word.ends_with('.') || ABBREVIATIONS.contains(&word.rsplit('-').next().unwrap_or_default()) {
        is_opener
    } else if word.chars().count() == 1 && word.starts_with(char::is_alphabetic) {
        is_opener || !carries_on && !next.starts_with(char::is_uppercase)
    } else {
        !(carries_on && pattern!(r"^[.,]?\d[\d,.-]*$").is_match(&word))
    }
}
