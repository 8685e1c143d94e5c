use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use regex::Regex;
use rubrium_actors::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Task, Value};
use serde::Deserialize;

use crate::checks::sentence;

macro_rules! patterns {
    ($($(#[$about:meta])* $name:ident = $pattern:literal;)*) => {
        $($(#[$about])* static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("valid"));)*
    };
}

patterns! {
    BOX = r"\\(?:boxed|fbox) *\{";
    /// GSM8K's mark, "answer is", "Answer:", or a heading that is only that word.
    MARK = r"(?im)^[#* ]*(?:final )?answer[* \r]*$|####+|\banswer(?: is\b[* ]*:?|[* ]*[:：])";
    /// The lines that only open or close a formula or a block, and any emphasis.
    OPENING = r"^(?:[\s*`]|\$\$|\\\[)*";
    NUMBER = r"(?:\B-)?[0-9]+(?:,[0-9]{3})*(?:[./][0-9]+)?";
    FRACTION = r"(^|[^0-9\s])(\s*)\\[dt]?frac\{(-?[0-9.]+)\}\{([0-9.]+)\}";
    BARE_POINT = r"(^|[\s-])\.([0-9])";
    DRESSING = r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]*)\}|\{(,)\}|\^\{?\\circ\}?|\\(?:left|right|[,!;$% ()\[\]])|[$€£%°`]|\*\*";
    SQUARE_UNIT = r"\b([cmk]?m|ft|in|units?)\^\{?[23]\}?";
    /// What makes a number beside it something other than the answer.
    QUALIFIER = r"(?i)[\\^√π]|[0-9][xyzni]\b|\b(?:or|not)\b";
    SECOND_THOUGHTS = r"(?i)^(?:or|no|maybe|perhaps|wait|actually)\b";
}

/// 1 for an answer whose final answer is the task's ground truth, and 0 otherwise.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FinalAnswer {}

#[async_trait(?Send)]
impl Role for FinalAnswer {
    fn ports(&self) -> Ports {
        Ports::default().input("answers", Kind::Samples).output("scores", Kind::Scores, Index::Like("answers"))
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        ensure!(task.ground_truth.as_ref().is_some_and(|truth| !truth.trim().is_empty()), "has no `ground_truth`");
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let truth = firing.episode.task.ground_truth.as_deref().context("the task has no ground truth")?;
        let answers = firing.samples("answers").context("no answers")?.iter();
        let scores: Vec<f64> = answers.map(|answer| f64::from(is_correct(&answer.text, truth))).collect();
        firing.metrics().mean("mean", scores.iter().copied());
        Ok(vec![Value::Scores(scores.into())])
    }
}

pub(crate) fn is_correct(answer: &str, truth: &str) -> bool {
    let truth = plain(marked(truth, false).unwrap_or(truth));
    let Some(wanted) = number(&truth) else {
        let given = marked(answer, false);
        return plain(given.unwrap_or(answer)) == truth || given.is_some_and(|given| plain(claim(given)) == truth);
    };
    let given = match marked(answer, true) {
        Some(given) => only_number(claim(given)),
        None => number(&plain(answer)).or_else(|| number(NUMBER.find_iter(&undressed(answer)).last()?.as_str())),
    };
    given.is_some_and(|given| (given - wanted).abs() <= 1e-9 * wanted.abs())
}

/// What is in the last `\boxed{}`, or else what follows the last mark.
pub(super) fn marked(text: &str, wants_number: bool) -> Option<&str> {
    let Some(opening) = BOX.find_iter(text).last() else {
        let marks: Vec<_> = MARK.find_iter(text).collect();
        let ends = marks.iter().skip(1).map(|mark| mark.start()).chain([text.len()]);
        let all = marks
            .iter()
            .zip(ends)
            .filter_map(|(mark, end)| announced(mark.as_str(), &text[mark.end()..end], end == text.len()));
        // "I hope that this answer is clear" takes no number back.
        return all.max_by_key(|given| wants_number && NUMBER.is_match(given));
    };
    let (boxed, mut depth) = (&text[opening.end()..], 1);
    let closes = |c: char| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    };
    Some(&boxed[..boxed.find(closes).unwrap_or(0)])
}

/// The line that a mark announces, unless the mark only heads some working.
fn announced<'a>(mark: &str, after: &'a str, is_last_mark: bool) -> Option<&'a str> {
    let (gap, rest) = after.split_at(OPENING.find(after)?.end());
    let (line, later) = rest.split_once('\n').unwrap_or((rest, ""));
    let ends_text = is_last_mark && !later.contains(char::is_alphanumeric);
    let is_answer = match mark.ends_with('#') {
        true => number(&plain(line)).is_some() || (ends_text && !line.contains(':')),
        false => !gap.contains('\n') || ends_text || (line.split_whitespace().count() <= 3 && !line.contains(':')),
    };
    (is_answer && !line.is_empty()).then_some(line)
}

/// The first sentence, unless the next takes it back.
fn claim(line: &str) -> &str {
    // "42. That is all" only looks like an item of a list.
    let opening_number = line.split_inclusive(". ").next().filter(|first| number(&plain(first)).is_some());
    let first = opening_number.or_else(|| sentence::split(line).next()).unwrap_or_default();
    if sentence::split(&line[first.len()..]).any(|later| SECOND_THOUGHTS.is_match(later)) { line } else { first }
}

/// "12 apples" and "3 × 4 = 12" give 12, but "12 or 13" and "12\pi" give nothing.
fn only_number(claim: &str) -> Option<f64> {
    let bare = undressed(claim);
    let is_one_equation = bare.matches('=').count() == 1 && !bare.contains(" or ");
    let result = bare.split_once('=').filter(|_| is_one_equation).map_or(&*bare, |(_, result)| result);
    let mut numbers = NUMBER.find_iter(result);
    let only = numbers.next().filter(|_| numbers.next().is_none() && !QUALIFIER.is_match(result));
    number(&plain(result)).or_else(|| number(only?.as_str()))
}

/// Without the markup that changes no value.
fn undressed(text: &str) -> String {
    let text = text.replace('−', "-");
    let text = DRESSING.replace_all(&text, "$1$2");
    let text = FRACTION.replace_all(&text, "$1$2$3/$4");
    let text = SQUARE_UNIT.replace_all(&text, "$1");
    BARE_POINT.replace_all(&text, "${1}0.$2").into()
}

fn plain(text: &str) -> String {
    let bare: String = undressed(text).to_lowercase().split_whitespace().collect();
    let bare = bare.trim_end_matches('.');
    // A choice such as "(B)".
    bare.strip_prefix('(')
        .and_then(|bare| bare.strip_suffix(')'))
        .filter(|inside| inside.len() == 1)
        .unwrap_or(bare)
        .into()
}

fn number(text: &str) -> Option<f64> {
    NUMBER.find(text).filter(|found| found.len() == text.len())?;
    let text = text.replace(',', "");
    let (over, under) = text.split_once('/').unwrap_or((&text, "1"));
    Some(over.parse::<f64>().ok()? / under.parse::<f64>().ok()?).filter(|number| number.is_finite())
}

#[cfg(test)]
mod tests {
    use super::is_correct;

    #[test]
    fn a_final_answer_is_found_however_it_is_marked_or_written() {
        let cases = [
            (r"First \boxed{3}, no: \boxed{\frac{1}{2}}. So 7.", "0.5"),
            ("It is 9 + 9 = 18.\n#### 1,800", "Add them up: 5.\n#### 1800"),
            ("The answer is **$12.50**.", "12.5"),
            ("Answer: 12 apples", "12"),
            ("So 5 - 8 comes to -3.", "-3"),
            (r"\boxed{\text{New York}}", "new york"),
            ("The answer is (B).", "B"),
            (r"\boxed{\left(1, 2\right)}", "(1,2)"),
            ("Paris.", "Paris"),
        ];
        cases.iter().for_each(|(answer, truth)| assert!(is_correct(answer, truth), "{answer}"));
    }

    #[test]
    fn headings_line_breaks_and_latex_hide_no_answer() {
        let cases = [
            ("**Final Answer:**\n42", "42"),
            ("**Final Answer**:\r\n\r\n**42**\r\n\r\nCheck: 6 × 7.", "42"),
            ("The answer is:\n\n42", "42"),
            ("The answer is:\n$$\n42\n$$\nIt took 3 steps.", "42"),
            ("#### Final Answer\nParis\n\nIt has 2 million people.", "Paris"),
            ("Answer:\nFirst take 6 groups of 7.\nSo we get 42.", "42"),
            ("#### Step 3: Total\nSo we get 42.", "42"),
            ("#### 3. Total\nSo we get 42.", "42"),
            ("#### 42\nThat took 3 steps.", "42"),
            ("The answer is 42. That is 6 times 7.\nI hope this answer is clear.", "42"),
            ("The answer is 6 × 7 = 42.", "42"),
            (r"\boxed{$9{,}500}", "9500"),
            (r"\boxed{\$9,\!500}", "9,500"),
            (r"So it costs \(9{,}500\) dollars.", "9500"),
            (r"The answer is \(-\frac{1}{2}\).", "-.5"),
            (r"\boxed{42 \text{ cm}^2}", "42"),
            (r"\boxed{90^\circ}", "90"),
            ("It is −3.", "-3"),
        ];
        cases.iter().for_each(|(answer, truth)| assert!(is_correct(answer, truth), "{answer}"));
    }

    #[test]
    fn hedging_and_near_misses_are_wrong() {
        let cases = [
            ("The answer is 12 or 13.", "12"),
            (r"12? No: \boxed{13}", "12"),
            (r"\boxed{12\pi}", "12"),
            (r"\boxed{12", "12"),
            ("It is 120.", "12"),
            ("It is -12.", "12"),
            (r"\boxed{1,2}", "12"),
            ("Paris or Rome", "Paris"),
            ("", "0"),
            ("#### Step 3: Total\nSo we get 42.", "3"),
            ("The answer is 12. Or 13.", "12"),
            ("The answer is 12. No, the answer is 13.", "12"),
            ("The answer is not 12.", "12"),
            ("The answer is x = 11 or x = 12.", "12"),
            (r"\boxed{12x}", "12"),
            (r"\boxed{2\frac{1}{2}}", "10.5"),
            ("It is −12.", "12"),
        ];
        cases.iter().for_each(|(answer, truth)| assert!(!is_correct(answer, truth), "{answer}"));
    }
}
