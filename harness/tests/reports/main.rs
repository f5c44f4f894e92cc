//! Reports and gating, on made-up runs.

mod baselines;
mod commands;
#[path = "../folder/mod.rs"]
mod folder;
mod formats;
mod offers;
mod page;
mod sample;
mod upgrades;
mod verdicts;
