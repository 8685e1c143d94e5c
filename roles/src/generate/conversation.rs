//! One conversation: speakers take turns, and the first may call tools before each of its replies.

use std::sync::Arc;

use rubrium_actors::{ChatMessage, Conversation, Draw, Failure, Firing, Request, Sample, Skip, Tokens, ToolCall, Turn};

use crate::tools::{Kit, Trouble};

/// Both `turns` and `max_calls` are below this.
pub const MOST_TURNS: usize = 1000;

/// A speaker, as it enters a conversation.
pub struct Voice<'a> {
    pub name: &'a str,
    /// Names its model.
    pub request: Request,
    /// Its view before anyone has spoken.
    pub opening: Vec<ChatMessage>,
    pub draw: Draw,
    /// Saying this ends the conversation.
    pub until: Option<&'a str>,
}

/// What is the same for all of a node's conversations.
#[derive(Clone, Copy)]
pub struct Rules {
    pub turns: usize,
    pub max_calls: usize,
    pub shows_turns: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Complete,
    Truncated,
}

struct Seat<'a> {
    voice: &'a Voice<'a>,
    messages: Vec<ChatMessage>,
    /// One for each model call.
    samples: Vec<Sample>,
}

pub struct Talk<'a> {
    firing: &'a Firing,
    rules: Rules,
    /// Its place in the group.
    number: usize,
    kit: Kit<'a>,
    seats: Vec<Seat<'a>>,
    turns: Vec<Turn>,
    calls: usize,
}

impl<'a> Talk<'a> {
    pub fn new(firing: &'a Firing, rules: Rules, number: usize, voices: &'a [Voice<'a>], kit: Kit<'a>) -> Self {
        let seat = |voice: &'a Voice| Seat { voice, messages: voice.opening.clone(), samples: Vec::new() };
        let (mut seats, mut turns) = (Vec::from_iter(voices.iter().map(seat)), Vec::new());
        if let Some(last) = seats[0].messages.last_mut().filter(|_| !kit.opening.is_empty()) {
            last.content += &kit.opening;
            turns.push(Turn { speaker: "environment".into(), text: kit.opening.trim().into(), ..Turn::default() });
        }
        Self { firing, rules, number, kit, seats, turns, calls: 0 }
    }

    /// A sample for each speaker, and the environments' reward.
    pub async fn run(mut self) -> Result<(Vec<Sample>, f64), Trouble> {
        let mut ending = None;
        for speaker in (0..self.seats.len()).cycle().take(self.rules.turns) {
            ending = self.take_turn(speaker).await?;
            if ending.is_some() {
                break;
            }
        }
        let (turns, truncated): (Arc<[Turn]>, _) = (self.turns.into(), ending == Some(Ending::Truncated));
        let whole = |seat: &Seat| Sample {
            turns: turns.clone(),
            truncated,
            shows_turns: self.rules.shows_turns,
            ..seat.joined()
        };
        Ok((self.seats.iter().map(whole).collect(), self.kit.reward().await?))
    }

    /// Asks a speaker until it replies without a call, and lets the others hear that reply.
    async fn take_turn(&mut self, speaker: usize) -> Result<Option<Ending>, Trouble> {
        let voice = self.seats[speaker].voice;
        loop {
            let sample = match self.ask(speaker).await {
                Err(Failure::Skip(Skip { cause: Skip::PROMPT_TOO_LONG, .. })) if !self.seats[0].samples.is_empty() => {
                    return Ok(Some(Ending::Truncated));
                }
                sample => sample?,
            };
            let (text, thinking) = (sample.text.clone(), sample.thinking.clone());
            let mut turn = Turn { speaker: voice.name.into(), text, thinking, calls: Vec::new() };
            let ending = self.answer_calls(speaker, &sample, &mut turn.calls).await?;
            let is_reply = turn.calls.is_empty();
            let is_last = is_reply && voice.until.is_some_and(|until| turn.text.contains(until));
            if is_reply {
                self.tell_others(speaker, &turn);
            }
            self.seats[speaker].samples.push(sample);
            self.turns.push(turn);
            if is_reply || ending.is_some() {
                return Ok(ending.or(is_last.then_some(Ending::Complete)));
            }
        }
    }

    async fn ask(&self, speaker: usize) -> Result<Sample, Failure> {
        let Seat { voice, messages, samples } = &self.seats[speaker];
        let conversation = Conversation {
            messages: messages.clone(),
            tools: if speaker == 0 { self.kit.schemas.clone() } else { [].into() },
            previous: samples.last().and_then(|sample| sample.ids.clone()),
        };
        // So its seed doesn't depend on how far the other conversations have come.
        let call = (self.number * 4 * MOST_TURNS + self.turns.len()) as u32;
        let request = Request { call, conversation: Some(conversation), ..voice.request.clone() };
        Ok(self.firing.sample(request, voice.draw.clone()).await?[0].clone())
    }

    /// Adds what the speaker said to its view, then makes its calls, in order, and adds their results.
    async fn answer_calls(
        &mut self,
        speaker: usize,
        sample: &Sample,
        made: &mut Vec<ToolCall>,
    ) -> Result<Option<Ending>, Trouble> {
        let messages = &mut self.seats[speaker].messages;
        // Mistral's template takes only ids of nine characters, and a task's own calls may have those with `call`.
        let ids = (self.calls..).map(|n| format!("tool{n:05}"));
        let calls = Vec::from_iter(ids.zip(&sample.calls).map(|(id, call)| ChatMessage::tool_call(&id, call.clone())));
        let said = ChatMessage::new("assistant", &sample.text);
        messages.push(ChatMessage { tool_calls: calls.clone(), thinking: sample.thinking.clone(), ..said });
        if sample.truncated {
            return Ok(Some(Ending::Truncated));
        }
        if let Some(problem) = &sample.malformed_call {
            let result = Kit::refusal(&format!("the call is malformed: {problem}")).text;
            // With no call to answer, it can't be a tool's turn.
            messages.push(ChatMessage::new("user", &result));
            made.push(ToolCall { result, failed: true, ..ToolCall::default() });
            self.calls += 1;
            return Ok((self.calls > self.rules.max_calls).then_some(Ending::Truncated));
        }
        for call in &calls {
            let (name, arguments) =
                (call["function"]["name"].as_str().unwrap_or_default(), &call["function"]["arguments"]);
            self.calls += 1;
            let is_over_limit = self.calls > self.rules.max_calls;
            let reply = if is_over_limit {
                Kit::refusal("no more calls are allowed")
            } else {
                self.kit.call(name, arguments).await?
            };
            messages.push(ChatMessage::tool_result(call, &reply.text));
            made.push(ToolCall {
                name: name.into(),
                arguments: arguments.clone(),
                result: reply.text,
                failed: reply.failed,
            });
            if is_over_limit || reply.done {
                return Ok(Some(if reply.done { Ending::Complete } else { Ending::Truncated }));
            }
        }
        Ok(None)
    }

    /// To each speaker, the others are the user. Among more than two, it is told who spoke.
    fn tell_others(&mut self, speaker: usize, turn: &Turn) {
        let text = if self.seats.len() > 2 { Turn::transcript(std::slice::from_ref(turn)) } else { turn.text.clone() };
        for (_, Seat { messages, .. }) in self.seats.iter_mut().enumerate().filter(|(other, _)| *other != speaker) {
            match messages.last_mut().filter(|last| last.role == "user") {
                Some(last) => last.content += &format!("\n\n{text}"),
                None => messages.push(ChatMessage::new("user", &text)),
            }
        }
    }
}

impl Seat<'_> {
    /// Its last reply, with the tokens of all its calls. One that never got to speak has nothing to train on.
    fn joined(&self) -> Sample {
        let (first, last) = (self.samples.first().cloned().unwrap_or_default(), self.samples.last());
        let calls: Option<Vec<_>> = self.samples.iter().map(|sample| sample.ids.clone()).collect();
        Sample {
            length: self.samples.iter().map(|sample| sample.length).sum(),
            prompt_tokens: first.prompt_tokens,
            policy_version: first.policy_version,
            ids: calls.map(|calls| Arc::new(Tokens::of_calls(&calls))),
            is_answer: true,
            ..last.cloned().unwrap_or_default()
        }
    }
}
