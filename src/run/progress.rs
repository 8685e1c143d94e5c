//! Shows a run's progress on standard error: a line for each step and, on a terminal, a live bar below.

use std::{
    cell::{Cell, RefCell},
    path::Path,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rubrium_actors::{
    Kind, Metrics,
    driver::{Event, Review},
    scenario::Scenario,
};

use crate::health::{Figures, Health};

pub struct Progress<'a> {
    scenario: &'a Scenario,
    folder: &'a Path,
    health: RefCell<Health<'a>>,
    bar: ProgressBar,
    /// The metrics on each step's line, each with its label.
    shown: Vec<(String, String)>,
    /// When this process took up the run, and at which step.
    began: Cell<(Instant, u64)>,
}

impl<'a> Progress<'a> {
    pub fn new(scenario: &'a Scenario, folder: &'a Path) -> Self {
        let style =
            ProgressStyle::with_template("{spinner} {bar:24} {pos}/{len} {wide_msg}").expect("a valid template");
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(250));
        let rewards =
            scenario.nodes.iter().filter(|(_, node)| node.ports.outputs.iter().any(|output| output.1 == Kind::Rewards));
        let mut shown: Vec<_> = rewards.map(|(name, _)| (name.clone(), format!("{name}/mean"))).collect();
        shown.push(("eval/score".into(), "eval/score".into()));
        Self {
            scenario,
            folder,
            health: Health::new(scenario, folder).into(),
            bar,
            shown,
            began: Cell::new((Instant::now(), 0)),
        }
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Loading { model } => self.print(&format!("loading the model `{model}`")),
            Event::Started { step, steps } => {
                self.began.set((Instant::now(), step));
                self.bar.set_length(steps);
                self.bar.set_position(step);
                if step > 0 {
                    self.print(&format!("resuming after step {step}"));
                }
                // Damage to the log is named when the run ends.
                _ = Health::read(self.scenario, self.folder).map(|health| self.health.replace(health));
            }
            Event::Episodes { held_out: false, done, of } if done == of => self.bar.set_message("updating"),
            Event::Episodes { held_out, done, of } => {
                self.bar.set_message(format!("{} {done}/{of}", if held_out { "held-out tasks" } else { "episodes" }));
            }
            Event::Committed { step, steps, metrics } => {
                self.bar.set_length(steps);
                self.bar.set_position(step);
                self.print(&self.step_line(step, steps, metrics));
                self.watch(step, metrics);
            }
            Event::Stalled(waits) => self.print(waits),
            Event::Saving => self.bar.set_message("saving a checkpoint"),
        }
    }

    pub fn review(&self) -> Review {
        self.health.borrow().review()
    }

    fn watch(&self, step: u64, metrics: &Metrics) {
        let mut health = self.health.borrow_mut();
        let finite = metrics.iter().filter(|(_, value)| value.is_finite());
        health.add(step, &Figures(finite.map(|(key, value)| (key.to_owned(), value)).collect()));
        health.news().iter().for_each(|warning| self.print(warning));
        // It is written again when the run ends, where a failure is an error.
        _ = health.record();
    }

    fn step_line(&self, step: u64, steps: u64, metrics: &Metrics) -> String {
        let mut parts = vec![format!("step {step:>0$}/{steps}", steps.to_string().len())];
        parts.extend(self.shown.iter().filter_map(|(label, name)| Some(format!("{label} {:.3}", metrics.get(name)?))));
        for name in ["dropped", "eval/dropped"] {
            parts.extend(metrics.get(name).filter(|&count| count > 0.0).map(|count| format!("{name} {count}")));
        }
        let (began, first) = self.began.get();
        if step == first {
            // The first evaluation would inflate the estimate.
            self.began.set((Instant::now(), first));
        } else {
            let left = began.elapsed().as_secs() * (steps - step) / (step - first);
            let seconds = metrics.get("step_seconds").unwrap_or_default();
            parts.push(format!("{seconds:.1} s, {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60));
        }
        parts.join("  ")
    }

    fn print(&self, line: &str) {
        self.bar.suspend(|| eprintln!("{line}"));
    }
}
