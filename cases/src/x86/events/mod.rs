//! The group `events`.

mod architectural;
mod file;

pub use architectural::expect_plausible;
