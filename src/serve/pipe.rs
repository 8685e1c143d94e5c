//! The Python package's way in: a line of JSON for each request and each reply, which may come in any order.

use std::{
    io::{self, Write},
    rc::Rc,
    thread,
};

use anyhow::{Context, Result};
use rubrium_actors::Stores;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::{sync::mpsc::unbounded_channel, task::spawn_local};

use super::service::{Refusal, Service};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Score(Json),
    Pools,
    Restore(Stores),
}

/// A line is a number, a space and a request. The reply numbered 0 says that it is ready. It ends when its input does.
pub async fn serve(service: Rc<Service>) -> Result<()> {
    let (sender, mut lines) = unbounded_channel();
    let requests = || io::stdin().lines().map_while(Result::ok).filter(|line| !line.is_empty());
    thread::spawn(move || requests().try_for_each(|line| sender.send(line)));
    reply(0, Ok(Json::Null));
    while let Some(line) = lines.recv().await {
        let (number, request) = line.split_once(' ').context("a request has no number")?;
        let (number, request, service) = (number.parse()?, serde_json::from_str(request), service.clone());
        spawn_local(async move {
            let answer = match request {
                Ok(Request::Score(request)) => service.score(request).await,
                Ok(Request::Pools) => Ok(json!(service.scorer.pools)),
                Ok(Request::Restore(pools)) => {
                    service.restore(pools);
                    Ok(Json::Null)
                }
                Err(error) => Err(Refusal::new(400, format!("the request is malformed: {error}"))),
            };
            reply(number, answer);
        });
    }
    Ok(())
}

fn reply(number: u64, answer: Result<Json, Refusal>) {
    let (status, body) = answer.map_or_else(|refusal| (refusal.status, refusal.body), |body| (200, body));
    // If nobody reads it, the input has ended too.
    _ = io::stdout().write_all(format!("[{number},{status},{body}]\n").as_bytes());
}
