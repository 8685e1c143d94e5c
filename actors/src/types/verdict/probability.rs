//! A written verdict's probability, from the tokens that the model might have chosen in its place.

use std::sync::LazyLock;

use regex::Regex;

use super::{Form, Levels, Verdict};

/// What comes before a level in JSON. Within the reasons, its quotation marks would be escaped.
static KEY: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"[{,]\s*"(?:verdict|\d+)"\s*:"#).expect("valid"));
const BEFORE_LEVEL: [char; 6] = [' ', '\n', '"', '\'', '*', '`'];

/// A token of a reply, and the likeliest tokens at its place. Each has its log-probability.
#[derive(Clone, Debug)]
pub struct TokenChoice {
    pub chosen: (String, f64),
    pub top: Vec<(String, f64)>,
}

impl Form {
    /// How many of the likeliest tokens to ask for: the levels, and some other spellings. Servers give 20 at most.
    pub fn top_logprobs(&self) -> usize {
        (self.levels.names().len() + 3).min(20)
    }

    /// Fills in `p`, if each level can be found among the tokens. They may begin with thinking that `reply` lacks.
    pub fn weigh(&self, verdict: Verdict, reply: &str, tokens: &[TokenChoice]) -> Verdict {
        let text: String = tokens.iter().map(|token| token.chosen.0.as_str()).collect();
        let mut starts: Vec<usize> = KEY.find_iter(&text).map(|key| key.end()).collect();
        if self.is_bare() && !KEY.is_match(reply) {
            // A token may hold half of a character, so only ASCII is sure to be spelt alike in both.
            let opening = reply.trim().split(|c: char| !c.is_ascii()).next().filter(|opening| !opening.is_empty());
            let start = text.rfind(opening.unwrap_or(reply.trim()));
            starts = Vec::from_iter(start.map(|start| start + self.levels.sole_mention(&verdict, &text[start..])));
        }
        let Some(first) = starts.len().checked_sub(verdict.values.len()) else { return verdict };
        let expected = |(&start, &value): (&usize, &f64)| {
            let start = text.len() - text[start..].trim_start_matches(BEFORE_LEVEL).len();
            self.levels.expectation(self.levels.level(value), tokens, start)
        };
        let p: Option<Vec<f64>> = starts[first..].iter().zip(&verdict.values).map(expected).collect();
        Verdict { p: p.unwrap_or_default(), ..verdict }
    }
}

impl Levels {
    /// Where a reply names its verdict, as in `<reply>No</reply>`, if it does so just once. Otherwise, at its start.
    fn sole_mention(&self, verdict: &Verdict, reply: &str) -> usize {
        let is_letter = |c: Option<char>| c.is_some_and(char::is_alphanumeric);
        let mentions = reply.match_indices(&*self.names()[self.level(verdict.values[0])]).filter(|(at, name)| {
            !is_letter(reply[..*at].chars().next_back()) && !is_letter(reply[at + name.len()..].chars().next())
        });
        if let [(at, _)] = mentions.collect::<Vec<_>>()[..] { at } else { 0 }
    }

    /// Follows the tokens that spell the level `said` from the byte `start`, for as long as they could spell another.
    fn expectation(&self, said: usize, tokens: &[TokenChoice], start: usize) -> Option<f64> {
        let mut end = 0;
        let first = tokens.iter().position(|token| {
            end += token.chosen.0.len();
            end > start
        })?;
        let (mut spelt, mut left, mut mass, mut sum) = (String::new(), 1.0, 0.0, 0.0);
        for TokenChoice { chosen: (chosen, log_prob), top } in &tokens[first..] {
            for (other, log_prob) in top.iter().filter(|(other, _)| other != chosen) {
                // An end token has no text. A `1` beside a 9 is far likelier to begin 10 than to stand alone.
                let other = format!("{spelt}{}", if other.is_empty() { "\n" } else { other });
                if let Some(level) = self.begun_by(&other).into_iter().min_by_key(|level| level.abs_diff(said)) {
                    mass += left * log_prob.exp();
                    sum += left * log_prob.exp() * self.value(level);
                }
            }
            spelt += if chosen.is_empty() { "\n" } else { chosen };
            left *= log_prob.exp();
            match self.begun_by(&spelt) {
                levels if !levels.contains(&said) => return None,
                levels if levels.len() == 1 => break,
                _ => {}
            }
        }
        Some((sum + left * self.value(said)) / (mass + left)).filter(|p| p.is_finite())
    }

    /// The levels that a reply which starts with `text` could be.
    fn begun_by(&self, text: &str) -> Vec<usize> {
        let text = text.trim_start_matches(|c: char| !c.is_alphanumeric()).to_lowercase();
        let fits = |&level: &usize| {
            let name = self.names()[level].to_lowercase();
            name.starts_with(&text)
                || text.strip_prefix(&name).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
        };
        (0..self.names().len()).filter(|level| !text.is_empty() && fits(level)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each place's first token is the chosen one.
    fn p(form: &Form, reply: &str, places: &[&[(&str, f64)]]) -> Vec<f64> {
        let token = |top: &&[(&str, f64)]| {
            let top: Vec<_> = top.iter().map(|(text, p)| (text.to_string(), p.ln())).collect();
            TokenChoice { chosen: top[0].clone(), top }
        };
        let verdict = form.weigh(form.read(reply, "").unwrap(), reply, &Vec::from_iter(places.iter().map(token)));
        verdict.p.iter().map(|p| (p * 1e4).round() / 1e4).collect()
    }

    #[test]
    fn spellings_add_up_and_other_words_count_for_nothing() {
        let top = [("No", 0.4), ("Yes", 0.2), (" yes", 0.1), ("Note", 0.1), ("NO", 0.1), ("**", 0.1)];
        assert_eq!(p(&Form::default(), "No.", &[&top, &[(".", 0.1)]]), [0.375]);
        assert_eq!(p(&Form::default(), "**No**", &[&[("**", 0.1)], &top, &[("**", 0.1)]]), [0.375]);
        assert_eq!(p(&Form::default(), "Note. Verdict: No", &[&[("Note. Verdict: ", 0.1)], &top]), [0.375]);
        let thinking = [("<think>No", 0.5), ("<think>Yes", 0.5)];
        assert_eq!(p(&Form::default(), "No", &[&thinking, &[("</think>", 1.0)], &top]), [0.375]);
    }

    #[test]
    fn a_verdict_that_is_not_among_the_tokens_has_no_probability() {
        assert!(p(&Form::default(), "Yes", &[]).is_empty());
        let twice: [&[_]; 2] = [&[("I'd say Yes. Verdict:", 0.9), ("No", 0.1)], &[(" Yes", 1.0)]];
        assert!(p(&Form::default(), "I'd say Yes. Verdict: Yes", &twice).is_empty());
    }

    #[test]
    fn a_scale_gives_its_expected_level_though_one_name_begins_another() {
        let ten = Form { levels: json!(10).try_into().unwrap(), ..Form::default() };
        // 10 at 0.6, 1 at 0.2 and 7 at 0.2.
        assert_eq!(p(&ten, "10", &[&[("1", 0.8), ("7", 0.2)], &[("0", 0.75), ("", 0.25)]]), [0.7333]);
        assert_eq!(p(&ten, "9", &[&[("9", 0.5), ("1", 0.5)]]), [0.9444]);
        let words = Form { levels: Levels::named(&["Not at all", "Moderately", "Mostly"]), ..Form::default() };
        let places: [&[_]; 3] = [&[("Mo", 0.5), ("Not", 0.5)], &[("st", 0.6), ("der", 0.4)], &[("ly", 0.1)]];
        assert_eq!(p(&words, "Mostly", &places), [0.4]);
    }

    #[test]
    fn each_item_of_a_list_has_its_own_whatever_the_reasons_quote() {
        let form = Form { items: Some(2), reasoning: true, ..Form::default() };
        let places: [&[_]; 5] = [
            &[(r#"{"reasoning": "It says, \"1\": \"No\"", "verdicts": {"1":"#, 1.0)],
            &[(" \"Yes", 0.9), (" \"No", 0.1)],
            &[(r#"", "2": ""#, 1.0)],
            &[("No", 0.7), ("Yes", 0.3)],
            &[(r#""}}"#, 1.0)],
        ];
        assert_eq!(p(&form, &places.map(|top| top[0].0).concat(), &places), [0.9, 0.3]);
    }
}
