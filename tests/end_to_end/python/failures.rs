use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::Stdio,
    sync::mpsc,
    thread,
    time::Duration,
};

use super::*;

/// The binary has no scripted model.
fn simulated(command: &str) -> String {
    format!("{command} scenario.toml --set models.policy.type=simulated --set models.judge.type=simulated")
}

#[test]
fn prints_of_every_sort_go_to_standard_error() {
    let lab = lab(
        &tasks(2),
        r#"
import ctypes
print("on import")
def f(answers):
    print('[1, {"returned": {"value": [9, 9]}}]')
    os.write(1, b"by descriptor \xff")
    ctypes.CDLL(None).puts(b"from C")
    subprocess.run("echo from a subprocess; cat", shell=True)
    return [len(sys.stdin.read()), 1]"#,
    );
    lab.write("json.py", "raise SystemExit('a file in the working folder was imported')");
    let output = lab.command(&simulated("run")).args(["--out", "run"]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert_mentions(&printed, &["on import", "returned", "by descriptor", "from C", "from a subprocess"]);
    assert!(!String::from_utf8(output.stdout).unwrap().contains("from"));
    assert_eq!(outcomes(&lab), json!({ "0": [0.0, 1.0], "1": [0.0, 1.0] }));
}

#[test]
fn a_bad_file_function_or_interpreter_is_found_before_the_run() {
    let lab = lab(&tasks(1), "def f(answers): pass\ndef brevity(answers, words): pass");
    let cases = [
        ("function=brevty", "no function is named `brevty`; did you mean `brevity`?"),
        ("function=brevity", "missing a required argument: 'words'"),
        ("options.extra=1", "unexpected keyword argument 'extra'"),
        ("options.answers=1", "given `answers` twice"),
        ("type=trl_reward", "unexpected keyword argument 'prompts'"),
        ("path=absent.py", "No such file"),
        ("interpreter=absent-python", "can't start the `interpreter`, absent-python"),
        ("interpreter='false'", "exited with status 1"),
        ("timeout=0", "must be from 0.001"),
    ];
    for (setting, expected) in cases {
        assert_mentions(&lab.errors(&[&format!("nodes.own.{setting}")]), &["nodes.own", expected]);
    }
    assert_mentions(&lab.errors(&["nodes.own.returns=rubric"]), &["one value for the episode"]);
    lab.write("own.py", "\ndef f(:");
    assert_mentions(&lab.rubrium_fails(&simulated("validate")), &["own.py\", line 2", "SyntaxError"]);
}

#[test]
fn an_exception_a_death_and_a_bad_result_each_end_the_run_with_their_cause() {
    let cases = [
        ("return 1 / 0", &["own.py\", line 3, in f", "return 1 / 0", "ZeroDivisionError"][..]),
        ("sys.exit(3)", &["SystemExit: 3"]),
        ("os._exit(3)", &["`f` gave no result", "exited with status 3"]),
        ("subprocess.Popen(['sleep', '60'], close_fds=False); os.kill(os.getpid(), 9)", &["killed by signal 9"]),
        ("return [1]", &["1 entries, not one for each answer (2)"]),
        ("return [1, None]", &["None is not a number"]),
        ("return [1, float('nan')]", &["Out of range float"]),
        ("return {1, 2}", &["a set can't be sent"]),
        ("return 'x' * (17 << 20)", &["over the limit of 16 MiB"]),
    ];
    for (n, (body, expected)) in cases.into_iter().enumerate() {
        let lab = lab(&tasks(2), &format!("{}def f(answers): {body}", if n % 2 == 0 { "" } else { "async " }));
        assert_mentions(&failure(&lab, &[]), &[&["node `own`"], expected].concat());
    }
}

#[test]
fn a_hang_or_a_skip_costs_only_its_own_episode() {
    for (kind, pause) in [("def", "time.sleep(0.05)"), ("async def", "await asyncio.sleep(0.05)")] {
        let source = format!(
            "
{kind} f(episode, answers):
    if episode.task.id == '2': re.match('(a+)+b', 'a' * 99)  # holds the interpreter's lock
    if episode.task.id == '3': raise rubrium.Skip('no')
    {pause}
    return [0, 1]"
        );
        let lab = lab(&tasks(5), &source);
        lab.run(&["nodes.own.timeout=1"]);
        let scored = json!([0.0, 1.0]);
        assert_eq!(
            outcomes(&lab),
            json!({ "0": scored, "1": scored, "2": "python_timeout", "3": "python_skip", "4": scored })
        );
    }
}

#[test]
fn nothing_that_it_started_outlives_a_killed_run() {
    let lab = lab(
        &tasks(1),
        "
def f(answers):
    subprocess.Popen(['sleep', '60'])
    print('stuck')
    re.match('(a+)+b', 'a' * 99)",
    );
    let mut run = lab.command(&simulated("run")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut printed = BufReader::new(run.stderr.take().unwrap());
    assert!(printed.by_ref().lines().any(|line| line.unwrap().contains("stuck")));
    run.kill().unwrap();
    run.wait().unwrap();
    // The pipe closes only when every process that inherited it has gone.
    let (closed, wait) = mpsc::channel();
    thread::spawn(move || closed.send(printed.read_to_end(&mut Vec::new())));
    wait.recv_timeout(Duration::from_secs(30)).unwrap().unwrap();
}

#[test]
fn a_run_that_ends_lets_the_file_clear_up() {
    let lab = lab(&tasks(1), "log = open(__file__ + '.log', 'w')\ndef f(answers): return [log.write('kept'), 0]");
    lab.run(&[]);
    assert_eq!(fs::read_to_string(lab.path("own.py.log")).unwrap(), "kept");
}
