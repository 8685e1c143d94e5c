//! Puts the data, the scripts and the styles into one file.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};

use super::Page;

pub const OPENING: &str = "<!doctype html>\n<!-- Written by rubrium report -->\n";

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
    include_str!("page/terms.js"),
    include_str!("page/address.js"),
    include_str!("page/place.js"),
    include_str!("page/live.js"),
    include_str!("page/summary.js"),
    include_str!("page/comparisons.js"),
    include_str!("page/curves.js"),
    include_str!("page/wires.js"),
    include_str!("page/wiring.js"),
    include_str!("page/timeline.js"),
    include_str!("page/verdicts.js"),
    include_str!("page/episode.js"),
    include_str!("page/explorer.js"),
    include_str!("page/criteria.js"),
    include_str!("page/across.js"),
    include_str!("page/main.js"),
);

/// No text of the data's reaches the markup: the scripts read it from a JSON block that it can't close.
pub fn render(page: &Page) -> Result<String> {
    let images = if page.beacon.is_some() { "data: 'self' file:" } else { "data:" };
    let data = serde_json::to_string(page)?.replace('<', "\\u003c");
    // A browser hashes what it has parsed, where every line ends in a bare line feed.
    let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text.replace("\r\n", "\n")));
    let [style, libraries, script] = [STYLE, LIBRARIES, SCRIPT].map(hash);
    Ok(format!(
        r#"{OPENING}<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; img-src {images}; style-src 'sha256-{style}'; script-src 'sha256-{libraries}' 'sha256-{script}'">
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
