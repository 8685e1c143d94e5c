//! A criterion that is a line of text, and the weight that may start it.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use regex::Regex;

use super::field::MINUSES;

fn pattern(source: &str) -> Regex {
    let sign = format!("[{}+＋]", String::from_iter(MINUSES));
    let number = r"[.,]?[0-9](?:[.,]?[0-9])*(?:e[+-]?[0-9]+)?";
    Regex::new(&format!("(?is){}", source.replace("SIGN", &sign).replace("NUMBER", number))).expect("valid")
}

static WEIGHED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^[\s*_(\[]*(SIGN\s*NUMBER)\s*(?:points?|pts?)?[*_)\]]*\s*[:：](?:\*\*)?\s*(.*)"));

/// A line's signed weight as it is written, and the rest.
pub(super) fn split_weight(line: &str) -> Option<(&str, &str)> {
    let found = WEIGHED.captures(line)?;
    Some((found.get(1)?.as_str(), found.get(2)?.as_str()))
}

/// Refuses a line with no weight if it seems to have one in another form, since a fault would become a merit.
pub(super) fn check_unweighed(line: &str) -> Result<()> {
    static AT_START: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\s*_(\[]*SIGNNUMBER"));
    static AT_END: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?:[.!?]\s*[(\[]SIGNNUMBER|[(\[]SIGNNUMBER\s*(?:points?|pts?)|[(\[](?:weight|points)\W+NUMBER)[)\]]\.?\s*$",
        )
    });
    let Some(found) = AT_START.find(line).or_else(|| AT_END.find(line)) else { return Ok(()) };
    bail!(
        "is `{}` a weight? If so, put it first and before a colon, as in `-2: TEXT`; if not, start with `+1: `",
        found.as_str().trim_start_matches(['.', '!', '?']).trim()
    )
}

/// A line without its number or bullet.
pub(super) fn unlisted(line: &str) -> Result<&str> {
    let is_marker = |marker: &str| {
        matches!(marker, "-" | "–" | "*" | "•")
            || marker.strip_suffix(['.', ')']).is_some_and(|n| !n.starts_with('+') && n.parse::<u32>().is_ok())
    };
    let line = line.trim();
    let is_spaced = split_weight(line).is_some_and(|(weight, _)| weight.contains(char::is_whitespace));
    ensure!(!is_spaced, "does {line:?} start with a bullet or a sign? Write a weight with no space, as in `-2: TEXT`");
    Ok(line
        .split_once(char::is_whitespace)
        .filter(|(marker, _)| is_marker(marker))
        .map_or(line, |(_, rest)| rest.trim_start()))
}
