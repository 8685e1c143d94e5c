use std::sync::Arc;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rubrium_actors::{Optimiser, Tokens, Update};

use super::{
    SimulatedSpec,
    skills::{Choice, FILLER, MALFORM, Skills},
    world::{Answer, HARDEST, TRAITS},
};

const OPTIMISER: Optimiser = Optimiser {
    learning_rate: 1e-6,
    betas: [0.9, 0.999],
    epsilon: 1e-8,
    weight_decay: 0.0,
    max_grad_norm: 1.0,
    clip: [0.8, 1.28],
};

fn update(skills: &Skills, output: Vec<u32>, advantage: f64) -> Update {
    let log_probs = skills.log_probs(&output).unwrap();
    let sample = Tokens { prompt: [FILLER].into(), output, log_probs, ..Tokens::default() };
    Update::new(vec![vec![(Arc::new(sample), advantage)]], OPTIMISER)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_answer_is_read_back_from_any_text_round_it(
        traits in 0..1u32 << TRAITS.len(), tokens in 0..100_000usize, wording: u16, before in "[^§]*", after in ".*",
    ) {
        let answer = Answer { traits, tokens, wording };
        prop_assert_eq!(Answer::read(&(before + &answer.text() + &after)), answer);
        prop_assert!(Answer::read(&["§", &after].concat()).traits < 1 << TRAITS.len());
    }

    #[test]
    fn a_sample_becomes_likelier_if_its_advantage_is_positive_and_rarer_if_not(
        choices in vec((0..=MALFORM, 0..=HARDEST, any::<bool>()), 1..20), is_good: bool,
    ) {
        let tokens = choices.into_iter().map(|(skill, difficulty, taken)| Choice { skill, difficulty, taken }.token());
        let output: Vec<u32> = tokens.chain([FILLER; 3]).collect();
        let mut skills = Skills::new(&SimulatedSpec::default());
        let likelihood = |skills: &Skills| skills.log_probs(&output).unwrap().iter().sum::<f32>();
        let before = likelihood(&skills);
        skills.learn(&update(&skills, output.clone(), if is_good { 1.0 } else { -1.0 }), true, 1e4).unwrap();
        prop_assert_eq!(likelihood(&skills) > before, is_good);
    }
}

#[test]
fn a_choice_stops_being_learned_once_its_ratio_leaves_the_clip_range() {
    let mut skills = Skills::new(&SimulatedSpec::default());
    let stale = update(&skills, vec![Choice { skill: 0, difficulty: 4, taken: true }.token()], 1.0);
    let mut learn = || {
        ["clip_share", "grad_norm"].map({
            let metrics = skills.learn(&stale, false, 1e6).unwrap();
            move |name| metrics.get(name).unwrap()
        })
    };
    let [clipped, slope] = learn();
    assert!(clipped == 0.0 && (slope - 0.6).abs() < 1e-6);
    assert_eq!(learn(), [1.0, 0.0]);
}

#[test]
fn a_real_models_tokens_are_refused() {
    let error = Skills::new(&SimulatedSpec::default()).log_probs(&[17, 4]).unwrap_err();
    assert!(error.to_string().contains("tokens of a real one"));
}
