//! Whole runs, through the library face and through the binary.
//!
//! Without the feature `torch` there is no `.venv` either, so a test that needs a pip package is ignored too.

mod agents;
mod agreement;
mod checking;
mod command_line;
mod criteria;
mod data;
mod declared;
#[cfg(feature = "torch")]
mod doctor;
mod driver;
mod evaluation;
mod hacking;
mod health;
mod http;
#[cfg(feature = "torch")]
mod hub;
mod ifeval;
mod judges;
mod layers;
mod learning;
mod limits;
mod manual;
mod memory;
mod nested;
mod outside_crate;
mod overlap;
mod python;
mod python_api;
#[cfg(feature = "torch")]
mod ranks;
#[cfg(feature = "torch")]
mod real_model;
mod recompute;
#[path = "../reference/client.rs"]
mod reference;
mod released;
mod report;
mod rewiring;
mod roles;
mod run_folder;
mod schemes;
mod scripted;
mod serve;
mod served;
mod server;
mod simulation;
mod stored;
mod support;
mod survival;
mod sweep;
mod talk;
mod telemetry;
mod tinker;
#[cfg(feature = "torch")]
mod vllm;
mod wandb;
#[cfg(not(feature = "torch"))]
mod without_torch;
mod worked_examples;
