use std::rc::Rc;

use async_trait::async_trait;
use rubrium::{Draw, Failure, Form, Load, Policy, PolicySpec, Request, Sample, Sampling, Verdict};
use serde::Deserialize;

/// Its fields would be the options of a `[models.NAME]` table.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parrot {}

#[async_trait(?Send)]
impl PolicySpec for Parrot {
    async fn load(&self, _: Load<'_>) -> anyhow::Result<Rc<dyn Policy>> {
        Ok(Rc::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Policy for Parrot {
    /// The first sample has one word of the prompt, the second two, and so on.
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        let messages = request.messages()?;
        let words = messages.iter().flat_map(|message| message.content.split_whitespace());
        let sample = |count| {
            let words: Vec<&str> = words.clone().take(count).collect();
            Sample { text: words.join(" "), length: words.len(), ..Sample::default() }
        };
        Ok((1..=draw.n).map(sample).collect())
    }

    /// It agrees with everything.
    async fn decide(&self, _: &Request, form: &Form, _: &Sampling) -> Result<Verdict, Failure> {
        Ok(Verdict { values: vec![1.0; form.items.unwrap_or(1)], ..Verdict::default() })
    }
}
