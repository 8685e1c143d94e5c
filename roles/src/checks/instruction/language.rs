//! Which language an answer is in, by a port of the reference checker's detector.

use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use langdetect_rs::{detector::Detector, detector_factory::DetectorFactory, utils::ngram::NGram};

/// ISO 639-1, as the detector spells them. They are listed so that checking a call needn't load it.
const CODES: &str = "af ar bg bn ca cs cy da de el en es et fa fi fr gu he hi hr hu id it ja kn ko lt lv mk ml mr ne nl \
                     no pa pl pt ro ru sk sl so sq sv sw ta te th tl tr uk ur uz vi zh-cn zh-tw";

/// The reference takes seven unseeded samples. More, with a seed, give its likeliest answer every time.
const TRIALS: usize = 15;

/// There is one, since the library copies all its profiles into each detector that it makes.
static DETECTOR: LazyLock<Mutex<Detector>> = LazyLock::new(|| {
    let mut factory = DetectorFactory::new().build();
    factory.load_json_profile(DetectorFactory::get_default_profiles_json()).expect("the built-in profiles load");
    Mutex::new(Detector { n_trial: TRIALS, ..Detector::new(factory.word_lang_prob_map, factory.langlist, Some(0)) })
});

pub(super) fn known(code: &str) -> Result<&'static str> {
    CODES.split(' ').find(|known| *known == code).with_context(|| format!("`language` must be one of {CODES}"))
}

/// As in the reference, text with no letters to go by is in every language.
pub(super) fn is_in(text: &str, code: &str) -> bool {
    // The library's own `append` does this too, but compiles its patterns at each call.
    let text = pattern!(r"https?://[-_.?&~;+=/#0-9A-Za-z]+|[-_.0-9A-Za-z]+@[-_0-9A-Za-z][-_.0-9A-Za-z]+")
        .replace_all(text, " ");
    let mut detector = DETECTOR.lock().expect("the detector doesn't panic");
    let text: String = text.chars().take(detector.max_text_length).collect();
    (detector.text, detector.langprob) = (NGram::normalize_vi(&text), None);
    detector.detect().ok().is_none_or(|found| found == code)
}

#[test]
fn the_codes_are_the_detectors() {
    assert_eq!(DETECTOR.lock().unwrap().langlist.join(" "), CODES);
}
