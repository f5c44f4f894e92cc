//! The formats of dump, and what their readers yield.

use crate::cpuid::Registers;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Format {
    #[strum(to_string = "A dump in the form of `cpuid -r`")]
    CpuidRaw,
    #[strum(to_string = "An AIDA64 dump")]
    Aida64,
    #[strum(to_string = "A libcpuid dump")]
    Libcpuid,
    #[strum(to_string = "libvirt's CPU data")]
    Libvirt,
    #[strum(to_string = "A Firecracker fingerprint")]
    Firecracker,
}

pub enum Item {
    Leaf { leaf: u32, subleaf: Option<u32>, registers: Registers },
    Capabilities(u64),
}
