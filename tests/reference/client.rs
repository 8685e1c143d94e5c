//! Asks `server.py`. One Python process serves all of a binary's tests, since it is slow to start.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::{LazyLock, Mutex},
};

use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

static SERVER: LazyLock<Mutex<Child>> = LazyLock::new(|| {
    let root =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().find(|folder| folder.join("Makefile").exists()).unwrap();
    let mut python = Command::new(root.join(".venv/bin/python"));
    python.arg(root.join("tests/reference/server.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
    Mutex::new(python.spawn().expect("`make test` installs Python's side of the tests"))
});

pub fn ask<T: DeserializeOwned>(operation: &str, arguments: Json) -> T {
    let mut reply = String::new();
    {
        let mut server = SERVER.lock().unwrap();
        server.stdin.as_mut().unwrap().write_all(format!("{}\n", json!([operation, arguments])).as_bytes()).unwrap();
        BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut reply).unwrap();
    }
    serde_json::from_str::<Result<T, String>>(&reply).unwrap().unwrap_or_else(|traceback| panic!("{traceback}"))
}

/// The folder of one of the models in `models.py`.
pub fn fixture(name: &str) -> String {
    ask("fixture", json!({ "name": name }))
}
