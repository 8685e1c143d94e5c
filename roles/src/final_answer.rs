use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use regex::Regex;
use rubrium_actors::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Task, Value};
use serde::Deserialize;

static ANNOUNCED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)(?:####|\banswer(?: is:?|\**:))[* ]*(\S[^\n]*)").expect("valid"));
static NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:\B-)?[0-9]+(?:,[0-9]{3})*(?:[./][0-9]+)?").expect("valid"));
static FRACTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(-?)\\[dt]?frac\{([0-9.]+)\}\{([0-9.]+)\}$").expect("valid"));
static DRESSING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}|\\(?:left|right|[,!;$%])|[\s$%]|\*\*").expect("valid")
});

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
    let truth = plain(marked(truth).unwrap_or(truth));
    let given = marked(answer).unwrap_or(answer);
    let Some(wanted) = number(&truth) else { return plain(given) == truth };
    let mut numbers = NUMBER.find_iter(given).map(|found| found.as_str());
    // "12 apples" gives 12, but "12 or 13" and "12\pi" give nothing. Unmarked, the last number is the answer.
    let found = match marked(answer) {
        Some(_) => numbers.next().filter(|_| numbers.next().is_none() && !plain(given).contains(['\\', '^'])),
        None => numbers.last(),
    };
    let given = number(&plain(given)).or_else(|| number(found?));
    given.is_some_and(|given| (given - wanted).abs() <= 1e-9 * wanted.abs())
}

/// What is in the last `\boxed{}`, or else what follows the last `####` or "answer is".
fn marked(text: &str) -> Option<&str> {
    let Some((_, boxed)) = text.rsplit_once("\\boxed{") else {
        return Some(ANNOUNCED.captures_iter(text).last()?.get(1)?.as_str());
    };
    let mut depth = 1;
    let closes = |c: char| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    };
    Some(&boxed[..boxed.find(closes).unwrap_or(0)])
}

fn plain(text: &str) -> String {
    let bare = DRESSING.replace_all(text, "$1").to_lowercase().replace(' ', "");
    let bare = bare.trim_end_matches('.');
    // A choice such as "(B)".
    bare.strip_prefix('(')
        .and_then(|bare| bare.strip_suffix(')'))
        .filter(|inside| inside.len() == 1)
        .unwrap_or(bare)
        .into()
}

fn number(text: &str) -> Option<f64> {
    let text = FRACTION.replace(text, "$1$2/$3");
    NUMBER.find(&text).filter(|found| found.len() == text.len())?;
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
        ];
        cases.iter().for_each(|(answer, truth)| assert!(!is_correct(answer, truth), "{answer}"));
    }
}
