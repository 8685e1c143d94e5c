use anyhow::Context;
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{Criterion, Failure, Firing, Index, Kind, Origin, Outputs, Ports, Role, Rubric, Sample, Value};
use serde::Deserialize;

use crate::{checks::Check, rubrics::proposal::malformed};

/// Reads the rubric that each sample wrote before its answer: lines such as `1. It rhymes. [Hard Rule]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OwnRubric {
    /// The name of the tags that the rubric stands between.
    tag: String,
    /// The labels that may end a line, each with the weight that it gives.
    labels: IndexMap<String, f64>,
    /// Whether each line is a call into the catalogue of checks.
    #[serde(default)]
    checks: bool,
}

#[async_trait(?Send)]
impl Role for OwnRubric {
    fn ports(&self) -> Ports {
        Ports::default().input("samples", Kind::Samples).output("rubrics", Kind::Rubrics, Index::Like("samples"))
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let samples = firing.samples("samples").context("no samples")?;
        let rubrics: Vec<Rubric> = samples.iter().map(|sample| self.parse(sample).unwrap_or_else(malformed)).collect();
        let mut metrics = firing.metrics();
        metrics.mean("malformed_share", rubrics.iter().map(|rubric| rubric.origin == Origin::Malformed));
        metrics.mean("criteria", rubrics.iter().map(|rubric| rubric.criteria.len() as f64));
        Ok(vec![Value::Rubrics(rubrics.into())])
    }
}

impl OwnRubric {
    /// A rubric with no answer after it doesn't parse.
    pub(crate) fn parse(&self, sample: &Sample) -> Option<Rubric> {
        let (_, inside) = sample.thinking.rsplit_once(&format!("<{}>", self.tag))?;
        let lines = inside.strip_suffix(&format!("</{}>", self.tag)).filter(|_| !sample.text.is_empty())?.lines();
        let criteria = lines.filter(|line| !line.trim().is_empty()).map(|line| self.parse_line(line));
        Some(Rubric { origin: Origin::Proposed, ..Rubric::given(criteria.collect::<Option<_>>()?) })
    }

    fn parse_line(&self, line: &str) -> Option<Criterion> {
        let (text, label) = line.trim().trim_end_matches('.').strip_suffix(']')?.rsplit_once('[')?;
        let (label, &weight) = self.labels.iter().find(|(known, _)| known.eq_ignore_ascii_case(label.trim()))?;
        let unnumbered = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let text = [". ", ") ", "- "].iter().find_map(|mark| unnumbered.strip_prefix(mark)).unwrap_or(text).trim();
        let criterion =
            if self.checks { text.parse::<Check>().ok()?.criterion(weight) } else { Criterion::new(text, weight) };
        (!text.is_empty()).then(|| Criterion { tags: vec![label.clone()], ..criterion })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(thinking: &str, text: &str) -> Option<Vec<(String, f64)>> {
        let role = OwnRubric {
            tag: "r".into(),
            labels: [("Hard Rule".into(), 2.0), ("Principle".into(), 1.0)].into(),
            checks: false,
        };
        let rubric = role.parse(&Sample { thinking: thinking.into(), text: text.into(), ..Sample::default() })?;
        Some(rubric.criteria.into_iter().map(|criterion| (criterion.text, criterion.weight)).collect())
    }

    #[test]
    fn the_label_alone_sets_the_weight() {
        let lines =
            "<r>\n1. Has [3] parts (weight 9). [hard rule]\r\n\n- 3.5 is named [Principle].\n2.5 too [Principle]</r>";
        let expected = [("Has [3] parts (weight 9).", 2.0), ("3.5 is named", 1.0), ("2.5 too", 1.0)];
        assert_eq!(parse(lines, "A").unwrap(), expected.map(|(text, weight)| (text.to_owned(), weight)));
        assert_eq!(parse("<r></r>", "A"), Some(Vec::new()));
    }

    #[test]
    fn a_trajectory_parses_whole_or_not_at_all() {
        assert_eq!(parse("<r>1. Fine. [Principle]</r>", ""), None);
        for thinking in ["", "<r>1. Fine. [Principle]", "<r>1. Fine.</r>", "<r>1. [Principle]</r>", "<r>A [Law]</r>"] {
            assert_eq!(parse(thinking, "A"), None, "{thinking}");
        }
    }
}
