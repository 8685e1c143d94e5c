//! Corpus to search: a folder of documents, or those that come with each task.

use std::{cell::OnceCell, fs, num::NonZeroUsize, path::Path};

use anyhow::{Context, Result, bail, ensure};
use bm25::{Document, Language, SearchEngine, SearchEngineBuilder};
use rubrium_actors::Task;
use serde::Deserialize;
use serde_json::Value as Json;
use unicode_segmentation::UnicodeSegmentation;

const EXTENSIONS: [&str; 3] = ["txt", "md", "rst"];
const DEEPEST_FOLDER: usize = 32;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Corpus {
    field: String,
    /// A folder of documents.
    path: Option<String>,
    pub most: NonZeroUsize,
    /// A document is cut into passages of about this many characters, between sentences.
    characters: NonZeroUsize,
    #[serde(skip)]
    index: OnceCell<SearchEngine<usize>>,
}

impl Default for Corpus {
    fn default() -> Self {
        let [most, characters] = [10, 1000].map(|count| NonZeroUsize::new(count).expect("not zero"));
        Self { field: "passages".into(), path: None, most, characters, index: OnceCell::new() }
    }
}

/// The index gives equals in any order, so all that tie with the last are fetched, and put in the folder's order.
fn search(index: &SearchEngine<usize>, query: &str, most: usize) -> Vec<String> {
    let mut limit = most.saturating_add(1);
    let mut found = index.search(query, limit);
    while found.len() == limit && found[limit - 1].score == found[most - 1].score {
        limit = limit.saturating_mul(4);
        found = index.search(query, limit);
    }
    found.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.document.id.cmp(&b.document.id)));
    found.into_iter().map(|found| found.document.contents).collect()
}

fn indexed(passages: Vec<String>) -> SearchEngine<usize> {
    let documents = passages.into_iter().enumerate().map(|(n, text)| Document::new(n, text));
    SearchEngineBuilder::with_documents(Language::English, documents).build()
}

impl Corpus {
    pub fn has_folder(&self) -> bool {
        self.path.is_some()
    }

    pub fn prepare(&self) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| self.index.get().is_none()) else { return Ok(()) };
        let mut passages = Vec::new();
        self.read_folder(Path::new(path), 0, &mut passages)?;
        ensure!(!passages.is_empty(), "{path} holds no text in files ending in {}", EXTENSIONS.join(", "));
        _ = self.index.set(indexed(passages));
        Ok(())
    }

    pub fn check_task(&self, task: &Task) -> Result<()> {
        if self.has_folder() { Ok(()) } else { self.of_task(task).map(drop) }
    }

    /// The best matches by BM25.
    pub fn search(&self, task: &Task, query: &str) -> Result<Vec<String>> {
        let mut found = match self.index.get() {
            Some(index) => search(index, query, self.most.get()),
            None => search(&indexed(self.of_task(task)?), query, self.most.get()),
        };
        found.truncate(self.most.get());
        Ok(found)
    }

    pub fn of_task(&self, task: &Task) -> Result<Vec<String>> {
        let field = &self.field;
        let text = |passage: &Json| {
            let text = [passage, &passage["text"], &passage["content"]].into_iter().find_map(Json::as_str);
            Ok(text.with_context(|| format!("each of `{field}` must be text, or have a `text`"))?.to_owned())
        };
        match &task.fields[field] {
            Json::Array(passages) => passages.iter().map(text).collect(),
            Json::Null => bail!("has no `{field}`; add them, or give the `path` of a folder to search"),
            passage => Ok(vec![text(passage)?]),
        }
    }

    fn read_folder(&self, folder: &Path, depth: usize, passages: &mut Vec<String>) -> Result<()> {
        ensure!(depth < DEEPEST_FOLDER, "{} is more than {DEEPEST_FOLDER} folders deep", folder.display());
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.with_context(|| format!("can't read {}", folder.display()))?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries.into_iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')) {
            let path = entry.path();
            if entry.file_type()?.is_dir() {
                self.read_folder(&path, depth + 1, passages)?;
            } else if path
                .extension()
                .is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
            {
                let text = fs::read_to_string(&path).with_context(|| format!("can't read {}", path.display()))?;
                passages.extend(cut(&text.trim_start_matches('\u{feff}').replace("\r\n", "\n"), self.characters.get()));
            }
        }
        Ok(())
    }
}

/// A sentence that is too long alone is cut between words.
fn cut(text: &str, most: usize) -> Vec<String> {
    let pieces = crate::checks::sentence::split(text).flat_map(|sentence| match sentence.chars().count() > most {
        true => sentence.split_word_bounds().collect(),
        false => vec![sentence],
    });
    let (mut passages, mut room) = (vec![String::new()], most);
    for piece in pieces {
        let length = piece.chars().count();
        if length > room {
            passages.push(String::new());
            room = most;
        }
        room = room.saturating_sub(length);
        passages.last_mut().expect("starts with one").push_str(piece);
    }
    passages.iter().map(|passage| passage.trim().to_owned()).filter(|passage| !passage.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn cutting_loses_nothing_and_keeps_to_the_limit(text in "([A-Cé]{1,6}(\\. | |\n)){0,60}", most in 8..60usize) {
            let passages = cut(&text, most);
            let letters = |text: &str| text.split_whitespace().collect::<String>();
            prop_assert_eq!(letters(&passages.concat()), letters(&text));
            prop_assert!(passages.iter().all(|passage| passage.chars().count() <= most));
        }
    }
}
