//! HTTP on loopback, for the servers that tests make up.

use std::{
    collections::HashMap,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

pub struct Request {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

/// A status, whole lines of headers, and a body.
pub type Response = (u16, String, Vec<u8>);

/// Each connection has a thread. With no response, it hangs up.
pub fn serve(respond: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static) -> SocketAddr {
    let (listener, respond) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(respond));
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let respond = respond.clone();
            thread::spawn(move || {
                while let Some((status, headers, body)) = read(&mut stream).and_then(|request| respond(&request)) {
                    let head = format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n", body.len());
                    _ = stream.write_all(&[head.into_bytes(), body].concat());
                }
            });
        }
    });
    address
}

fn read(stream: &mut TcpStream) -> Option<Request> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 8192]);
    loop {
        let count = stream.read(&mut chunk).ok().filter(|&count| count > 0)?;
        bytes.extend(&chunk[..count]);
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(&bytes).unwrap() else { continue };
        let pair = |header: &httparse::Header| (header.name.into(), String::from_utf8_lossy(header.value).into());
        let (method, path, headers) = (head.method?.into(), head.path?.into(), head.headers.iter().map(pair).collect());
        let mut request = Request { method, path, headers, body: bytes.split_off(start) };
        let left = request.header("content-length").parse().unwrap_or(0) - request.body.len() as u64;
        return (stream.take(left).read_to_end(&mut request.body).ok()? as u64 == left).then_some(request);
    }
}
