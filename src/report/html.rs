//! Puts the data, the scripts and the styles into one file.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Serialize;
use sha2::{Digest, Sha256};

const OPENING: &str = "<!doctype html>\n<!-- Written by rubrium report -->\n";

const STYLE: &str = concat!(include_str!("vendor/uPlot.min.css"), include_str!("page/style.css"));

const LIBRARIES: &str = concat!(
    "/* uPlot\n",
    include_str!("vendor/uPlot.LICENSE"),
    "*/\n",
    include_str!("vendor/uPlot.iife.min.js"),
    "\n/* dagre\n",
    include_str!("vendor/dagre.LICENSE"),
    "*/\n",
    include_str!("vendor/dagre.min.js"),
);

/// One module, whose parts share a scope.
const SCRIPT: &str = concat!(
    include_str!("page/dom.js"),
    include_str!("page/format.js"),
    include_str!("page/runs.js"),
    include_str!("page/summary.js"),
    include_str!("page/curves.js"),
    include_str!("page/wiring.js"),
    include_str!("page/timeline.js"),
    include_str!("page/verdicts.js"),
    include_str!("page/episode.js"),
    include_str!("page/explorer.js"),
    include_str!("page/criteria.js"),
    include_str!("page/main.js"),
);

/// Only an earlier report is written over.
pub fn check_replaceable(out: &Path) -> Result<()> {
    let mut opening = Vec::new();
    let is_safe = !out.is_file() || {
        File::open(out)?.take(OPENING.len() as u64).read_to_end(&mut opening)?;
        OPENING.as_bytes().starts_with(&opening)
    };
    ensure!(is_safe, "{} already exists, and is not a report; choose another --out", out.display());
    Ok(())
}

/// No text of the data's reaches the markup: the scripts read it from a JSON block that it can't close.
pub fn render(data: &impl Serialize) -> Result<String> {
    let data = serde_json::to_string(data)?.replace('<', "\\u003c");
    // A browser hashes what it has parsed, where every line ends in a bare line feed.
    let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text.replace("\r\n", "\n")));
    let [style, libraries, script] = [STYLE, LIBRARIES, SCRIPT].map(hash);
    Ok(format!(
        r#"{OPENING}<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src 'sha256-{style}'; script-src 'sha256-{libraries}' 'sha256-{script}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Rubrium report</title>
<style>{STYLE}</style>
<body>
<noscript>This report is drawn by scripts that it holds. It makes no network request.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{LIBRARIES}</script>
<script type="module">{SCRIPT}</script>
</html>
"#
    ))
}
