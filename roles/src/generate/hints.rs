//! Shows each answer its own share of the rubric, and trains it as if it had seen none.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::future::try_join_all;
use minijinja::Value as Variable;
use rand::{SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Draw, Failure, Firing, Prompt, Purpose, Sample, Template, Tokens};
use serde::Deserialize;
use serde_json::json;

use crate::formula::{Formula, variables};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hints {
    /// The share of the criteria that answer `index` of `n` sees.
    share: Formula,
    /// Replaces the last turn of an answer that sees any.
    prompt: Template,
}

impl Hints {
    pub fn problems(&self) -> Vec<String> {
        let known: Vec<&str> = ["index", "n"].into_iter().chain(variables::CONTEXT.map(|(name, _)| name)).collect();
        [self.share.unknown_variables(&known), self.prompt.unknown_variables(&["hints"])].concat()
    }

    pub async fn sample(&self, firing: &Firing, plain: &Prompt, draw: Draw) -> Result<Arc<[Sample]>, Failure> {
        let criteria = firing.criteria("hints");
        let unhinted = firing.request(Purpose::Answer, plain);
        let mut random = ChaCha8Rng::seed_from_u64(unhinted.seed());
        let mut asked = Vec::new();
        for index in 0..draw.n {
            let place = [("index", index.into()), ("n", draw.n.into())];
            let share =
                self.share.evaluate(Variable::from_pairs(variables::context(&firing.episode).into_iter().chain(place)));
            let count = (share.context("`hints.share` failed")?.clamp(0.0, 1.0) * criteria.len() as f64).round();
            firing.metrics().mean("hints", [count]);
            let hints: Vec<_> = criteria.sample(&mut random, count as usize).collect();
            let hinted =
                Prompt { system: plain.system.clone(), ..Prompt::new(&self.prompt, json!({ "hints": hints })) };
            let request = firing.request(Purpose::Answer, if hints.is_empty() { plain } else { &hinted });
            asked.push(firing.sample(request, Draw { n: 1, ..draw.clone() }));
        }
        let mut samples = try_join_all(asked).await?.concat();

        let Some(tokenizer) = firing.tokenizer() else { return Ok(samples.into()) };
        let draw = Draw { sampling: firing.sampling(draw.sampling)?, ..draw };
        let prompt: Arc<[u32]> = tokenizer.prompt_of(&unhinted.messages()?, &draw)?.into();
        let swap = |sample: &Sample| {
            let ids = sample.ids.as_deref().ok_or_else(|| anyhow!("the samples have no token ids"))?;
            anyhow::Ok(Arc::new(Tokens { prompt: prompt.clone(), ..ids.clone() }))
        };
        let swapped = samples.iter().map(swap).collect::<Result<Vec<_>, _>>()?;
        // Under the old prompt's probabilities the ratio would not be 1, and clipping would undo what hints taught.
        let log_probs = firing.log_probs(unhinted, swapped.clone()).await?;
        for ((sample, ids), log_probs) in samples.iter_mut().zip(swapped).zip(log_probs) {
            sample.ids = Some(Arc::new(Tokens { log_probs, ..Arc::unwrap_or_clone(ids) }));
        }
        Ok(samples.into())
    }
}
