//! Writes the results, for a terminal and for a spreadsheet.

use std::path::Path;

use anyhow::Result;

use super::{Comparison, Plan, interval::Estimate};

pub fn of_plan(plan: &Plan, sweep: &Path) -> String {
    let rows = plan.variants.iter().map(|variant| {
        let done = variant.finished_seeds(sweep).count();
        let done = format!("{done} of {} seeds done", variant.seeds.end - variant.seeds.start);
        vec![variant.label.clone(), done, sweep.join(&variant.folder).display().to_string()]
    });
    align(&rows.collect::<Vec<_>>(), 3)
}

pub fn of_results(comparisons: &[Comparison]) -> String {
    let table = |Comparison { metric, at, note, rows }: &Comparison| {
        let largest = rows.iter().filter_map(|row| row.value).map(|value| value.mean.abs()).fold(0.0, f64::max);
        // Four figures in the largest mean.
        let places = if largest > 0.0 { (3.0 - largest.log10().floor()).clamp(0.0, 12.0) as usize } else { 3 };
        let margin = |estimate: Estimate| estimate.margin.map_or(String::new(), |half| format!(" ± {half:.places$}"));
        let header = ["", "seeds", "mean ± 95%", "against the first", "step", "tokens"].map(String::from).to_vec();
        let rows = rows.iter().map(|row| {
            let cells = [
                Some(row.label.clone()),
                Some(row.seeds.to_string()),
                row.value.map(|value| format!("{:.places$}{}", value.mean, margin(value))),
                row.difference.map(|value| format!("{:+.places$}{}", value.mean, margin(value))),
                row.step.map(|step| ((step * 10.0).round() / 10.0).to_string()),
                row.tokens.map(|tokens| format!("{tokens:.0}")),
            ];
            cells.map(|cell| cell.unwrap_or("-".into())).to_vec()
        });
        let note = note.as_ref().map_or(String::new(), |note| format!("{note}\n"));
        format!("{metric} at {at}\n{}{note}\n", align(&[header].into_iter().chain(rows).collect::<Vec<_>>(), 1))
    };
    comparisons.iter().map(table).collect()
}

/// The first `left` columns are set to the left, and the rest to the right.
fn align(rows: &[Vec<String>], left: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let pad = |(n, (cell, &width)): (usize, (&String, &usize))| {
        let cell = cell.replace(char::is_control, " ");
        if n < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
    };
    let line = |row: &Vec<String>| row.iter().zip(&widths).enumerate().map(pad).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}

pub fn write_csv(path: &Path, plan: &Plan, comparisons: &[Comparison]) -> Result<()> {
    let mut csv = csv::Writer::from_path(path)?;
    let columns = "metric seeds mean low high difference difference_low difference_high step tokens".split(' ');
    csv.write_record(["scenario"].into_iter().chain(plan.keys.iter().map(String::as_str)).chain(columns).map(as_text))?;
    let bounds = |estimate: Option<Estimate>| match estimate {
        Some(Estimate { mean, margin }) => [Some(mean), margin.map(|half| mean - half), margin.map(|half| mean + half)],
        None => [None; 3],
    };
    for comparison in comparisons {
        for (variant, row) in plan.variants.iter().zip(&comparison.rows) {
            let names = [&variant.scenario].into_iter().chain(&variant.values).chain([&comparison.metric]);
            let numbers =
                [&[Some(row.seeds as f64)][..], &bounds(row.value), &bounds(row.difference), &[row.step, row.tokens]];
            let numbers = numbers.concat().into_iter().map(|number| number.map_or(String::new(), |n| n.to_string()));
            csv.write_record(names.map(|name| as_text(name)).chain(numbers))?;
        }
    }
    Ok(csv.flush()?)
}

/// An apostrophe keeps a spreadsheet from running the cell as a formula.
fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']) && !cell.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{cell}") } else { cell.into() }
}
