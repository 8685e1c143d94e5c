//! What a plug-in says about its own options, so that the core need know none by name.

use anyhow::{Result, ensure};
use url::Url;

/// Dotted keys within the plug-in's table, each with what it is. A key may be listed twice, and stands for those under it.
/// In `TABLE.*.KEY`, `*` stands for any name.
pub type Declared = &'static [(&'static str, OptionKind)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OptionKind {
    /// A file or a folder, relative to the scenario file that names it. A node's file may not change under a resumed run.
    Path,
    /// A path if it starts with `./` or `../`, or if there is something by that name. Otherwise it is left as it is.
    PathOrName,
    /// Names the environment variable that holds a secret. A scenario is saved with its run, so anything but a variable's
    /// name is refused. It is also `Operational`.
    Secret,
    /// A resumed run may change it. A sweep still tells runs apart by it, since it may move rounding or timing.
    Resumable,
    /// Decides only whether a run finishes. A resumed run may change it, and a sweep keeps its finished runs.
    Operational,
}

impl OptionKind {
    pub fn is_path(self) -> bool {
        matches!(self, Self::Path | Self::PathOrName)
    }

    pub fn may_change_on_resume(self) -> bool {
        !self.is_path()
    }

    pub fn is_operational(self) -> bool {
        matches!(self, Self::Secret | Self::Operational)
    }
}

/// For a plug-in's `url`, whose key belongs in the variable that its `key_env` names.
pub fn ensure_no_secret(url: &Url) -> Result<()> {
    let is_secret = |name: &str| ["key", "token", "secret"].iter().any(|word| name.to_lowercase().contains(word));
    ensure!(
        url.username().is_empty() && url.password().is_none() && !url.query_pairs().any(|(name, _)| is_secret(&name)),
        "`url` holds a secret, which would be saved with the run; put it in a variable, and name that in `key_env`"
    );
    Ok(())
}
