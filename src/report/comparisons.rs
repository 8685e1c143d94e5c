//! A sweep's tables, at equal steps and at equal tokens, from the runs that have finished so far.

use anyhow::Result;
use serde::Serialize;

use super::sources::FoundSweep;
use crate::sweep::{At, Comparison, Measured};

#[derive(Serialize)]
pub struct Table {
    sweep: String,
    /// `None` if the table is as the sweep left it.
    equal: Option<At>,
    /// How many of the sweep's runs it leaves out.
    unfinished: usize,
    #[serde(flatten)]
    comparison: Comparison,
}

pub fn read(sweeps: Vec<FoundSweep>) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for FoundSweep { folder, name, manifest } in sweeps {
        // A manifest of 0.1.0 names its metrics only in its tables.
        let tabulated = manifest.comparisons.iter().map(|table| &table.metric);
        let wanted: Vec<_> = manifest.metrics.iter().chain(tabulated).cloned().collect();
        let unfinished = manifest.runs.iter().filter(|run| !run.is_done(&folder)).count();
        let table = |equal, comparison| Table { sweep: name.clone(), equal, unfinished, comparison };
        let (measured, first) = (Measured::read(&folder, &manifest, &wanted)?, tables.len());
        for at in [At::Steps, At::Tokens] {
            tables.extend(measured.compare(at).into_iter().map(|comparison| table(Some(at), comparison)));
        }
        // What the sweep printed is there too, as with `--at end`.
        for printed in manifest.comparisons {
            let is_same =
                |Table { comparison, .. }: &Table| comparison.metric == printed.metric && comparison.at == printed.at;
            if !tables[first..].iter().any(is_same) {
                tables.push(table(None, printed));
            }
        }
    }
    Ok(tables)
}
