//! A guest-side conformance suite for KVM's virtual PMU.

pub mod backend;
pub mod choice;
mod cli;
pub mod format;
pub mod gate;
pub mod load;
pub mod output;
pub mod result;
pub mod text;
pub mod verdict;

pub use cli::main;
