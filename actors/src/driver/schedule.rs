//! Which tasks come next, and when the run is over.

use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use crate::{checkpoint::Position, scenario::Run};

pub(super) struct Schedule<'a> {
    run: &'a Run,
    tasks: usize,
    /// An epoch, and its order of tasks.
    shuffled: Option<(u64, Vec<usize>)>,
}

impl<'a> Schedule<'a> {
    pub fn new(run: &'a Run, tasks: usize) -> Self {
        Self { run, tasks, shuffled: None }
    }

    /// Up to `count` more tasks. They never reach into the next epoch, so a step can't hold a task twice.
    pub fn take(&mut self, position: &mut Position, count: usize) -> Vec<usize> {
        self.shuffled.take_if(|(epoch, _)| *epoch != position.epoch);
        let (_, order) = self.shuffled.get_or_insert_with(|| {
            let mut random = ChaCha8Rng::seed_from_u64(self.run.seed);
            random.set_stream(position.epoch);
            let mut order: Vec<usize> = (0..self.tasks).collect();
            order.shuffle(&mut random);
            (position.epoch, order)
        });
        let taken: Vec<usize> = order[position.visited..].iter().take(count).copied().collect();
        position.visited += taken.len();
        taken
    }

    /// Where the next step starts, if one ends here.
    pub fn after(&self, position: Position) -> Position {
        if position.visited == self.tasks { Position { epoch: position.epoch + 1, visited: 0 } } else { position }
    }

    /// Exact, unless later steps are refilled.
    pub fn steps_left(&self, step: u64, position: Position) -> u64 {
        let steps_for = |tasks: usize| tasks.div_ceil(self.run.batch.get()) as u64;
        match self.run.steps {
            _ if self.tasks == 0 => 0,
            Some(steps) => steps.saturating_sub(step),
            None if position.epoch >= self.run.epochs => 0,
            None => {
                steps_for(self.tasks - position.visited)
                    + (self.run.epochs - position.epoch - 1) * steps_for(self.tasks)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_epoch_visits_each_task_once_in_the_steps_foretold(
            tasks in 1..40usize, batch in 1..12usize, epochs in 1..4u64, seed: u64,
        ) {
            let run = Run { epochs, seed, batch: batch.try_into().unwrap(), ..Run::default() };
            let mut position = Position::default();
            let mut visits = vec![Vec::new(); epochs as usize];
            let steps = Schedule::new(&run, tasks).steps_left(0, position);
            for step in 0..steps {
                // A new schedule each step, as after a resume.
                let mut schedule = Schedule::new(&run, tasks);
                prop_assert_eq!(schedule.steps_left(step, position), steps - step);
                visits[position.epoch as usize].extend(schedule.take(&mut position, batch));
                position = schedule.after(position);
            }
            for mut epoch in visits {
                epoch.sort_unstable();
                prop_assert_eq!(epoch, (0..tasks).collect::<Vec<_>>());
            }
        }
    }
}
