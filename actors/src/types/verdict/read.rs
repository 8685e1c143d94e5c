//! Reads a judge's reply. Every verdict in it is found, and they must all agree: taking the first or the last would
//! let an answer forge its own.

use std::{fmt, sync::LazyLock};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Value as Json, value::RawValue};

use super::{Form, Levels, Verdict};
use crate::types::split_thinking;

const VERDICT_KEYS: [&str; 6] = ["verdict", "verdicts", "criteria_met", "met", "score", "rating"];
const REASON_KEYS: [&str; 3] = ["reasoning", "reason", "explanation"];
const DECORATION: &[char] = &[' ', '\t', '\r', '\n', '*', '_', '`', '"', '\'', '#', '[', ']', '<', '>'];

static MARKER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?i)\b(?:verdict|score|rating)[*_"' ]*(?::|=| is\b:?)"#).expect("valid"));
static NUMBERED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?m)^[ \t*-]*([0-9]{1,6})[*]*[.):]").expect("valid"));
static LIST_KEY: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#""verdicts"\s*:\s*"#).expect("valid"));
static SECOND_THOUGHTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?im)(?:^|[.,;!…—–-]|\bbut)\s*(?:wait|hold on|scratch that|correction)\s*(?:[.,:!…—–]|- |$)")
        .expect("valid")
});

/// One place where the reply gives its verdicts.
struct Statement<'a> {
    levels: Vec<usize>,
    /// Absent for a level's bare name, which any text may hold.
    words: Option<&'a str>,
}

impl Form {
    /// `shown` is the text that the judge was shown. A verdict that the reply only quotes from it is not the judge's.
    pub fn read(&self, reply: &str, shown: &str) -> Result<Verdict> {
        let reply = split_thinking(reply, false).1.trim();
        let (objects, prose) = split_objects(reply);
        let mut statements = Vec::new();
        let mut reason = None;
        for (words, Pairs(pairs)) in objects {
            for (key, value) in pairs {
                if VERDICT_KEYS.contains(&key.to_lowercase().as_str()) {
                    statements.push(Statement { levels: self.levels_in_json(value)?, words: Some(words) });
                } else if REASON_KEYS.contains(&key.as_str()) {
                    reason = serde_json::from_str(value.get()).ok();
                }
            }
        }
        match self.items {
            Some(_) => statements.extend(self.lists_after_key(reply)?.into_iter().chain(self.list_in_prose(&prose)?)),
            None => statements.extend(self.levels.statements_in_prose(&prose, reply.starts_with(prose.trim_end()))?),
        }

        let levels = statements.first().context("it holds no verdict")?.levels.clone();
        ensure!(statements.iter().all(|other| other.levels == levels), "it holds conflicting verdicts");
        // An object that repeats its key is looked for once.
        statements.dedup_by_key(|statement| statement.words.map(str::as_ptr));
        let whole = reply.trim_start_matches("```json").trim_matches(DECORATION).trim_end_matches('.');
        let is_quoted = |words: &str| words.trim_matches(DECORATION) != whole && shown.contains(words);
        ensure!(!statements.iter().all(|one| one.words.is_some_and(is_quoted)), "its only verdict is a quotation");

        let says_more = prose.split_whitespace().count() > 3 * levels.len();
        Ok(Verdict {
            p: Vec::new(),
            values: levels.iter().map(|&level| self.levels.value(level)).collect(),
            reason: reason.unwrap_or_else(|| if says_more { prose.trim().into() } else { String::new() }),
        })
    }

    fn levels_in_json(&self, value: &RawValue) -> Result<Vec<usize>> {
        let level = |value: &RawValue| self.levels.level_in_json(value);
        if self.items.is_none() {
            return Ok(vec![level(value)?]);
        }
        let numbered: Result<Vec<_>> = match serde_json::from_str::<Vec<&RawValue>>(value.get()) {
            Ok(list) => list.into_iter().zip(1..).map(|(value, n)| Ok((n, level(value)?))).collect(),
            Err(_) => {
                let Pairs(pairs) = serde_json::from_str(value.get()).ok().context("its verdicts are not a list")?;
                let number = |key: &str| key.parse().ok().with_context(|| format!("`{key}` is no item's number"));
                pairs.into_iter().map(|(key, value)| Ok((number(&key)?, level(value)?))).collect()
            }
        };
        self.in_order(numbered?)
    }

    /// Finds a list even where the reasons beside it are not JSON, as with a raw `\(` or quotation mark in them.
    fn lists_after_key<'a>(&self, reply: &'a str) -> Result<Vec<Statement<'a>>> {
        let lists = LIST_KEY.find_iter(reply).map_while(|key| {
            let list = serde_json::Deserializer::from_str(&reply[key.end()..]).into_iter::<&RawValue>().next()?.ok()?;
            Some((list, &reply[key.start()..key.end() + list.get().len()]))
        });
        lists.map(|(list, words)| Ok(Statement { levels: self.levels_in_json(list)?, words: Some(words) })).collect()
    }

    /// Lines such as `2: No`.
    fn list_in_prose<'a>(&self, prose: &'a str) -> Result<Option<Statement<'a>>> {
        let (mut numbered, mut span) = (Vec::new(), None);
        for found in NUMBERED.captures_iter(prose) {
            let marker = found.get_match();
            let line = prose[marker.end()..].lines().next().unwrap_or_default();
            if let Some((level, length)) = self.levels.opening(line)? {
                self.levels.check_stands(level, &line[length..])?;
                numbered.push((found[1].parse()?, level));
                span.get_or_insert(marker.range()).end = marker.end() + length;
            }
        }
        span.map(|span| Ok(Statement { levels: self.in_order(numbered)?, words: Some(&prose[span]) })).transpose()
    }

    fn in_order(&self, numbered: Vec<(usize, usize)>) -> Result<Vec<usize>> {
        let mut levels = vec![None; self.items.unwrap_or(1)];
        let items = levels.len();
        for (n, level) in numbered {
            let slot = levels.get_mut(n.wrapping_sub(1)).with_context(|| format!("it judges item {n} of {items}"))?;
            ensure!(slot.replace(level).is_none(), "it judges item {n} twice");
        }
        levels.into_iter().zip(1..).map(|(level, n)| level.with_context(|| format!("it misses item {n}"))).collect()
    }
}

impl Levels {
    fn level_in_json(&self, value: &RawValue) -> Result<usize> {
        let name = match serde_json::from_str(value.get())? {
            Json::Bool(yes) => (if yes { "Yes" } else { "No" }).into(),
            Json::String(name) => name,
            other => other.as_f64().map_or(other.to_string(), |number| number.to_string()),
        };
        let level = self.names().iter().position(|level| level.eq_ignore_ascii_case(name.trim()));
        level.with_context(|| format!("`{name}` is none of {}", self.names().join(", ")))
    }

    /// A level that opens the reply, stands on a line alone, or follows a word such as `Verdict:`.
    fn statements_in_prose<'a>(&self, prose: &'a str, opens_reply: bool) -> Result<Vec<Statement<'a>>> {
        // The second is where the last of them ends.
        let (mut statements, mut end) = (Vec::new(), 0);
        let lines = prose.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("```"));
        for (n, line) in lines.enumerate() {
            let rest = |length: usize| line[length..].trim_start_matches(DECORATION);
            let Ok(Some((level, length))) = self.opening(line) else { continue };
            let is_alone = rest(length).trim_start_matches(['.', '!']).trim_matches(DECORATION).is_empty();
            let numbers_a_list = line[..length].ends_with(char::is_numeric) && rest(length).starts_with(['.', ')']);
            if is_alone || (n == 0 && opens_reply && !numbers_a_list) {
                statements.push(Statement { levels: vec![level], words: None });
                end = line.as_ptr().addr() - prose.as_ptr().addr() + length;
            }
        }
        for marker in MARKER.find_iter(prose) {
            if let Some((level, length)) = self.opening(&prose[marker.end()..])? {
                let words = &prose[marker.start()..marker.end() + length];
                statements.push(Statement { levels: vec![level], words: Some(words) });
                end = end.max(marker.end() + length);
            }
        }
        if let Some(first) = statements.first().filter(|first| statements.iter().all(|one| one.levels == first.levels))
        {
            self.check_stands(first.levels[0], &prose[end..])?;
        }
        Ok(statements)
    }

    /// Fails if what the judge says `after` a level takes it back, as in "No, wait" or "Yes. Well, no."
    fn check_stands(&self, level: usize, after: &str) -> Result<()> {
        let ends_clause = |start: usize, name: &String| {
            let Some((word, rest)) = after[start..].split_at_checked(name.len()) else { return false };
            if !word.eq_ignore_ascii_case(name) {
                return false;
            }
            let mut next = rest.trim_start_matches([' ', '*']).chars();
            match next.next() {
                // "2." at the start of a line numbers a list.
                Some('.') if word.starts_with(char::is_numeric) && after[..start].ends_with('\n') => false,
                Some('.' | '!') => !next.next().is_some_and(char::is_numeric),
                Some(',' | ';') => !word.starts_with(char::is_numeric),
                other => other.is_none_or(char::is_control),
            }
        };
        let mut starts = after.match_indices([' ', '\n', '*', '…', '—']).map(|(at, gap)| at + gap.len());
        let others = || self.names().iter().enumerate().filter(|(other, _)| *other != level);
        let names_another = starts.any(|start| others().any(|(_, name)| ends_clause(start, name)));
        ensure!(!names_another && !SECOND_THOUGHTS.is_match(after), "it holds conflicting verdicts");
        Ok(())
    }

    /// The level that `text` opens with, and where it ends. "No doubt" and "Yes/No" open with none.
    fn opening(&self, text: &str) -> Result<Option<(usize, usize)>> {
        let bare = text.trim_start_matches(DECORATION);
        let top = &self.names()[self.names().len() - 1];
        let ends_there = |(level, name): (usize, &String)| {
            let rest = bare.get(name.len()..).filter(|_| bare[..name.len()].eq_ignore_ascii_case(name))?;
            let out_of = ["/", " / ", " out of "].iter().find_map(|over| rest.strip_prefix(over)?.strip_prefix(top));
            let rest = out_of.filter(|_| name.ends_with(char::is_numeric)).unwrap_or(rest);
            let mut next = rest.trim_start_matches(' ').chars();
            let goes_on = match next.next() {
                Some('.' | ',' | '-' | '–') => next.next().is_some_and(char::is_numeric),
                Some(c) => c.is_alphanumeric() || "/?%".contains(c),
                None => false,
            };
            (!goes_on).then_some((level, text.len() - rest.len()))
        };
        let found = self.names().iter().enumerate().filter_map(ends_there).max_by_key(|&(_, length)| length);
        if found.is_none() && top.starts_with(char::is_numeric) && bare.starts_with(char::is_numeric) {
            let number = bare.split_whitespace().next().unwrap_or_default();
            bail!("`{number}` is none of {}", self.names().join(", "));
        }
        Ok(found)
    }
}

/// A JSON object's entries, with any repeated key kept.
struct Pairs<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Pairs<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Entries;
        impl<'de> de::Visitor<'de> for Entries {
            type Value = Pairs<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<Pairs<'de>, M::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Pairs)
            }
        }
        deserializer.deserialize_map(Entries)
    }
}

/// The JSON objects in a text, and all that lies outside them.
fn split_objects(mut text: &str) -> (Vec<(&str, Pairs<'_>)>, String) {
    let (mut objects, mut prose) = (Vec::new(), String::new());
    while let Some(start) = text.find('{') {
        prose += &text[..start];
        text = &text[start..];
        let mut stream = serde_json::Deserializer::from_str(text).into_iter();
        let length = match stream.next().expect("the text is not blank") {
            Ok(pairs) => {
                objects.push((&text[..stream.byte_offset()], pairs));
                prose.push('\n');
                stream.byte_offset()
            }
            // Going on from where it failed keeps the work linear.
            Err(error) => {
                let lines_before: usize = text.split_inclusive('\n').take(error.line() - 1).map(str::len).sum();
                let mut length = (lines_before + error.column()).saturating_sub(1).clamp(1, text.len());
                while !text.is_char_boundary(length) {
                    length += 1;
                }
                prose += &text[..length];
                length
            }
        };
        text = &text[length..];
    }
    (objects, prose + text)
}
