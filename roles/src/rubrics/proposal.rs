//! How a model writes a rubric: a line such as `+3: The answer names the dose.` for each criterion, or `none`.

use std::sync::LazyLock;

use regex::Regex;
use rubrium_actors::{Criterion, Origin, Rejected, Rubric};

use crate::checks::{Check, Entry};

const EMPTY: &str = "none";

/// Markdown's marks of a list item, a heading or a quotation. `-2: ...` has none.
static MARKS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:(?:[-+*•–>]|#+|\d+[.)])\s+)*"));
/// A line that opens with a weight: the weight, any tags and the text, with the emphasis before each.
static DRESSED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^([*_`]*)[(\[]?([-+−–—]?\d+(?:[.,]\d+)?)[)\]]?([*_`\s]*)(\[[^\]]*\]|)([*_`\s]*)(?::|\s[-–—]\s)(.*)$")
});
/// A signed weight where a writer might put one: before a colon, in brackets, or at either end of the line.
static WEIGHT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\W*[-+−–]\d|[\s(\[*][-+−–]\d+[*\s]*(?:[:)\]|]|$)"));

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// What a line may hold.
pub struct Format<'a> {
    /// If there are any, each line's text is a call into the catalogue.
    pub checks: Vec<&'static Entry>,
    /// The lowest and the highest weight. 0 is never one.
    pub weights: [i8; 2],
    /// A line has one tag from each of these sets, as in `+3 [safety, essential]: ...`.
    pub tags: &'a [Vec<String>],
}

pub fn malformed() -> Rubric {
    Rubric { origin: Origin::Malformed, ..Rubric::default() }
}

fn lines(output: &str) -> Vec<&str> {
    output.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("```")).collect()
}

fn says_none(line: &str) -> bool {
    line.trim_end_matches('.').eq_ignore_ascii_case(EMPTY)
}

/// A line that opens with a weight, without its Markdown.
fn undress(line: &str) -> Option<String> {
    let (_, [opening, weight, before, tags, after, text]) = DRESSED.captures(line)?.extract();
    // Emphasis that is still open at the colon closes just after it, or else later in the line.
    let is_open = before.trim().is_empty() && after.trim().is_empty();
    let closing: String = opening.chars().rev().filter(|_| is_open).collect();
    Some(format!("{} {tags}: {}", weight.replace(['−', '–', '—'], "-"), text.replacen(&closing, "", 1)))
}

impl Format<'_> {
    /// For a writer that is trained: every line must be right.
    pub fn parse(&self, output: &str) -> Rubric {
        let lines = lines(output);
        let criteria = match lines.as_slice() {
            [] => None,
            [only] if says_none(only) => Some(Vec::new()),
            _ => lines.iter().map(|line| self.parse_line(line)).collect(),
        };
        criteria.map_or_else(malformed, |criteria| Rubric { origin: Origin::Proposed, ..Rubric::given(criteria) })
    }

    /// For a frozen writer: prose and Markdown do no harm. A line that has a weight but can't be read is rejected.
    pub fn salvage(&self, output: &str) -> Rubric {
        let (lines, mut rubric) = (lines(output), Rubric { origin: Origin::Proposed, ..Rubric::default() });
        for line in &lines {
            let bare = MARKS.replace(line, "");
            let plain = undress(&bare);
            match plain.as_deref().and_then(|plain| self.parse_line(plain)) {
                Some(criterion) => rubric.criteria.push(criterion),
                None if plain.is_some() || WEIGHT.is_match(&bare) => rubric.rejected.push(Rejected {
                    criterion: Criterion::new(*line, 0.0),
                    reason: "it is not a signed weight in range, any tags, a colon and a criterion".into(),
                }),
                None => {}
            }
        }
        let is_none = rubric.rejected.is_empty() && lines.iter().any(|line| says_none(line.trim_matches(['*', '`'])));
        if rubric.criteria.is_empty() && !is_none { malformed() } else { rubric }
    }

    fn allowed_weights(&self) -> impl Iterator<Item = i8> {
        (self.weights[0]..=self.weights[1]).filter(|&weight| weight != 0)
    }

    fn parse_line(&self, line: &str) -> Option<Criterion> {
        let (head, text) = line.split_once(':')?;
        let (weight, tags) = match head.split_once('[') {
            Some((weight, tags)) => (weight, tags.trim_end().strip_suffix(']')?.split(',').map(str::trim).collect()),
            None => (head, Vec::new()),
        };
        // The sign is required, or a numbered list would pass for weights.
        let weight: i8 = weight.trim_end().parse().ok().filter(|_| weight.starts_with(['+', '-']))?;
        let text = text.trim();
        if text.is_empty() || !self.allowed_weights().any(|allowed| allowed == weight) || tags.len() != self.tags.len()
        {
            return None;
        }
        let chosen = |set: &Vec<String>| {
            set.iter().find(|known| tags.iter().any(|tag| tag.eq_ignore_ascii_case(known))).cloned()
        };
        let tags = self.tags.iter().map(chosen).collect::<Option<_>>()?;
        let written = Criterion::new(text, weight.into());
        let criterion = match (!self.checks.is_empty()).then(|| text.parse::<Check>()) {
            None => written,
            Some(Ok(check)) => check.criterion(weight.into()),
            // A bad call is one invalid criterion, not a malformed rubric. The verifier says what is wrong with it.
            Some(Err(_)) => Criterion { check: Some(text.into()), ..written },
        };
        Some(Criterion { tags, ..criterion })
    }

    /// A grammar of well-formed rubrics.
    pub fn grammar(&self, most_criteria: usize, may_be_empty: bool) -> String {
        let either =
            |choices: Vec<String>| choices.iter().map(|choice| format!("{choice:?}")).collect::<Vec<_>>().join(" | ");
        let calls: Vec<String> =
            self.checks.iter().map(|entry| format!("\"{}\"", entry.call("\" NUMBER \"", "\" TEXT \""))).collect();
        let criterion = if calls.is_empty() { r"/\p{L}[^\n\r]{0,199}/".into() } else { calls.join(" | ") };
        let weight = either(self.allowed_weights().map(|weight| format!("{weight:+}")).collect());
        let sets: Vec<String> = self.tags.iter().map(|set| format!("({})", either(set.clone()))).collect();
        let tags = if sets.is_empty() { String::new() } else { format!(r#"" [" {} "]""#, sets.join(r#" ", " "#)) };
        let more = if most_criteria > 1 { format!(r#"("\n" LINE){{0,{}}}"#, most_criteria - 1) } else { String::new() };
        let empty = if may_be_empty { format!("\"{EMPTY}\" | ") } else { String::new() };
        format!(
            r#"start: RUBRIC
RUBRIC: {empty}LINE {more}
LINE: ({weight}) {tags} ": " CRITERION
CRITERION: {criterion}
NUMBER: /[1-9][0-9]{{0,3}}/
TEXT: /"[A-Za-z0-9.,!?'-][A-Za-z0-9 .,!?'-]{{0,29}}"/
"#
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(output: &str, as_checks: bool) -> Rubric {
        let checks = as_checks.then(|| crate::checks::find("max_words").unwrap()).into_iter().collect();
        Format { checks, weights: [-10, 10], tags: &[] }.parse(output)
    }

    #[test]
    fn a_line_has_one_tag_of_each_set_and_a_weight_in_range() {
        let tags = [vec!["style".into(), "safety".into()], vec!["essential".into(), "optional".into()]];
        let format = Format { checks: Vec::new(), weights: [1, 5], tags: &tags };
        assert_eq!(format.parse("+5 [Essential, safety]: Warns.").criteria[0].tags, ["safety", "essential"]);
        for head in ["+6 [style, optional]", "-1 [style, optional]", "+1", "+1 [style]", "+1 [style, safety]"] {
            assert_eq!(format.parse(&format!("{head}: Warns.")).origin, Origin::Malformed, "{head}");
        }
    }

    #[test]
    fn lines_become_criteria() {
        let rubric = parse("```\r\n+3: Names the dose: 5 mg.\r\n\r\n-10 : Invents a study.\r\n```", false);
        assert_eq!(rubric.origin, Origin::Proposed);
        assert_eq!(
            rubric.criteria,
            [Criterion::new("Names the dose: 5 mg.", 3.0), Criterion::new("Invents a study.", -10.0)]
        );
    }

    #[test]
    fn an_empty_list_is_well_formed_but_silence_is_not() {
        assert_eq!((parse("None.", false).origin, parse("none", false).criteria.len()), (Origin::Proposed, 0));
        for output in
            ["", "Sure!\n+1: Fine.", "+0: Fine.", "+11: Fine.", "+1.5: Fine.", "1: Fine.", "+1:", "none\n+1: A"]
        {
            assert_eq!(parse(output, false).origin, Origin::Malformed, "{output:?}");
        }
    }

    fn salvage(output: &str) -> Rubric {
        Format { checks: Vec::new(), weights: [-10, 10], tags: &[] }.salvage(output)
    }

    #[test]
    fn a_frozen_writers_rubric_survives_prose_and_markdown() {
        let forms = [
            "Sure! Here are 2 criteria:\n\n+5: Uses a*b: once.\n-2: Errs.\n\nI hope that helps - ask for more.",
            "### Rubric\n- +5: Uses a*b: once.\n- -2: Errs.\n---",
            "* **+5**: Uses a*b: once.\n* **−2:** Errs.",
            "1. **+5: Uses a*b: once.**\n2) `-2`: Errs.",
            "• (+5): Uses a*b: once.\n  [–2] - Errs.",
            "> __+5__ — Uses a*b: once.\n- **-2: Errs**.",
        ];
        for output in forms {
            let Rubric { criteria, rejected, .. } = salvage(output);
            assert_eq!(criteria, [Criterion::new("Uses a*b: once.", 5.0), Criterion::new("Errs.", -2.0)], "{output}");
            assert!(rejected.is_empty() && parse(output, false).origin == Origin::Malformed, "{output}");
        }
        let tags = [vec!["must_have".into()]];
        let format = Format { checks: Vec::new(), weights: [1, 5], tags: &tags };
        for line in ["- **+5 [must_have]**: A", "**+5** [must_have]: A", "**+5 [must_have]:** A"] {
            let expected = Criterion { tags: tags[0].clone(), ..Criterion::new("A", 5.0) };
            assert_eq!(format.salvage(line).criteria, [expected], "{line}");
        }
    }

    #[test]
    fn a_frozen_writers_doubtful_line_is_rejected_and_never_guessed_at() {
        for line in ["- 5: A", "+11: A", "+1.5: A", "+0: A", "+3:", "- It rhymes (+3)", "+3 It rhymes", "Rhyme: -3"] {
            let rubric = salvage(&format!("+1: Fine.\n{line}"));
            assert_eq!((rubric.criteria.len(), rubric.rejected[0].criterion.text.as_str()), (1, line));
        }
        assert_eq!(salvage("They miss nothing.\n**None**").origin, Origin::Proposed);
        for output in ["", "I can't help with that.", "+11: A", "none\n+11: A"] {
            assert_eq!(salvage(output).origin, Origin::Malformed, "{output}");
        }
    }

    #[test]
    fn only_a_generator_of_checks_makes_checks() {
        assert_eq!(parse("+1: max_words( 5 )", true).criteria[0].check.as_deref(), Some("max_words(5)"));
        assert_eq!(parse("+1: max_words(5)", false).criteria[0].check, None);
    }
}
