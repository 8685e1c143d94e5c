//! How a model writes a rubric: a line such as `+3: The answer names the dose.` for each criterion, or `none`.

use rubrium_actors::{Criterion, Origin, Rubric};

use crate::checks::{Check, Entry};

const EMPTY: &str = "none";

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

impl Format<'_> {
    pub fn parse(&self, output: &str) -> Rubric {
        let lines: Vec<&str> =
            output.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("```")).collect();
        let criteria = match lines.as_slice() {
            [] => None,
            [only] if only.trim_end_matches('.').eq_ignore_ascii_case(EMPTY) => Some(Vec::new()),
            _ => lines.iter().map(|line| self.parse_line(line)).collect(),
        };
        criteria.map_or_else(malformed, |criteria| Rubric { origin: Origin::Proposed, ..Rubric::given(criteria) })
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

    #[test]
    fn only_a_generator_of_checks_makes_checks() {
        assert_eq!(parse("+1: max_words( 5 )", true).criteria[0].check.as_deref(), Some("max_words(5)"));
        assert_eq!(parse("+1: max_words(5)", false).criteria[0].check, None);
    }
}
