//! The others in a reasoner's conversation.

use rubrium_actors::{Draw, Firing, Prompt, Purpose, Request, Sampling, Template, scenario::is_plain_name};
use serde::{Deserialize, Deserializer, de::Error};

use super::conversation::Voice;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Speaker {
    pub model: String,
    /// Its first turn from the user, which what the others say then follows.
    #[serde(default = "the_question")]
    prompt: Template,
    system: Option<Template>,
    #[serde(default)]
    pub sampling: Sampling,
    until: Option<String>,
}

fn the_question() -> Template {
    Template::new("{{ question }}").expect("it compiles")
}

/// A speaker's, and so a port's, which lasts as long as the program.
#[derive(PartialEq, Eq, Hash)]
pub struct Name(pub &'static str);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        if ["samples", "reward", "assistant", "environment"].contains(&&*name) {
            return Err(D::Error::custom(format!("the name `{name}` is taken")));
        } else if !is_plain_name(&name) {
            return Err(D::Error::custom("a name may hold only letters, digits, `_` and `-`"));
        }
        Ok(Self(name.leak()))
    }
}

impl Speaker {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        [&self.prompt].into_iter().chain(&self.system)
    }

    /// `first` is the first speaker's request, whose inputs it is shown too.
    pub fn voice<'a>(&'a self, name: &'a str, firing: &Firing, first: &Request) -> anyhow::Result<Voice<'a>> {
        let prompt = Prompt { system: self.system.clone(), user: Some(self.prompt.clone()), ..Prompt::default() };
        let opening = Request { inputs: first.inputs.clone(), ..firing.request(Purpose::Ask, &prompt) }.messages()?;
        let request = Request { model: Some(self.model.as_str().into()), ..first.clone() };
        let draw = Draw { n: 1, sampling: self.sampling, grammar: None };
        Ok(Voice { name, request, opening, draw, until: self.until.as_deref().filter(|until| !until.is_empty()) })
    }
}
