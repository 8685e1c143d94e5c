//! The roles that score a model, a judge or a rubric, and teach none.

mod agreement;
mod compare;
mod labels;
mod measure;
mod responses;
mod sentences;
mod stored;

use rubrium_actors::{Effect, Figure, Firing, Registry, Value};

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<stored::Stored>("stored", "Sends answers that are already written, in the task or in a file")
        .role::<labels::Labels>("labels", "Sends verdicts that came with the task")
        .role::<sentences::Sentences>("sentences", "Makes each answer's sentences the criteria of a rubric")
        .role::<agreement::Agreement>("agreement", "Measures how far a judge's verdicts match labelled ones")
        .role::<compare::Compare>("compare", "Has a judge choose blind between two answers or rubrics, in both orders")
        .role::<measure::Measure>("measure", "Measures figures of an evaluation by formulas")
}

/// Stages the figures. The first also stands for the node, and is its output.
fn report<'a>(firing: &Firing, figures: impl IntoIterator<Item = (&'a str, Figure)>) -> Value {
    let mut headline = None;
    for (name, figure) in figures {
        headline.get_or_insert_with(|| figure.clone());
        firing.metrics().share(name, figure.part, figure.whole);
        firing.measure(name, figure);
    }
    let figure = headline.unwrap_or_default();
    let ratio = Figure::ratio([[figure.part, figure.whole]], None);
    firing.stage(Effect::Measure { name: None, figure });
    Value::Scores(ratio.into_iter().collect())
}
