//! Users' own task files: every shape, in every container.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::Command,
    thread,
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rubrium::{Task, data::read_rows};
use serde_json::{Value as Json, json};

use crate::support::{Lab, assert_mentions, column, task, tasks, with};

const ANY_RUBRIC: &str = "nodes.base.optional=true";

/// A task's parts, less those that it lacks.
fn parts(task: &Task) -> Json {
    let turns: Vec<_> = task.messages.iter().map(|turn| format!("{}: {}", turn.role, turn.content)).collect();
    let rubric: Vec<_> =
        task.rubric.iter().map(|one| format!("{:+} {} {:?}", one.weight, one.text, one.tags)).collect();
    let mut parts = json!({
        "id": task.id, "turns": turns, "rubric": rubric, "tags": task.tags, "completion": task.completion,
        "ground_truth": task.ground_truth, "preference": task.preference,
    });
    parts.as_object_mut().unwrap().retain(|_, part| !part.is_null() && *part != json!([]));
    parts
}

fn data(lab: &Lab, file: &str) -> String {
    format!("run.data={}", lab.path(file).display())
}

fn load(lab: &Lab, file: &str, settings: &[&str]) -> Json {
    let (_, loaded) = lab.load(&[&[&data(lab, file), ANY_RUBRIC], settings].concat()).unwrap();
    loaded.train.iter().map(|task| parts(&task.unwrap())).collect()
}

/// Has pyarrow and Python's `csv` copy each JSON Lines file.
fn write_tables(lab: &Lab) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(root.join(".venv/bin/python"));
    assert!(python.arg(root.join("tests/reference/write_table.py")).arg(lab.path("")).status().unwrap().success());
}

fn said(role: &str, content: &str) -> Json {
    json!({ "role": role, "content": content })
}

/// For each shape: its rows, and their tasks.
fn shapes() -> Json {
    let (hi, hello, bye) = (said("user", "Hi"), said("assistant", "Hello"), said("assistant", "Bye"));
    json!({
        "healthbench": [
            [{ "prompt_id": "h", "prompt": [hi, hello, said("user", "头疼, \"bad\"\nhelp")], "example_tags": ["theme:x"],
               "ideal_completions_data": null,
               "rubrics": [{ "criterion": "Asks", "points": 5, "tags": ["axis:a"] },
                           { "criterion": "Scares", "points": -3, "tags": [] }] }],
            [{ "id": "h", "turns": ["user: Hi", "assistant: Hello", "user: 头疼, \"bad\"\nhelp"], "tags": ["theme:x"],
               "rubric": ["+5 Asks [\"axis:a\"]", "-3 Scares []"] }],
        ],
        "verl": [
            [{ "prompt": [hi], "data_source": "med", "extra_info": { "index": 0 }, "reward_model": {
                "ground_truth": "42", "rubrics": [{ "criterion": "Right", "points": 0.7, "tags": { "verifier": "llm" } }] } },
             { "prompt": [hi], "data_source": null, "extra_info": null,
               "reward_model": { "ground_truth": "", "rubrics": [] } }],
            [{ "id": "row-1", "turns": ["user: Hi"], "rubric": ["+0.7 Right [\"verifier:llm\"]"],
               "tags": ["data_source:med"], "ground_truth": "42" },
             { "id": "row-2", "turns": ["user: Hi"] }],
        ],
        "rubrichub": [
            [{ "prompt": "[{\"a\": 1}] is what?", "Rubrics": [{ "criterion": "Kind", "points": " 10" }] }],
            [{ "id": "row-1", "turns": ["user: [{\"a\": 1}] is what?"], "rubric": ["+10 Kind []"] }],
        ],
        "rar": [
            [{ "question": "Why?", "reference_answer": "{\"so\":  1}", "rubric": [
                { "title": "A", "description": "Essential Criteria: Says so.", "weight": 5 },
                { "title": "B", "description": "Pitfall Criteria: Avoids lies.", "weight": -2 }] }],
            [{ "id": "row-1", "turns": ["user: Why?"], "completion": "{\"so\":  1}",
               "rubric": ["+5 Says so. [\"essential\"]", "+2 Avoids lies. [\"pitfall\"]"] }],
        ],
        "openrubrics": [
            [{ "instruction": "Go", "response_a": "A", "response_b": "B", "winner": "response_b",
               "rubric": "1. Is short. [Hard Rule]\n\n2. Is 好 [Principle]" }],
            [{ "id": "row-1", "turns": ["user: Go"], "preference": ["B", "A"],
               "rubric": ["+2 Is short. [\"hard_rule\"]", "+1 Is 好 [\"principle\"]"] }],
        ],
        "researchqa": [
            [{ "id": "q", "query": "How?", "general_domain": "Life", "rubric": [{ "rubric_item": "Cites?", "type": ["Citation"] }] }],
            [{ "id": "q", "turns": ["user: How?"], "rubric": ["+1 Cites? [\"Citation\"]"], "tags": ["general_domain:Life"] }],
        ],
        "writingbench": [
            [{ "index": 16, "domain1": "Law", "query": "写", "checklist": [{ "name": "Flow", "criteria_description": "Reads well.",
               "1-2": "a", "3-4": "b", "5-6": "c", "7-8": "d", "9-10": "e" }] }],
            [{ "id": "16", "turns": ["user: 写"], "tags": ["domain1:Law"],
               "rubric": ["+1 Flow: Reads well.\n1-2: a\n3-4: b\n5-6: c\n7-8: d\n9-10: e []"] }],
        ],
        "ifeval": [
            [{ "key": "7", "prompt": "Go", "instruction_id_list": ["punctuation:no_comma", "length_constraints:number_words"],
               "kwargs": [{ "relation": null, "num_words": null, "N": null }, { "relation": "at least", "num_words": 3.0, "N": null }] }],
            [{ "id": "7", "turns": ["user: Go"], "rubric": [
                "+1 punctuation:no_comma [\"punctuation:no_comma\"]",
                "+1 length_constraints:number_words(num_words=3, relation=\"at least\") [\"length_constraints:number_words\"]"] }],
        ],
        "infobench": [
            [{ "id": "i", "instruction": "Title it.", "input": "Text", "subset": "Easy_set",
               "decomposed_questions": ["A title?"], "question_label": [["Format", "Style"]] }],
            [{ "id": "i", "turns": ["user: Title it.\n\nText"], "rubric": ["+1 A title? [\"Format\", \"Style\"]"],
               "tags": ["subset:Easy_set"] }],
        ],
        "trl_text": [
            [{ "prompt": "Hi", "completion": "Hello" }, { "prompt": "Hi", "chosen": "Hello", "rejected": "Bye" },
             { "chosen": "The sky is blue.", "rejected": "The sky is black." }],
            [{ "id": "row-1", "turns": ["user: Hi"], "completion": "Hello" },
             { "id": "row-2", "turns": ["user: Hi"], "preference": ["Hello", "Bye"] },
             { "id": "row-3", "turns": ["user: The sky is"], "preference": [" blue.", " black."] }],
        ],
        "trl_messages": [
            [{ "prompt": [hi], "completion": [hello] }, { "messages": [hi, hello] },
             { "prompt": [hi], "chosen": [hello], "rejected": [bye] }, { "chosen": [hi, hello], "rejected": [hi, bye] }],
            [{ "id": "row-1", "turns": ["user: Hi"], "completion": "Hello" },
             { "id": "row-2", "turns": ["user: Hi"], "completion": "Hello" },
             { "id": "row-3", "turns": ["user: Hi"], "preference": ["Hello", "Bye"] },
             { "id": "row-4", "turns": ["user: Hi"], "preference": ["Hello", "Bye"] }],
        ],
        "requirement": [
            [{ "prompt": "Hi", "rubric": [{ "weight": -15.0, "requirement": "Is rude" }] }],
            [{ "id": "row-1", "turns": ["user: Hi"], "rubric": ["-15 Is rude []"] }],
        ],
        "dr_tulu": [
            [{ "messages": [hi], "ground_truth": r#"{"rubrics": [{"description": "Greets", "title": "A", "weight": 3}]}"# }],
            [{ "id": "row-1", "turns": ["user: Hi"], "rubric": ["+3 Greets []"],
               "ground_truth": r#"{"rubrics": [{"description": "Greets", "title": "A", "weight": 3}]}"# }],
        ],
        "text_parts": [
            [{ "answer": 4, "tags": ["easy"], "messages": [
                { "role": "user", "content": [{ "type": "text", "text": "2 + " }, { "type": "text", "text": "2?" }] }] }],
            [{ "id": "row-1", "turns": ["user: 2 + 2?"], "ground_truth": "4", "tags": ["easy"] }],
        ],
    })
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs pyarrow")]
fn every_shape_loads_from_every_container() {
    let (lab, shapes) = (Lab::new(&[]), shapes());
    for (name, shape) in shapes.as_object().unwrap() {
        lab.write_tasks(&format!("{name}.jsonl"), shape[0].as_array().unwrap());
        lab.write(&format!("{name}.json"), &format!("{:#}", shape[0]));
    }
    write_tables(&lab);
    for (name, shape) in shapes.as_object().unwrap() {
        for container in ["jsonl", "json", "parquet", "zstd.parquet", "csv"] {
            let file = format!("{name}.{container}");
            assert_eq!(load(&lab, &file, &["run.pitfalls=merits"]), shape[1], "{file}");
            assert_eq!(read_rows(lab.path(&file).to_str().unwrap()).unwrap().len(), shape[1].as_array().unwrap().len());
        }
    }

    assert_mentions(&lab.errors(&[&data(&lab, "verl.parquet")]), &["verl.parquet, row 2: has no criteria"]);
    let whole = fs::read(lab.path("verl.parquet")).unwrap();
    fs::write(lab.path("cut.parquet"), &whole[..whole.len() / 2]).unwrap();
    assert_mentions(&lab.errors(&[&data(&lab, "cut.parquet")]), &["cut.parquet: not Parquet"]);
}

#[test]
#[cfg(feature = "torch")] // For pyarrow.
#[ignore = "needs the benchmarks in RUBRIUM_TEST_DATA"]
fn public_data_gives_the_same_tasks_from_every_container() {
    let folder = crate::support::shared_data(".");
    let (lab, names) = (Lab::new(&[]), ["ifeval", "infobench", "writingbench"]);
    for name in names {
        fs::copy(folder.join(name).join("tasks.jsonl"), lab.path(&format!("{name}.jsonl"))).unwrap();
    }
    write_tables(&lab);
    for name in names {
        let expected = load(&lab, &format!("{name}.jsonl"), &[]);
        assert!(expected.as_array().unwrap().iter().all(|task| task["rubric"].is_array()));
        for container in ["parquet", "csv"] {
            assert!(load(&lab, &format!("{name}.{container}"), &[]) == expected, "{name}.{container}");
        }
    }
}

#[test]
fn a_mapping_loads_any_other_shape() {
    let lab = Lab::new(&[json!({
        "uid": 3.0, "id": "unused", "turns": [{ "ask": "Why?" }], "persona": "Be brief.", "meta": "{\"level\": \"hard\"}",
        "marking": { "items": [{ "says": "Rivers", "score": "-2", "axis": "facts" }] }, "gold": "Salt",
    })]);
    let fields = "run.fields={ id='uid', system='persona', prompt='turns.0.ask', rubric='marking.items', criterion='says', \
                  weight='score', criterion_tags='axis', tags=['meta.level'], ground_truth='gold' }";
    let expected = json!([{
        "id": "3", "turns": ["system: Be brief.", "user: Why?"], "rubric": ["-2 Rivers [\"facts\"]"],
        "tags": ["level:hard"], "ground_truth": "Salt",
    }]);
    assert_eq!(load(&lab, "tasks.jsonl", &[fields]), expected);
    assert_mentions(&lab.errors(&[]), &[":1: no prompt", "\"persona\"", "run.fields.prompt"]);
    assert_mentions(&lab.errors(&[fields, "run.fields.ground_truth=gld"]), &["no row has `gld`"]);
    assert_mentions(&lab.errors(&[fields, "run.fields.weight=scor"]), &["`marking.items[0]`: needs `scor`"]);
    assert_mentions(&lab.errors(&["run.fields.promt=x"]), &["did you mean `prompt`?"]);

    lab.write_tasks("held.jsonl", &[json!({ "q": "How?", "checks": ["a", "b"], "worth": [2, "-1"] })]);
    lab.write_tasks("usual.jsonl", &tasks(1));
    let held_out = |file: &str, own: &str| {
        let (_, loaded) = lab.load(&[fields, &format!("eval.data={}", lab.path(file).display()), own]).unwrap();
        parts(&loaded.held_out.get(0).unwrap())["rubric"].clone()
    };
    let own = "eval.fields={ prompt='q', rubric='checks', weight='worth' }";
    assert_eq!(held_out("held.jsonl", own), json!(["+2 a []", "-1 b []"]));
    assert_eq!(held_out("usual.jsonl", "eval.fields={}"), json!(["+1 base 1000 []"]));
}

#[test]
fn the_sign_of_a_pitfall_is_never_guessed_and_tags_can_weigh_or_choose_criteria() {
    let rubric =
        [("Essential Criteria: a 1000", 5), ("Optional Criteria: b 1100", 2), ("Pitfall Criteria: c 1110", -1)];
    let rubric = rubric.map(|(description, weight)| json!({ "description": description, "weight": weight }));
    let lab = Lab::new(&[with(task(0), "rubric", json!(rubric))]);
    assert_mentions(&lab.errors(&[]), &[":1: `rubric[2]`", "run.pitfalls", "\"c 1110\""]);

    let weights = |out: &str, settings: &[&str]| {
        lab.run_in(out, settings).unwrap();
        let episode = &lab.lines(&format!("{out}/episodes.jsonl"))[0];
        column(episode["rubrics"]["base"][0]["criteria"].as_array().unwrap(), "weight")
    };
    let by_tag = "nodes.base.weights={ essential=1.0, pitfall=0.9 }";
    assert_eq!(weights("a", &["run.pitfalls=merits", by_tag]), json!([1.0, 2.0, 0.9]));
    let only = "nodes.base.only=['optional', 'pitfall']";
    assert_eq!(weights("b", &["run.pitfalls=faults", by_tag, only]), json!([2.0, -0.9]));
    assert_mentions(&lab.errors(&["run.pitfalls=faults", "nodes.base.only=['vital']"]), &["tagged `vital`"]);
    assert_mentions(&lab.errors(&["nodes.base.weights.pitfall=-1"]), &["must be above 0"]);
}

#[test]
fn a_spreadsheet_loads_as_it_is_saved() {
    let lab = Lab::new(&[]);
    let text = "\u{feff}id, prompt ,rubric,\r\n007,\"Два\r\n\"\"lines\"\"\",\"- Kind\r\n\r\n-2: Rude\",\r\n\r\n8,Hi,Short\r\n,,,\r\n,,,";
    let expected = json!([
        { "id": "007", "turns": ["user: Два\n\"lines\""], "rubric": ["+1 Kind []", "-2 Rude []"] },
        { "id": "8", "turns": ["user: Hi"], "rubric": ["+1 Short []"] },
    ]);
    for (file, text) in [("a.csv", text.to_owned()), ("a.tsv", text.replace(',', "\t"))] {
        lab.write(file, &text);
        assert_eq!(load(&lab, file, &[]), expected);
    }
}

#[test]
fn a_spreadsheet_may_have_any_separator_line_end_or_letter_case() {
    let lab = Lab::new(&[]);
    let text = "ID|Prompt|Rubric|Reference Answer\n7|\"Red, white; or\tblue?\"|\"Kind\n-2: Rude\"|Red\n";
    let expected = json!([
        { "id": "7", "turns": ["user: Red, white; or\tblue?"], "rubric": ["+1 Kind []", "-2 Rude []"], "completion": "Red" },
    ]);
    for separator in [",", ";", "\t", "|"] {
        for (file, hint, end) in
            [("a.csv", "", "\r"), ("a.tsv", "", "\n"), ("a.txt", "", "\r\n"), ("a.csv", "sep=|\n", "\n")]
        {
            lab.write(file, &format!("{hint}{text}").replace('|', separator).replace('\n', end));
            assert_eq!(load(&lab, file, &[]), expected, "{file} {separator:?} {end:?}");
        }
    }
    // A released run keeps its pools under these ids.
    lab.write("a.csv", "ID,prompt\n7,a;b;c");
    assert_eq!(load(&lab, "a.csv", &[]), json!([{ "id": "row-1", "turns": ["user: a;b;c"] }]));
}

#[test]
fn json_loads_as_python_and_jq_write_it() {
    let lab = Lab::new(&[]);
    let rows = [r#"{"prompt": "NaN \ud83d\ud83d\ude00\ude00 \\ud83d", "id": NaN}"#, "{\n  \"prompt\": \"}\"\n}"];
    let expected = json!([
        { "id": "row-1", "turns": ["user: NaN \u{fffd}😀\u{fffd} \\ud83d"] }, { "id": "row-2", "turns": ["user: }"] },
    ]);
    for end in ["\n", "\r"] {
        lab.write("a.jsonl", &rows.join("\n").replace('\n', end));
        assert_eq!(load(&lab, "a.jsonl", &[]), expected);
    }
}

#[test]
fn a_weight_keeps_its_sign_however_it_is_typed() {
    let lines = [
        ("–2: a", -2.0),
        ("—2 : a", -2.0),
        ("－2：a", -2.0),
        ("-0,5: a", -0.5),
        ("+1,25:a", 1.25),
        ("**-3**: a", -3.0),
        ("1. –4 points: a", -4.0),
        ("- (-1.5): a", -1.5),
        ("-2: a [Hard Rule]", -2.0),
        ("– a", 1.0),
    ];
    let objects = json!([{ "text": "a", "weight": "–0,5" }]);
    let rubrics = lines.iter().map(|(line, _)| json!(line)).chain([objects]);
    let lab = Lab::new(&rubrics.map(|rubric| json!({ "prompt": "?", "rubric": rubric })).collect::<Vec<_>>());
    let (_, loaded) = lab.load(&[]).unwrap();
    for (task, weight) in loaded.train.iter().zip(lines.iter().map(|(_, weight)| *weight).chain([-0.5])) {
        let task = task.unwrap();
        assert_eq!((task.rubric[0].text.as_str(), task.rubric[0].weight), ("a", weight), "{}", task.fields);
    }
    assert_mentions(&lab.errors(&["nodes.base.weights.a=1e308"]), &["over the limit"]);
    let fixed = "nodes.more={ type='fixed_rubric', criteria=[{ text='a', weight=1e308 }] }";
    assert_mentions(&lab.errors(&[fixed]), &["nodes.more.criteria", "over the limit"]);
}

#[test]
fn a_bad_file_is_refused_with_its_place_and_cause() {
    let lab = Lab::new(&[]);
    let (huge, good) = ("x".repeat(17 << 20), r#"{"prompt": "Hi", "rubric": ["a"]}"#);
    let rubric = |rubric: &str| format!(r#"{{"prompt": "Hi", "rubric": {rubric}}}"#).into_bytes();
    let cases: Vec<(&str, Vec<u8>, &str)> = vec![
        ("csv", b"prompt,rubric\r\n\"a\r\nb\",c\r\n\r\ncaf\xe9,d\r\n".into(), ":5: not UTF-8"),
        ("csv", b"\xff\xfep\0".into(), ": not UTF-8"),
        ("csv", "prompt,rubric\na,b\nc,\"d\ne,f\n".into(), ":3: a quote is never closed"),
        ("csv", "prompt,rubric\nHi, you,b".into(), ":2: has 3 cells"),
        ("csv", "prompt,prompt\na,b".into(), ":1: two columns are named `prompt`"),
        ("csv", "My tasks\n\nprompt,rubric\na,b".into(), ":3: has 2 cells, but the first row names 1; is a sep"),
        ("jsonl", format!("```json\n{good}").into(), ":1: not JSON: a row starts with `{`, and not ````json`"),
        ("jsonl", rubric(r#"[{"text": "a", "weight": 1e308}]"#), ":1: `rubric[0]`: `weight`: the weight 1e308 is over"),
        ("jsonl", rubric(r#""-1e308: a""#), ":1: `rubric[0]`: the weight -1e308 is over the limit"),
        ("jsonl", rubric(r#""-1,000: a""#), ":1: `rubric[0]`: the weight \"-1,000\" is not a number"),
        ("jsonl", rubric(r#""- 2: a""#), ":1: `rubric`: does \"- 2: a\" start with a bullet or a sign?"),
        ("jsonl", rubric(r#""–2 It lies""#), ":1: `rubric[0]`: is `–2` a weight?"),
        ("jsonl", rubric(r#""It lies (-2 points)""#), ":1: `rubric[0]`: is `(-2 points)` a weight?"),
        ("csv", "prompt,rubric\na,['b']".into(), ":2: `rubric` starts like JSON"),
        ("csv", "prompt,rubric\n".into(), ": holds no tasks"),
        ("csv", format!("prompt\n\"{huge}").into(), ":2: the row is larger than the limit of 16 MiB"),
        ("jsonl", format!("{good}\n{huge}").into(), ":2: the row is larger"),
        ("jsonl", rubric(&"[".repeat(200)), ":1: nested more than 127 deep"),
        (
            "jsonl",
            rubric(r#"[{"text": "a", "points": "NaN"}]"#),
            ":1: `rubric[0]`: `points`: the weight \"NaN\" is not",
        ),
        (
            "jsonl",
            r#"{"messages": [{"role": "user", "content": [{"image": "x"}]}]}"#.into(),
            ":1: `messages[0]`: `content` has",
        ),
        ("jsonl", r#"{"prompt": "a", "chosen": "b"}"#.into(), ":1: `chosen` is half of a pair"),
        (
            "jsonl",
            r#"{"prompt": "a", "instruction_id_list": ["b"], "kwargs": []}"#.into(),
            ":1: `kwargs` must be a list",
        ),
        (
            "jsonl",
            format!("{}\n{good}", r#"{"id": "row-2", "prompt": "a", "rubric": ["a"]}"#).into(),
            ":2: the id `row-2` is",
        ),
        ("jsonl", "{}\n".repeat(5000).into(), ":1: no prompt"),
        ("json", format!("[\n{good},\n\n  {{\n}}\n]").into(), ":4: no prompt"),
        ("json", format!("[{good}, 3]").into(), ":1, row 2: a task must be a JSON object"),
        ("json", format!("[{good}").into(), ":1: not JSON: the file ends inside the array"),
        ("json", format!("[{good}]\n[{good}]").into(), ":2: not JSON: there is more"),
        ("json", " [ ] ".into(), ": holds no tasks"),
    ];
    for (container, bytes, expected) in cases {
        let file = format!("bad.{container}");
        fs::write(lab.path(&file), bytes).unwrap();
        assert_mentions(&lab.errors(&[&data(&lab, &file)]), &[&format!("{file}{expected}")]);
    }
    lab.write("tasks.jsonl", &"{}\n".repeat(5000));
    let errors = lab.errors(&[]);
    assert_mentions(&errors, &["1001 errors", "too many errors", "the same in 999 more rows", "tasks.jsonl:1000"]);
    assert_eq!(errors.matches("no prompt").count(), 1);
}

#[test]
fn roles_object_only_to_tasks_that_they_will_see() {
    let lab = Lab::new(&[task(0), with(task(1), "rubric", json!(null)), with(task(2), "id", json!(0))]);
    assert_mentions(&lab.errors(&["run.max_tasks=1"]), &["1 error", ":3: the id `0` is already used"]);
    assert_eq!(lab.load(&["run.max_tasks=1", "run.fields.id="]).unwrap().1.train.len(), 1);
    for share in ["eval.split=0.3", "eval.split=0.7"] {
        assert_mentions(&lab.errors(&["run.fields.id=", share]), &["1 error", ":2: has no criteria"]);
    }
}

#[test]
fn tasks_keep_their_order_and_outlive_a_change_to_their_file() {
    let rows: Vec<_> = (0..6000).map(|n| json!({ "id": n, "prompt": format!("Q{n}"), "rubric": ["a"] })).collect();
    let lab = Lab::new(&rows);
    let (_, loaded) = lab.load(&[]).unwrap();
    lab.write_tasks("tasks.jsonl", &rows[1..]);
    assert!(loaded.train.iter().map(|task| task.unwrap().fields.clone()).eq(rows));
    assert_ne!(lab.load(&[]).unwrap().1.fingerprint(), loaded.fingerprint());
}

/// Serves one dataset as the Hub does, and returns its address.
fn serve_dataset(files: Vec<(&'static str, String)>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let entry = |(path, text): &(&str, String)| json!({ "type": "file", "oid": "0", "size": text.len(), "path": path });
    let listing = files.iter().map(entry).collect::<Json>().to_string();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split([' ', '?']).nth(1).unwrap();
            let file = files.iter().position(|(name, _)| path == format!("/datasets/us/sea/resolve/main/{name}"));
            let (status, body) = match file {
                Some(file) => (200, files[file].1.as_str()),
                None if path == "/api/datasets/us/sea/tree/main" => (200, listing.as_str()),
                None => (404, ""),
            };
            let (tag, commit, length) = (file.unwrap_or(99), "a".repeat(40), body.len());
            let headers = format!("ETag: \"{tag}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}");
            let body = if head[0].starts_with("HEAD") { "" } else { body };
            write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    address
}

#[test]
fn a_dataset_on_the_hub_loads_by_file_or_by_split() {
    let rows = |count| "{\"prompt\": \"Hi\", \"rubric\": [\"a\"]}\n".repeat(count);
    let endpoint = serve_dataset(vec![
        ("README.md", String::new()),
        ("data/train-00000-of-00002.jsonl", rows(2)),
        ("data/train-00001-of-00002.jsonl", rows(3)),
        ("data/test.jsonl", rows(4)),
        ("x_val.jsonl", rows(1)),
        ("validation_2.jsonl", rows(5)),
        ("more/test.jsonl", "\n{}".into()),
    ]);
    let lab = Lab::new(&[]);
    let cases = [
        ("us/sea", "5 to train on"),
        ("us/sea/data:test", "4 to train on"),
        ("us/sea/data/train-00001-of-00002.jsonl", "3 to train on"),
        ("us/sea:test", "several places"),
        ("us/sea:validation", "6 to train on"),
        ("us/sea:hard", "no file is named after the split `hard`"),
        ("us/sea/more:test", "hf://datasets/us/sea/more/test.jsonl:2: no prompt"),
        ("us/sea/gone.csv", "can't download gone.csv"),
        ("sea", "expected hf://datasets/OWNER/NAME"),
    ];
    for (address, expected) in cases {
        let mut command = lab.command(&format!("validate evorubric --data hf://datasets/{address}"));
        command.env_clear().envs(env::vars().filter(|(name, _)| name.ends_with("LIBRARY_PATH")));
        let output = command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", lab.path("hub")).output().unwrap();
        assert_eq!(output.status.success(), expected.ends_with(" to train on"), "{output:?}");
        assert_mentions(&String::from_utf8([output.stdout, output.stderr].concat()).unwrap(), &[expected]);
    }
    for (cache, address, expected) in [
        ("hub", "us/sea", "5 to train on"),
        ("empty", "us/sea", "HF_HUB_OFFLINE"),
        ("empty", "us/sea/data/test.jsonl", "HF_HUB_OFFLINE"),
    ] {
        let mut command = lab.command(&format!("validate evorubric --data hf://datasets/{address}"));
        command.env_clear().envs(env::vars().filter(|(name, _)| name.ends_with("LIBRARY_PATH")));
        command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", lab.path(cache)).env("HF_HUB_OFFLINE", "1");
        let output = command.output().unwrap();
        assert_mentions(&String::from_utf8([output.stdout, output.stderr].concat()).unwrap(), &[expected]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn any_text_comes_through_every_text_container(texts in vec("x[\\]\\[{}\",\\\\\n\t é海]{0,12}", 1..5)) {
        let lab = Lab::new(&[]);
        let rows: Vec<Json> = texts.iter().map(|text| json!({ "response": text })).collect();
        lab.write_tasks("a.jsonl", &rows);
        lab.write("a.json", &format!("{:#}", json!(rows)));
        let cells: String = texts.iter().map(|text| format!("\r\n\"{}\"", text.replace('"', "\"\""))).collect();
        lab.write("a.csv", &format!("response{cells}"));
        for file in ["a.jsonl", "a.json", "a.csv"] {
            let read = read_rows(lab.path(file).to_str().unwrap()).unwrap();
            prop_assert_eq!(&read.into_iter().map(|(_, row)| row).collect::<Vec<_>>(), &rows);
        }
    }
}
