//! Which of a dataset's files make up a split, by the rules of the `datasets` library.

use std::{collections::BTreeSet, path::Path, sync::LazyLock};

use anyhow::{Result, ensure};
use regex::Regex;

/// Each split, and then its other names.
const SPLITS: [&[&str]; 3] =
    [&["train", "training"], &["validation", "valid", "dev", "val"], &["test", "testing", "eval", "evaluation"]];
const NOT_DATA: [&str; 4] = ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];

pub(super) fn files_of_split(files: impl Iterator<Item = String>, split: &str) -> Result<Vec<String>> {
    let is_hidden = |part: &str| part.starts_with('.') || part.starts_with("__") || NOT_DATA.contains(&part);
    let mut files: Vec<String> = files.filter(|file| !file.split('/').any(is_hidden)).collect();
    files.sort();
    let all_of = |is_wanted: &dyn Fn(&str) -> bool| {
        Some(files.iter().filter(|file| is_wanted(file)).cloned().collect::<Vec<_>>()).filter(|all| !all.is_empty())
    };
    let names = SPLITS.into_iter().find(|names| names.contains(&split)).unwrap_or_default();
    let has_splits = files.iter().any(|file| shard_of(file).is_some() || is_named(file, &SPLITS.concat()));
    let chosen = all_of(&|file| shard_of(file) == Some(split))
        .or_else(|| all_of(&|file| names.first() != Some(&split) && is_named(file, &[split])))
        .or_else(|| all_of(&|file| is_named(file, names)))
        .or_else(|| all_of(&|_| split == "train" && !has_splits))
        .unwrap_or_default();
    files.truncate(10);
    ensure!(!chosen.is_empty(), "no file is named after the split `{split}`; name another, or a file: {files:?}");
    let sets: BTreeSet<_> = chosen
        .iter()
        .map(Path::new)
        .map(|file| file.with_file_name("*").with_extension(file.extension().unwrap_or_default()))
        .collect();
    ensure!(sets.len() == 1, "the split `{split}` is in several places; name a folder or a file: {sets:?}");
    Ok(chosen)
}

/// The split of a file such as `data/train_sft-00000-of-00002.parquet`.
fn shard_of(file: &str) -> Option<&str> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^data/([^/]+)-\d{5}-of-\d{5}").expect("valid"));
    Some(SHARD.captures(file)?.get(1)?.as_str())
}

/// A folder that names a split decides it for all its files.
fn is_named(file: &str, names: &[&str]) -> bool {
    let folder = file.rsplit_once('/').map_or("", |(folder, _)| folder);
    match shard_of(file) {
        Some(split) => names.contains(&split),
        None if has_word(folder, &SPLITS.concat()) => has_word(folder, names),
        None => has_word(file, names),
    }
}

fn has_word(path: &str, words: &[&str]) -> bool {
    let is_break = |c: char| c.is_ascii_digit() || "/-._ ".contains(c);
    let stands_alone = |(start, word): (usize, &str)| {
        path[..start].chars().next_back().is_none_or(is_break)
            && path[start + word.len()..].chars().next().is_none_or(is_break)
    };
    words.iter().any(|word| path.match_indices(word).any(stands_alone))
}

#[test]
fn splits_have_the_files_that_datasets_gives_them() {
    let shards = "data/train-00000-of-00001.parquet data/train_sft-00000-of-00001.parquet";
    let cases = [
        ("train.jsonl train_2.jsonl train3.jsonl pretrain.jsonl", "train", "train.jsonl train3.jsonl train_2.jsonl"),
        ("x_train.parquet x_test.parquet", "train", "x_train.parquet"),
        ("training.csv val.csv", "validation", "val.csv"),
        ("train.csv validation.csv", "val", "validation.csv"),
        ("dev.csv val.csv", "dev", "dev.csv"),
        ("train/test_1.csv test/a.csv", "test", "test/a.csv"),
        ("a.json b.json dataset_infos.json .cache/c.json", "train", "a.json b.json"),
        ("hard_set.csv train.csv", "hard_set", "hard_set.csv"),
        (shards, "train", "data/train-00000-of-00001.parquet"),
        (shards, "train_sft", "data/train_sft-00000-of-00001.parquet"),
        ("a.csv test.csv", "train", "refused"),
    ];
    for (files, split, expected) in cases {
        let chosen = files_of_split(files.split(' ').map(String::from), split);
        assert_eq!(chosen.map_or("refused".into(), |files| files.join(" ")), expected, "{files}");
    }
}
