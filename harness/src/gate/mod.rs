//! Whether a run passes: on its own, against a baseline, or against an earlier run.

mod baseline;
mod change;
mod conclusion;
mod exit;
mod file;
mod merge;
mod options;
mod origin;
mod record;
pub(crate) mod rule;
mod setup;
mod verdict;

pub use baseline::{Baseline, Section};
pub use change::Change;
pub use exit::{Broken, Exit};
pub use merge::merge;
pub use options::{keep_options, verdict_on};
pub use setup::Setup;
pub use verdict::{Reference, Verdict};
