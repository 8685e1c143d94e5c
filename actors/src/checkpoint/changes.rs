//! What may and may not change when a run is resumed.

use std::{collections::BTreeSet, path::Path};

use serde_json::{Map, Value as Json};

use crate::{
    run_folder::{PHASES, SCENARIO},
    scenario::Declarations,
    types::OptionKind,
};

/// Gives the command that resumes a run as it was begun. `folder` is the run's, or that of one of its phases.
pub fn resume_advice(folder: &Path) -> String {
    let phased = folder.ancestors().take(2).find(|folder| folder.join(PHASES).exists());
    let (out, file) = phased.map_or((folder, SCENARIO), |folder| (folder, PHASES));
    let [scenario, out] = [out.join(file).as_path(), out].map(shell_word);
    format!(
        "A built-in scenario may change between releases. To go on with the run's own, run:\n  \
         rubrium run {scenario} --out {out} --resume"
    )
}

fn shell_word(path: &Path) -> String {
    let text = if path.is_empty() { ".".into() } else { path.to_string_lossy() };
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// The dotted keys in which two tables differ, but for those that a resumed run may change.
pub(crate) fn differences(then: &Json, now: &Json, place: &[&str], declarations: &Declarations) -> Vec<String> {
    if then == now || declarations.kinds(place).any(OptionKind::may_change_on_resume) {
        return Vec::new();
    }
    let keys: BTreeSet<&String> = [then, now].into_iter().filter_map(Json::as_object).flat_map(Map::keys).collect();
    if keys.is_empty() {
        return vec![place.join(".")];
    }
    keys.into_iter()
        .flat_map(|key| differences(&then[key], &now[key], &[place, &[key]].concat(), declarations))
        .collect()
}
