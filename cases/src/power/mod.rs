//! The cases for POWER, one file for each group.
//!
//! A case that makes the claim of an x86 case has that case's name.

mod access;
mod definition;
mod events;
mod freeze;
mod history;
mod measure;
mod overflow;

pub use definition::Target;
pub(crate) use definition::{Build, Definition};
