//! An OpenEnv server. Its HTTP routes keep no state, so each conversation has a WebSocket.

use std::{future::pending, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use futures::{SinkExt, StreamExt};
use rubrium_actors::{Episode, clock::real_timeout};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::net::TcpStream;
use tokio_tungstenite::{
    MaybeTlsStream, WebSocketStream, connect_async_with_config,
    tungstenite::{Message, client::IntoClientRequest, protocol::WebSocketConfig},
};

use super::host::{Address, Host, MOST_BYTES, Reply, Session, Trouble, from_mcp, http_client, key, mcp_text, schema};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OpenEnv {
    url: Address,
    key_env: Option<String>,
}

pub struct Server {
    options: OpenEnv,
    schemas: Vec<Json>,
    /// Whether it lists tools of its own, as MCP does. If not, its action is the one tool.
    lists_tools: bool,
}

struct Socket {
    stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
    lists_tools: bool,
    /// The sum of its steps'.
    reward: Option<f64>,
}

impl OpenEnv {
    pub async fn connect(&self, name: &str) -> Result<Server> {
        let described = self.action().await.with_context(|| format!("can't reach an OpenEnv server at {}", self.url.0));
        let mut action = described?;
        let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {} });
        let (_, listed) = self.begin("mcp", &list).await?;
        let mut schemas =
            Vec::from_iter(listed["data"]["result"]["tools"].as_array().into_iter().flatten().map(from_mcp));
        let lists_tools = !schemas.is_empty();
        if !lists_tools {
            // Every action has this field, which is not for a model.
            action["properties"].as_object_mut().map(|fields| fields.shift_remove("metadata"));
            let description = action.as_object_mut().and_then(|action| action.shift_remove("description"));
            schemas.push(schema(
                name,
                description.as_ref().and_then(Json::as_str).unwrap_or("Takes an action."),
                action,
            ));
        }
        Ok(Server { options: self.clone(), schemas, lists_tools })
    }

    fn route(&self, name: &str) -> String {
        let mut url = self.url.0.clone();
        url.set_path(&format!("{}/{name}", self.url.0.path().trim_end_matches('/')));
        url.into()
    }

    /// The schema of its actions.
    async fn action(&self) -> Result<Json> {
        let mut request = http_client()?.get(self.route("schema"));
        if let Some(key) = key(self.key_env.as_ref())? {
            request = request.bearer_auth(key);
        }
        let schemas: Json = request.send().await?.error_for_status()?.json().await?;
        schemas.get("action").filter(|action| action.is_object()).cloned().context("its `/schema` has no `action`")
    }

    /// Opens a session with a first message. A server that is full is asked again, since one may be about to close.
    async fn begin(&self, kind: &str, data: &Json) -> Result<(Socket, Json)> {
        loop {
            let mut request = self.route("ws").replacen("http", "ws", 1).into_client_request()?;
            if let Some(key) = key(self.key_env.as_ref())? {
                request.headers_mut().insert("authorization", format!("Bearer {key}").parse()?);
            }
            let config = WebSocketConfig::default().max_message_size(Some(MOST_BYTES));
            let (stream, _) = connect_async_with_config(request, Some(config), true).await?;
            let mut socket = Socket { stream, lists_tools: false, reward: None };
            let reply = socket.ask(kind, data).await?;
            if reply["data"]["code"] != "CAPACITY_REACHED" {
                return Ok((socket, reply));
            }
            real_timeout(Duration::from_millis(50), pending::<()>()).await;
        }
    }
}

impl Socket {
    async fn ask(&mut self, kind: &str, data: &Json) -> Result<Json> {
        // A server that has hung up may have said why, which is still there to be read.
        _ = self.stream.send(Message::text(json!({ "type": kind, "data": data }).to_string())).await;
        loop {
            let message = self.stream.next().await.context("the server hung up")??;
            ensure!(!message.is_close(), "the server hung up");
            if let Message::Text(text) = message {
                return serde_json::from_str(&text).context("its reply can't be read");
            }
        }
    }
}

#[async_trait(?Send)]
impl Host for Server {
    fn schemas(&self) -> Vec<Json> {
        self.schemas.clone()
    }

    async fn open(&self, episode: &Episode, seed: u64) -> Result<(Box<dyn Session>, String), Trouble> {
        let mut data = json!({ "seed": seed % (1 << 31) });
        episode.task.fields.as_object().into_iter().flatten().for_each(|(key, value)| data[key] = value.clone());
        let (socket, reply) = self.options.begin("reset", &data).await.map_err(Trouble::lost)?;
        if reply["type"] != "observation" {
            return Err(Trouble::own(format!("`reset` failed: {}", reply["data"]["message"])));
        }
        let opening = observed(&reply["data"]["observation"]).map_or(String::new(), |text| format!("\n\n{text}"));
        Ok((Box::new(Socket { lists_tools: self.lists_tools, ..socket }), opening))
    }
}

#[async_trait(?Send)]
impl Session for Socket {
    async fn call(&mut self, name: &str, arguments: &Json) -> Result<Reply, Trouble> {
        let named = json!({ "type": "call_tool", "tool_name": name, "arguments": arguments });
        let reply = self.ask("step", if self.lists_tools { &named } else { arguments }).await.map_err(Trouble::lost)?;
        let (data, observation) = (&reply["data"], &reply["data"]["observation"]);
        match (reply["type"].as_str(), data["code"].as_str()) {
            (Some("observation"), _) => {}
            (_, Some("VALIDATION_ERROR")) => return Ok(Reply::error(data["errors"].to_string())),
            (_, Some("EXECUTION_ERROR")) => return Ok(Reply::error(data["message"].as_str().unwrap_or_default())),
            _ => return Err(Trouble::lost(anyhow!("the server said {}", data["message"]))),
        }
        self.reward = self.reward.into_iter().chain(data["reward"].as_f64()).reduce(|sum, more| sum + more);
        let error = observation["error"]["message"].as_str().filter(|_| self.lists_tools);
        let result = mcp_text(&observation["result"]).filter(|_| self.lists_tools);
        let text = error.map(Into::into).or(result).or_else(|| observed(observation)).unwrap_or_default();
        Ok(Reply { text, failed: error.is_some(), done: data["done"] == true })
    }

    async fn reward(&mut self) -> Result<Option<f64>, Trouble> {
        _ = self.stream.close(None).await;
        Ok(self.reward)
    }
}

/// An observation's own fields, if it has any. Its metadata is for the trainer.
fn observed(observation: &Json) -> Option<String> {
    let mut fields = observation.as_object()?.clone();
    fields.shift_remove("metadata");
    (!fields.is_empty()).then(|| Json::from(fields).to_string())
}
