//! Whole runs, through the library face and through the binary.

mod checking;
mod command_line;
mod driver;
mod real_model;
#[path = "../reference/client.rs"]
mod reference;
mod roles;
mod scripted;
mod support;
mod worked_examples;
