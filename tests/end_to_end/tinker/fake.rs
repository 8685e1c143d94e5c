//! A Tinker server for a unigram model, with any of the habits of the real ones.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use prost::Message;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{
    WEIGHTS,
    unigram::{END, Unigram, draw, id},
    wire::*,
};
use crate::http::{self, Request, Response};

#[derive(Clone, Copy, Default)]
pub struct Habits {
    /// What a token's loss is divided by, given the sequences in the step and the tokens in its own.
    pub divisor: Option<fn(f64, f64) -> f64>,
    /// How the names of some of the optimiser's settings begin, and what it takes in their place.
    pub ignores: Option<(&'static str, f64)>,
    pub trainer_temperature: Option<f64>,
    pub renormalises: bool,
    pub merges_adapters: bool,
    /// It tells no norm, calls its loss a sum, and has each future asked for twice.
    pub is_hosted: bool,
    /// What it samples at a temperature of 0, and at any other.
    pub replies: Option<[&'static str; 2]>,
    /// Its samples run to their limit.
    pub never_ends: bool,
}

#[derive(Default)]
pub struct Model {
    pub weights: Unigram,
    /// Each sequence's length, and its targets with the loss's derivative by their log-probabilities.
    pending: Vec<(usize, Vec<(i64, f64)>)>,
}

#[derive(Default)]
pub struct State {
    habits: Habits,
    /// It has room for one.
    pub models: HashMap<String, Model>,
    pub checkpoints: HashMap<String, Unigram>,
    samplers: HashMap<String, Option<String>>,
    merged: Unigram,
    futures: Vec<(bool, Response)>,
    submitted: HashMap<(String, i64), usize>,
}

pub struct Fake {
    pub url: String,
    state: Arc<Mutex<State>>,
}

pub fn reply(status: u16, body: Json) -> Response {
    (status, String::new(), body.to_string().into())
}

fn refusal(status: u16, detail: &str) -> Response {
    reply(status, json!({ "detail": detail }))
}

fn protobuf(message: impl Message) -> Response {
    (200, format!("content-type: {PROTOBUF}\r\n"), message.encode_to_vec())
}

fn floats(values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    values.into_iter().flat_map(|value| (value as f32).to_le_bytes()).collect()
}

impl Fake {
    pub fn start(habits: Habits) -> Self {
        Self::behind(habits, |_, answer| Some(answer()))
    }

    /// `proxy` stands between the client and the server, which does the work when `answer` is called.
    pub fn behind(
        habits: Habits,
        proxy: impl Fn(&Request, &dyn Fn() -> Response) -> Option<Response> + Send + Sync + 'static,
    ) -> Self {
        let state = Arc::new(Mutex::new(State { habits, ..State::default() }));
        let shared = state.clone();
        let address = http::serve(move |request| proxy(request, &|| shared.lock().unwrap().answer(request)));
        Self { url: format!("http://{address}"), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The setting that puts this server behind a model.
    pub fn serves(&self, model: &str) -> String {
        format!("models.{model}={{type='tinker',url='{}',weights='{WEIGHTS}'}}", self.url)
    }
}

impl State {
    fn answer(&mut self, request: &Request) -> Response {
        let body: Json = serde_json::from_slice(&request.body).unwrap_or_default();
        let text = |key: &str| body[key].as_str().unwrap_or_default().to_owned();
        let path: Vec<&str> = request.path.split('/').skip(3).collect();
        match path[..] {
            ["get_server_capabilities"] => reply(200, json!({ "supported_models": [{ "model_name": WEIGHTS }] })),
            ["create_session" | "session_heartbeat"] => reply(200, json!({ "session_id": "session" })),
            ["create_sampling_session"] => reply(200, json!({ "sampling_session_id": self.add_sampler(None) })),
            ["samplers", name] => reply(200, json!({ "model_path": self.samplers[name] })),
            ["create_model"] if !self.models.is_empty() => self.promise(refusal(400, "it holds one adapter")),
            ["create_model"] => {
                let name = format!("model{}", self.futures.len());
                self.models.insert(name.clone(), Model::default());
                self.promise(reply(200, json!({ "model_id": name })))
            }
            ["unload_model"] => {
                self.models.remove(&text("model_id"));
                self.promise(reply(200, json!({})))
            }
            ["asample"] => self.promise(self.sample(&body)),
            ["forward_backward"] => {
                let pass = ForwardBackwardRequest::decode(&*request.body).unwrap();
                self.once(&pass.model_id, pass.seq_id.into(), |state| state.pass(&pass))
            }
            ["optim_step"] => self.once(&text("model_id"), body["seq_id"].as_i64().unwrap(), |state| state.step(&body)),
            ["load_weights"] => {
                let Some(saved) = self.checkpoints.get(&text("path")).cloned() else { return refusal(404, "gone") };
                let fresh = Unigram { adapter: saved.adapter.clone(), ..Unigram::default() };
                self.models.get_mut(&text("model_id")).unwrap().weights =
                    if body["optimizer"] == true { saved } else { fresh };
                self.promise(reply(200, json!({})))
            }
            [save @ ("save_weights" | "save_weights_for_sampler")] => {
                let kind = if save == "save_weights" { "weights" } else { "sampler_weights" };
                let name = body["path"].as_str().map_or(format!("s{}", body["seq_id"]), String::from);
                let path = format!("tinker://{}/{kind}/{name}", text("model_id"));
                let Some(model) = self.models.get(&text("model_id")) else { return refusal(404, "Model not found") };
                if self.checkpoints.insert(path.clone(), model.weights.clone()).is_some() {
                    return refusal(409, "it already exists");
                } else if self.habits.merges_adapters {
                    self.merged = model.weights.clone();
                }
                let sampler = self.add_sampler(Some(path.clone()));
                self.promise(reply(200, json!({ "path": path, "sampling_session_id": sampler })))
            }
            ["training_runs", model, "checkpoints", kind, name] if request.method == "DELETE" => {
                self.checkpoints.remove(&format!("tinker://{model}/{kind}/{name}"));
                (204, String::new(), Vec::new())
            }
            ["training_runs", .., "archive"] => (302, "location: download\r\n".into(), Vec::new()),
            ["training_runs", model, "checkpoints", kind, name, "download"] => {
                let saved = self.checkpoints.get(&format!("tinker://{model}/{kind}/{name}"));
                saved.map_or(refusal(404, "gone"), |saved| (200, String::new(), archive(saved)))
            }
            ["retrieve_future"] => match &mut self.futures[text("request_id").parse::<usize>().unwrap()] {
                (is_late @ true, _) => {
                    *is_late = false;
                    reply(200, json!({ "type": "try_again" }))
                }
                (_, result) => result.clone(),
            },
            _ => refusal(404, "Not Found"),
        }
    }

    fn add_sampler(&mut self, path: Option<String>) -> String {
        let name = format!("sampler{}", self.samplers.len());
        self.samplers.insert(name.clone(), path);
        name
    }

    fn promise(&mut self, result: Response) -> Response {
        self.futures.push((self.habits.is_hosted, result));
        reply(200, json!({ "request_id": (self.futures.len() - 1).to_string() }))
    }

    /// A call that comes again gets the future of the first.
    fn once(&mut self, model: &str, number: i64, work: impl FnOnce(&mut Self) -> Response) -> Response {
        if !self.models.contains_key(model) {
            return refusal(404, "Model not found");
        } else if let Some(future) = self.submitted.get(&(model.into(), number)) {
            return reply(200, json!({ "request_id": future.to_string() }));
        }
        self.submitted.insert((model.into(), number), self.futures.len());
        let result = work(self);
        self.promise(result)
    }

    fn sample(&self, body: &Json) -> Response {
        let model = match &self.samplers[body["sampling_session_id"].as_str().unwrap()] {
            Some(path) => self.checkpoints.get(path),
            None => Some(&self.merged),
        };
        let Some(model) = model else { return refusal(400, "its weights were deleted") };
        let params = &body["sampling_params"];
        let (raw, narrowed) = (model.log_probs(1.0), model.narrowed(params));
        let told = if self.habits.renormalises { &narrowed } else { &raw };
        let cumulative = Vec::from_iter(narrowed.iter().scan(0.0, |total, log_prob| {
            *total += log_prob.exp();
            Some(*total)
        }));
        let (most, seed) = (params["max_tokens"].as_u64().unwrap() as usize, params["seed"].as_u64().unwrap());
        let sequence = |n| {
            let (mut random, mut tokens) = (ChaCha8Rng::seed_from_u64(seed + n), Vec::new());
            if let Some(replies) = self.habits.replies {
                tokens.extend(replies[usize::from(params["temperature"] != 0.0)].chars().map(id).chain([END]));
                tokens.truncate(most);
            }
            while tokens.len() < most && tokens.last() != Some(&END) {
                tokens.extend(Some(draw(&cumulative, &mut random)).filter(|&id| id != END || !self.habits.never_ends));
            }
            SampledSequence {
                is_cut_off: tokens.last() != Some(&END),
                logprobs: floats(tokens.iter().map(|&id| told[id as usize])),
                tokens: tokens.iter().flat_map(|id| id.to_le_bytes()).collect(),
            }
        };
        let prompt = Vec::<usize>::deserialize(&body["prompt"]["chunks"][0]["tokens"]).unwrap();
        let scored = [f64::NAN].into_iter().chain(prompt[1..].iter().map(|&id| raw[id]));
        protobuf(SampleResponse {
            sequences: (0..body["num_samples"].as_u64().unwrap()).map(sequence).collect(),
            prompt_logprobs: floats(scored.filter(|_| body["prompt_logprobs"] == true)),
        })
    }

    fn pass(&mut self, pass: &ForwardBackwardRequest) -> Response {
        let model = self.models.get_mut(&pass.model_id).unwrap();
        let (log_probs, mut data) = (model.weights.log_probs(self.habits.trainer_temperature.unwrap_or(1.0)), vec![]);
        for Datum { loss_fn_inputs: inputs, .. } in &pass.data {
            let targets = unpack(&inputs["target_tokens"].dense, i64::from_le_bytes);
            data.extend(floats(targets.iter().map(|&id| log_probs[id as usize])));
            if !pass.forward_only {
                assert_eq!(pass.loss_fn, "importance_sampling");
                let [old, advantages] =
                    ["logprobs", "advantages"].map(|key| unpack(&inputs[key].dense, f32::from_le_bytes));
                let slope = |(n, &id): (usize, &i64)| {
                    (id, -f64::from(advantages[n]) * (log_probs[id as usize] - f64::from(old[n])).exp())
                };
                let slopes = targets.iter().enumerate().filter(|(n, _)| advantages[*n] != 0.0).map(slope);
                model.pending.push((targets.len(), slopes.collect()));
            }
        }
        let fields = [("logprobs".into(), BatchedTensor { data, dtype: Tensor::FLOAT32 })].into();
        let metrics = self.habits.is_hosted.then(|| ("loss:sum".into(), 0.0)).into_iter().collect();
        protobuf(ForwardBackwardOutput { loss_fn_outputs: vec![ArrayRecord { fields }], metrics })
    }

    fn step(&mut self, body: &Json) -> Response {
        let (habits, model) = (self.habits, self.models.get_mut(body["model_id"].as_str().unwrap()).unwrap());
        let (mut gradient, count) = (vec![0.0; model.weights.adapter.len()], model.pending.len() as f64);
        for (length, slopes) in model.pending.drain(..) {
            let divisor = habits.divisor.map_or(1.0, |divisor| divisor(count, length as f64));
            slopes.into_iter().for_each(|(id, slope)| gradient[id as usize] += slope / divisor);
        }
        let total: f64 = gradient.iter().sum();
        gradient.iter_mut().zip(model.weights.log_probs(1.0)).for_each(|(slope, own)| *slope -= total * own.exp());
        let norm = model.weights.step(&gradient, |name| match habits.ignores {
            Some((ignored, own)) if name.starts_with(ignored) => own,
            _ => body["adam_params"][name].as_f64().unwrap(),
        });
        reply(200, json!({ "metrics": (!habits.is_hosted).then(|| json!({ "skyrl.ai/grad_norm": norm })) }))
    }
}

pub fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        // The builder's own setter would refuse a name that climbs out.
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        archive.append(&header, *bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

fn archive(model: &Unigram) -> Vec<u8> {
    let values = floats(model.adapter.iter().copied());
    let tensor = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![values.len() / 4], &values);
    let adapters = safetensors::serialize([("model.lm_head.lora_A.weight", tensor.unwrap())], None).unwrap();
    tar(&[("./adapter_config.json", b"{}"), ("./adapter_model.safetensors", &adapters)])
}
