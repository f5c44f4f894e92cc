//! What must hold. A case turns a profile into a payload, host steps and expectations, and knows no backend.

pub mod bugs;
mod case;
mod naming;
pub mod power;
pub mod x86;

pub use case::{Case, Payload, PayloadKey, Target, Variant, cases};
pub use naming::{Group, Tier, selects};
pub use x86::is_bitmap;
