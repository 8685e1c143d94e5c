//! The roles that roll out: they write tasks, sample answers, find what the answers are grounded in, and write both out.

mod bank;
mod challenger;
mod conversation;
mod hints;
mod passages;
mod reasoner;
mod speakers;
mod write;

use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<passages::Passages>("passages", "Sends the task's passages, or finds some in a folder of documents")
        .role::<reasoner::Reasoner>(
            "reasoner",
            "Samples answers to the task: single ones, or conversations with tools and other speakers",
        )
        .role::<challenger::Challenger>("challenger", "Writes tasks, each of which is run as a nested episode")
        .role::<bank::Deposit>("bank", "Adds tasks to a store")
        .role::<bank::Withdraw>("draw", "Sends tasks from a store, each of which is run as a nested episode")
        .role::<write::Write>("write", "Writes tasks out, with answers or a rubric, for a later phase")
}
