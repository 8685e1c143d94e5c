//! Whole runs, through the library face and through the binary.

mod checking;
mod command_line;
mod data;
mod doctor;
mod driver;
mod evaluation;
mod health;
mod hub;
mod ifeval;
mod learning;
mod limits;
mod manual;
mod memory;
mod outside_crate;
mod overlap;
mod python;
mod ranks;
mod real_model;
mod recompute;
#[path = "../reference/client.rs"]
mod reference;
mod released;
mod report;
mod roles;
mod schemes;
mod scripted;
mod served;
mod server;
mod simulation;
mod stored;
mod support;
mod survival;
mod sweep;
mod telemetry;
mod worked_examples;
