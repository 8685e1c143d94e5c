//! The service over HTTP: who may ask, and how much.

use std::{
    convert::Infallible,
    env,
    net::{IpAddr, TcpListener},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use hyper::{
    Method, Request, Response,
    body::{Body, Incoming},
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, ORIGIN},
    http::uri::Authority,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};
use tokio::{
    sync::Semaphore,
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    service::{Refusal, Service},
    trainers,
};

const KEY: &str = "RUBRIUM_API_KEY";
const MOST_BODY_KIB: u32 = 16 << 10;
/// For all the requests at work together. Each counts as at least `LEAST_KIB`, so there are at most 4,096.
const MOST_KIB: u32 = 256 << 10;
const LEAST_KIB: u32 = 64;
const MOST_CONNECTIONS: usize = 8192;
/// For a request's head, and then for its body.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Listener {
    socket: TcpListener,
    key: Option<String>,
}

struct Gate {
    service: Rc<Service>,
    key: Option<String>,
    room: Arc<Semaphore>,
}

impl Listener {
    /// Before any model loads, so that a port which is taken is soon known.
    pub fn bind(host: IpAddr, port: u16) -> Result<Self> {
        let key = env::var(KEY).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        ensure!(host.is_loopback() || key.is_some(), "other machines could reach {host}, so set a key in {KEY}");
        _ = rlimit::increase_nofile_limit(1 << 16);
        let socket = TcpListener::bind((host, port)).with_context(|| format!("can't listen on {host}, port {port}"))?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, key })
    }

    pub async fn serve(self, service: Rc<Service>) -> Result<()> {
        let socket = tokio::net::TcpListener::from_std(self.socket)?;
        eprintln!("serving rewards at http://{}", socket.local_addr()?);
        let gate = Rc::new(Gate { service, key: self.key, room: Semaphore::new(MOST_KIB as usize).into() });
        let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            let (place, gate) = (connections.clone().acquire_owned().await?, gate.clone());
            let Ok((stream, _)) = socket.accept().await else {
                // It is out of files, until some connection closes.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            _ = stream.set_nodelay(true);
            spawn_local(async move {
                let respond = service_fn(|request| async { Ok::<_, Infallible>(respond(gate.answer(request).await)) });
                let mut server = http1::Builder::new();
                server.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
                _ = server.serve_connection(TokioIo::new(stream), respond).await;
                drop(place);
            });
        }
    }
}

fn respond(answer: Result<Json, Refusal>) -> Response<String> {
    let (status, body) = answer.map_or_else(|refusal| (refusal.status, refusal.body), |body| (200, body));
    let response = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    response.body(body.to_string()).expect("the status is a valid one")
}

impl Gate {
    async fn answer(&self, request: Request<Incoming>) -> Result<Json, Refusal> {
        let (head, body) = request.into_parts();
        self.admit(&head.headers)?;
        let path = head.uri.path().to_owned();
        match (head.method, &*path) {
            (Method::GET, "/health") => return Ok(json!({})),
            (Method::GET, "/pools") => return Ok(json!(self.service.scorer.pools)),
            (Method::POST, "/score" | "/openrlhf" | "/slime") => {}
            _ => return Err(Refusal::new(404, "POST to /score, /openrlhf or /slime, or GET /pools or /health")),
        }
        let too_large = || Refusal::new(413, format!("a request can have at most {} MiB", MOST_BODY_KIB >> 10));
        let kib = body.size_hint().exact().map_or(MOST_BODY_KIB.into(), |bytes| bytes.div_ceil(1024));
        let kib = u32::try_from(kib).ok().filter(|&kib| kib <= MOST_BODY_KIB).ok_or_else(too_large)?;
        let room = self.room.clone().try_acquire_many_owned(kib.max(LEAST_KIB));
        let room = room.map_err(|_| Refusal::new(429, "too many requests are at work"))?;
        let read = timeout(PATIENCE, Limited::new(body, (kib as usize) << 10).collect()).await;
        let bytes = read.map_err(|_| Refusal::new(408, "the request came too slowly"))?.map_err(|_| too_large())?;
        let (request, service) = (serde_json::from_slice(&bytes.to_bytes()), self.service.clone());
        let request = request.context("the request is not JSON")?;
        // It goes on if its caller hangs up, who then finds the reply on asking again.
        let work = spawn_local(async move {
            let _room = room;
            match &*path {
                "/openrlhf" => trainers::openrlhf(&service, request).await,
                "/slime" => trainers::slime(&service, request).await,
                _ => service.score(request).await,
            }
        });
        work.await.map_err(|error| Refusal::new(500, error))?
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let Some(key) = &self.key else {
            // A web page can send requests to this machine, even under a name of its own that leads here.
            let host = header(HOST).and_then(|host| host.parse::<Authority>().ok());
            let is_local = |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            let is_program = !headers.contains_key(ORIGIN) && host.is_some_and(|host| is_local(host.host()));
            return is_program
                .then_some(())
                .ok_or_else(|| Refusal::new(403, format!("this caller needs a key: set {KEY}")));
        };
        // A trainer that takes only an address can give the key as its password.
        let given = match header(AUTHORIZATION).and_then(|value| value.split_once(' ')) {
            Some(("Bearer", key)) => key.into(),
            Some(("Basic", pair)) => {
                let pair = BASE64_STANDARD.decode(pair).unwrap_or_default();
                pair.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default().to_vec()
            }
            _ => Vec::new(),
        };
        // Digests, so that the time this takes tells nothing of the key.
        (Sha256::digest(given) == Sha256::digest(key))
            .then_some(())
            .ok_or_else(|| Refusal::new(401, "the key is wrong"))
    }
}
