//! How a model writes a rubric: a line such as `+3: The answer names the dose.` for each criterion, or `none`.

use rubrium_actors::{Criterion, Origin, Rubric};

use crate::checks::{Check, Entry};

const EMPTY: &str = "none";

/// With `as_checks`, each line's text is a call into the catalogue.
pub fn parse(output: &str, as_checks: bool) -> Rubric {
    let lines: Vec<&str> =
        output.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("```")).collect();
    let criteria = match lines.as_slice() {
        [] => None,
        [only] if only.trim_end_matches('.').eq_ignore_ascii_case(EMPTY) => Some(Vec::new()),
        _ => lines.iter().map(|line| parse_line(line, as_checks)).collect(),
    };
    criteria.map_or_else(malformed, |criteria| Rubric { origin: Origin::Proposed, ..Rubric::given(criteria) })
}

pub fn malformed() -> Rubric {
    Rubric { origin: Origin::Malformed, ..Rubric::default() }
}

fn parse_line(line: &str, as_check: bool) -> Option<Criterion> {
    let (weight, text) = line.split_once(':')?;
    // The sign is required, or a numbered list would pass for weights.
    let weight: i8 = weight.trim_end().parse().ok().filter(|_| weight.starts_with(['+', '-']))?;
    let (weight, text) = (f64::from(weight), text.trim());
    if text.is_empty() || !(1.0..=10.0).contains(&weight.abs()) {
        return None;
    }
    let written = Criterion::new(text, weight);
    Some(match text.parse::<Check>() {
        _ if !as_check => written,
        Ok(check) => check.criterion(weight),
        // A bad call is one invalid criterion, not a malformed rubric. The verifier says what is wrong with it.
        Err(_) => Criterion { check: Some(text.into()), ..written },
    })
}

/// A grammar of well-formed rubrics, whose criteria are calls to `checks` or, if there are none, sentences.
pub fn grammar(checks: &[&Entry], most_criteria: usize) -> String {
    let calls: Vec<String> =
        checks.iter().map(|entry| format!("\"{}\"", entry.call("\" NUMBER \"", "\" TEXT \""))).collect();
    let criterion = if calls.is_empty() { r"/\p{L}[^\n\r]{0,199}/".into() } else { calls.join(" | ") };
    let more = if most_criteria > 1 { format!(r#"("\n" LINE){{0,{}}}"#, most_criteria - 1) } else { String::new() };
    format!(
        r#"start: RUBRIC
RUBRIC: "{EMPTY}" | LINE {more}
LINE: /[+-]([1-9]|10): / CRITERION
CRITERION: {criterion}
NUMBER: /[1-9][0-9]{{0,3}}/
TEXT: /"[A-Za-z0-9.,!?'-][A-Za-z0-9 .,!?'-]{{0,29}}"/
"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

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

    #[test]
    fn only_a_generator_of_checks_makes_checks() {
        assert_eq!(parse("+1: max_words( 5 )", true).criteria[0].check.as_deref(), Some("max_words(5)"));
        assert_eq!(parse("+1: max_words(5)", false).criteria[0].check, None);
    }
}
