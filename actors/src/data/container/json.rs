//! JSON Lines and JSON arrays. Rows are only cut apart here, so that they can be parsed on other cores.

use std::{
    io::{BufRead, Read},
    sync::LazyLock,
};

use anyhow::{Result, bail, ensure};
use regex::{Captures, Regex, bytes};
use serde_json::Value as Json;

use super::{Container, MOST_ROW_BYTES, Text, check_size};

/// JSON, or what Python writes for it: half of a surrogate pair becomes U+FFFD, and `NaN` is null.
pub fn parse_json(text: &str) -> serde_json::Result<Json> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|NaN"#).expect("valid"));
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F][[:xdigit:]]{2})|\\.").expect("valid")
    });
    let escape = |found: &Captures| if found.get(1).is_some() { r"\ufffd".to_owned() } else { found[0].to_owned() };
    let token = |found: &Captures| match &found[0] {
        "NaN" => "null".to_owned(),
        string => ESCAPE.replace_all(string, escape).into_owned(),
    };
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&TOKEN.replace_all(text, token)))
}

pub(super) fn open(text: Text) -> Result<Box<dyn Container>> {
    let mut reader = Reader { text, line: 1 };
    if reader.skip_to_results()? {
        return Ok(Box::new(Array { reader, is_closed: false, is_nested: true }));
    } else if reader.skip_blanks()? != Some(b'[') {
        return Ok(Box::new(Lines(reader)));
    }
    reader.text.consume(1);
    Ok(Box::new(Array { reader, is_closed: false, is_nested: false }))
}

struct Reader {
    text: Text,
    line: usize,
}

impl Reader {
    /// simple-evals, which runs HealthBench, saves one indented object, with its rows after all its pages of HTML.
    fn skip_to_results(&mut self) -> Result<bool> {
        static START: LazyLock<bytes::Regex> =
            LazyLock::new(|| bytes::Regex::new(r#"^\{\r?\n +"score": .*\n +"metrics": "#).expect("valid"));
        if !START.is_match(self.text.fill_buf()?) {
            return Ok(false);
        }
        let mut line = Vec::new();
        while line.trim_ascii() != br#""example_level_metadata": ["# {
            line.clear();
            let count = self.text.by_ref().take(MOST_ROW_BYTES as u64).read_until(b'\n', &mut line)?;
            ensure!(count > 0, "it looks like simple-evals' results, but has no rows under `example_level_metadata`");
            self.line += 1;
        }
        Ok(true)
    }

    /// Returns the byte that comes next.
    fn skip_blanks(&mut self) -> Result<Option<u8>> {
        loop {
            match self.text.fill_buf()?.first() {
                Some(byte) if byte.is_ascii_whitespace() => self.line += usize::from(*byte == b'\n'),
                next => return Ok(next.copied()),
            }
            self.text.consume(1);
        }
    }
}

struct Lines(Reader);

impl Lines {
    /// Reads on to the end of an object that is laid out over several lines.
    fn read_indented(&mut self, row: &mut Vec<u8>) -> Result<()> {
        let mut scan = Scan { depth: 1, ..Scan::default() };
        while scan.depth > 0 {
            let start = row.len();
            check_size(start)?;
            let count = self.0.text.by_ref().take(MOST_ROW_BYTES as u64).read_until(b'\n', row)?;
            ensure!(count > 0, "not JSON: the file ends inside the object");
            row[start..].iter().for_each(|&byte| _ = scan.ends_item(byte));
            self.0.line += 1;
        }
        Ok(())
    }
}

impl Container for Lines {
    fn next(&mut self, line: &mut usize) -> Result<Option<Vec<u8>>> {
        let Some(_) = self.0.skip_blanks()? else { return Ok(None) };
        *line = self.0.line;
        self.0.line += 1;
        let mut row = Vec::new();
        self.0.text.by_ref().take(MOST_ROW_BYTES as u64 + 1).read_until(b'\n', &mut row)?;
        if row.trim_ascii() == b"{" {
            self.read_indented(&mut row)?;
        }
        row.pop_if(|last| *last == b'\n');
        Ok(Some(row))
    }
}

struct Array {
    reader: Reader,
    is_closed: bool,
    /// Whether it is part of an object, whose end follows it.
    is_nested: bool,
}

impl Container for Array {
    fn next(&mut self, line: &mut usize) -> Result<Option<Vec<u8>>> {
        let next = self.reader.skip_blanks()?;
        *line = self.reader.line;
        if self.is_closed {
            ensure!(next.is_none() || self.is_nested, "not JSON: there is more after the array's end");
            return Ok(None);
        }
        let (mut row, mut scan) = (Vec::new(), Scan::default());
        loop {
            let bytes = self.reader.text.fill_buf()?;
            if bytes.is_empty() {
                bail!("not JSON: the file ends inside the array");
            }
            let end = bytes.iter().position(|&byte| scan.ends_item(byte));
            let length = end.unwrap_or(bytes.len());
            row.extend_from_slice(&bytes[..length]);
            self.is_closed = end.is_some_and(|end| bytes[end] == b']');
            self.reader.text.consume(length + usize::from(end.is_some()));
            check_size(row.len())?;
            if end.is_some() {
                self.reader.line += scan.lines;
                return if row.is_empty() && self.is_closed { self.next(line) } else { Ok(Some(row)) };
            }
        }
    }
}

/// Looks for the comma or the bracket that ends an item.
#[derive(Default)]
struct Scan {
    depth: usize,
    lines: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Scan {
    fn ends_item(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.in_string = !self.in_string,
            b'\\' => self.is_escaped = true,
            _ if self.in_string => {}
            b'\n' => self.lines += 1,
            b',' | b']' if self.depth == 0 => return true,
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        false
    }
}
