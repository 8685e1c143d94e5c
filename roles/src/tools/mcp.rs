//! The tools of an MCP server, over stdio or streamable HTTP.

use std::rc::Rc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use rmcp::{
    RoleClient, ServiceError, ServiceExt,
    model::CallToolRequestParams,
    service::RunningService,
    transport::{
        StreamableHttpClientTransport, TokioChildProcess, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use rubrium_actors::{Episode, broken};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::process::Command;

use super::host::{Address, Host, MOST_BYTES, Reply, Session, Trouble, from_mcp, http_client, key, mcp_text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mcp {
    /// A program and its arguments.
    #[serde(default)]
    command: Vec<String>,
    /// A script, which becomes the command's last argument.
    path: Option<String>,
    url: Option<Address>,
    key_env: Option<String>,
}

#[derive(Clone)]
pub struct Client {
    service: Rc<RunningService<RoleClient, ()>>,
    schemas: Rc<[Json]>,
}

impl Mcp {
    pub fn problems(&self) -> Vec<String> {
        broken([
            (self.command.is_empty() == self.url.is_some(), "it needs either a `command` or a `url`"),
            (self.path.is_none() || self.url.is_none(), "`path` goes with a `command`"),
            (self.key_env.is_none() || self.url.is_some(), "`key_env` goes with a `url`"),
        ])
    }

    pub async fn connect(&self) -> Result<Client> {
        let service = if let Some(Address(url)) = &self.url {
            let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
                .max_concurrent_requests(1024)
                .max_json_response_size(MOST_BYTES);
            config.auth_header = key(self.key_env.as_ref())?;
            let transport = StreamableHttpClientTransport::with_client(http_client()?, config);
            ().serve(transport).await.with_context(|| format!("can't reach an MCP server at {url}"))?
        } else {
            let program = &self.command[0];
            let mut command = Command::new(program);
            // In a group of its own, so that Ctrl-C lets the step finish.
            command.args(self.command[1..].iter().chain(&self.path)).kill_on_drop(true).process_group(0);
            let transport = TokioChildProcess::new(command).with_context(|| format!("can't start `{program}`"))?;
            ().serve(transport).await.with_context(|| format!("`{program}` doesn't answer as an MCP server"))?
        };
        let tools = service.list_all_tools().await.context("it doesn't list its tools")?;
        Ok(Client { schemas: tools.iter().map(|tool| from_mcp(&json!(tool))).collect(), service: service.into() })
    }
}

#[async_trait(?Send)]
impl Host for Client {
    fn schemas(&self) -> Vec<Json> {
        self.schemas.to_vec()
    }

    fn is_over(&self) -> bool {
        self.service.is_transport_closed()
    }

    async fn open(&self, _: &Episode, _: u64) -> Result<(Box<dyn Session>, String), Trouble> {
        Ok((Box::new(self.clone()), String::new()))
    }
}

#[async_trait(?Send)]
impl Session for Client {
    async fn call(&mut self, name: &str, arguments: &Json) -> Result<Reply, Trouble> {
        let mut call = CallToolRequestParams::new(name.to_owned());
        call.arguments = arguments.as_object().cloned();
        match self.service.call_tool(call).await.map(|result| json!(result)) {
            Ok(result) => {
                let text = mcp_text(&result).or(result.get("structuredContent").map(Json::to_string));
                Ok(Reply { text: text.unwrap_or_default(), failed: result["isError"] == true, done: false })
            }
            Err(ServiceError::McpError(error)) => Ok(Reply::error(error.message)),
            Err(error) => Err(Trouble::lost(error)),
        }
    }
}
