//! Input past a stated limit is refused with a message, and never ends the process by using up its stack or memory.

use std::process::Output;

use crate::support::{Lab, assert_mentions};

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|n| line(n) + "\n").collect()
}

fn attempt(lab: &Lab, command: &str, scenario: &str) -> Output {
    lab.write("mine.toml", &format!("extends = 'simulate'\n{scenario}"));
    lab.command(&format!("{command} mine.toml --set run.steps=1 --set run.max_tasks=2 --set eval.max_tasks=1"))
        .output()
        .unwrap()
}

/// Each case is what a scenario adds to `simulate`, and a part of the refusal.
fn assert_refused(lab: &Lab, command: &str, cases: &[(String, &str)]) {
    let wrong = |(scenario, expected): &(String, &str)| {
        let Output { status, stderr, .. } = attempt(lab, command, scenario);
        let error = String::from_utf8_lossy(&stderr);
        (status.code() != Some(1) || !error.contains(expected))
            .then(|| format!("{scenario:.120}\n{status}: {error:.400}"))
    };
    let wrong: Vec<String> = cases.iter().filter_map(wrong).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

fn prompt(template: &str) -> String {
    format!("nodes.reasoner.prompt = '''{template}'''")
}

#[test]
fn a_scenario_that_is_too_large_or_too_deep_is_refused() {
    let lab = Lab::new(&[]);
    lab.write("large.j2", &"x".repeat(1 << 20));
    (0..65).for_each(|n| lab.write(&format!("{n}.toml"), ""));
    lab.write("many.toml", &format!("extends = [{}]", lines(65, |n| format!("'{n}.toml',"))));
    assert_mentions(&lab.rubrium_fails("validate many.toml"), &["more than 64 files"]);
    let dotted = ["a"; 70].join(".");
    let cases = [
        (format!("#{}", "x".repeat(1 << 20)), "limit of 1 MiB"),
        ("nodes.reasoner.prompt.file = '/dev/zero'".into(), "limit of 1 MiB"),
        (lines(5000, |n| format!("a{n}.file = 'large.j2'")), "limit of 4 MiB"),
        (format!("{dotted} = 1"), "nested more than 32 deep"),
        (format!("a = {}", "[".repeat(100_000)), "not TOML"),
        (format!("a = {}1{}", format!("{{ {dotted} = ").repeat(70), "}".repeat(70)), "nested more than 32 deep"),
        (lines(10_001, |n| format!("run.a{n} = 1")), "limit of 10000"),
        (format!("{} = 1", "a".repeat(257)), "limit of 256 bytes"),
        ("'a[1000000000000]' = 1".into(), "is not a key"),
        (lines(250, |n| format!("nodes.a{n}.type = 'task_rubric'")), "nodes, over the limit of 256"),
        (lines(4097, |n| format!("nodes.all.inputs.a{n} = 'base'")), "limit of 4096"),
    ];
    assert_refused(&lab, "validate", &cases);
}

#[test]
fn the_longest_chain_of_nodes_runs() {
    let lab = Lab::new(&[]);
    let written = lab.resolve(&[]).unwrap().table["nodes"].as_object().unwrap().len();
    let link = |n: usize| match n {
        0 => "nodes.a0 = { type = 'task_rubric' }".into(),
        _ => format!("nodes.a{n} = {{ type = 'merge', inputs.only = 'a{}' }}", n - 1),
    };
    let scenario = format!("{}nodes.grade_base.inputs.rubrics = 'a{}'", lines(256 - written, link), 255 - written);
    let output = attempt(&lab, "run", &scenario);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn counts_that_would_allocate_without_bound_are_refused_and_the_rest_cost_nothing() {
    let lab = Lab::new(&[]);
    let huge = |key: &str| format!("{key} = 1000000000000");
    let cases = [
        (huge("nodes.reasoner.n"), "from 1 to 1024"),
        (huge("nodes.generator.n"), "from 1 to 1024"),
        (huge("eval.n"), "from 1 to 1024"),
        (huge("nodes.generator.constrain_to"), "at most 100"),
        (huge("models.policy.sampling.max_tokens"), "at most ten million"),
    ];
    assert_refused(&lab, "validate", &cases);
    let ceilings = [
        "run.batch",
        "run.window",
        "run.max_refill",
        "run.epochs",
        "stores.pool.capacity",
        "nodes.history.sample",
        "nodes.learner.minibatch",
        "models.policy.concurrency",
    ];
    let output = attempt(&lab, "run", &ceilings.map(huge).join("\n"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_template_or_formula_that_is_too_long_or_too_deep_is_refused() {
    let cases = [
        (prompt(&"x".repeat((256 << 10) + 1)), "limit of 256 KiB"),
        (prompt(&"{% if step %}".repeat(10_000)), "recursion"),
        (prompt(&format!("{{{{ {}1 }}}}", "(".repeat(900))), "recursion"),
        (prompt(&format!("{{{{ step{} }}}}", "+1".repeat(100_000))), "limit of 1000"),
        (prompt(&format!("{{{{ step{} }}}}", ".a".repeat(100_000))), "limit of 1000"),
        (prompt(&format!("{{{{ step{} }}}}", "|e".repeat(100_000))), "limit of 1000"),
        (prompt(&format!("{{% if 0 %}}{}{{% endif %}}", "{%elif 0%}".repeat(25_000))), "limit of 1000"),
        (format!("nodes.answer_reward.formula = 'base{}'", "+1".repeat(511)), "limit of 1024 bytes"),
    ];
    assert_refused(&Lab::new(&[]), "validate", &cases);
    let longest = format!("{{% if 0 %}}{}{{{{ step{} }}}}{{% endif %}}", "{%elif 0%}".repeat(1000), "+1".repeat(499));
    assert!(attempt(&Lab::new(&[]), "validate", &prompt(&longest)).status.success());
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs --release, or its nested lists overflow the stack")]
fn a_template_that_would_not_end_is_stopped() {
    let grow = |step: &str| {
        format!("{{% set s = namespace(x='x') %}}{{% for _ in range(99999) %}}{{% set s.x = {step} %}}{{% endfor %}}")
    };
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(), "steps of work"),
        (grow("s.x ~ s.x"), "steps of work"),
        ("{{ 'x' | indent(10**12, true) }}".into(), "steps of work"),
        ("{{ 'x' * 40000000 }}".into(), "limit of 32 MiB"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion"),
        ("{% include 'prompt' %}".into(), "could not render include"),
        (grow("[s.x]") + "{{ 1 / 0 }}", "template failed"),
    ];
    let cases = cases.map(|(template, expected)| (prompt(&template), expected));
    assert_refused(&Lab::new(&[]), "run --dry-run", &cases);
}
