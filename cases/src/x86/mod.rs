//! The cases for x86. Each group has a folder, and `support` has what they share.

mod definition;
pub mod probe;
mod support;
mod sweep;

mod amd;
mod claims;
mod disabled;
mod enumeration;
mod event_list;
mod events;
mod filter;
mod isolation;
mod lbr;
mod nested;
mod overflow;
mod pebs;
mod rdpmc;
mod registers;
mod rings;
mod state;
mod versions;

pub use definition::Target;
pub(crate) use definition::{Definition, Variant};
pub use event_list::EventList;
pub use sweep::is_bitmap;
