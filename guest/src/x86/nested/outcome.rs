//! How a run of the inner guest ends, under one set of names for VMX and SVM.

use super::Access;
use crate::x86::Exception;
use crate::{Basis, Bug, Check, Shown, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Completed,
    /// The inner guest took this exception itself.
    GeneralProtection,
    InvalidOpcode,
    RdpmcExit,
    MsrExit(Access),
    InterruptExit,
    NmiExit,
    InvalidGuestState,
    InvalidHostState,
}

/// An exception is coded as its vector. The rest are offset in decimal, so that one without a name can be looked up.
pub(super) const VMX_EXIT: u64 = 1000;
pub(super) const VMX_ERROR: u64 = 2000;
pub(super) const SVM_EXIT: u64 = 10_000;

pub(super) struct Codes {
    /// The exit by which the inner guest says that it is done.
    pub call: u64,
    pub shown: Shown,
    code: fn(Outcome) -> u64,
}

macro_rules! codes {
    (call: $call:expr, $($outcome:pat => $code:expr, $name:literal;)*) => {
        Codes {
            call: $call,
            shown: Shown::Named(&[
                (Exception::NONE, "no exit and no fault"),
                (Exception::GENERAL_PROTECTION, "#GP"),
                (Exception::INVALID_OPCODE, "#UD"),
                $(($code, $name),)*
            ]),
            code: |outcome| match outcome {
                Outcome::Completed => Exception::NONE,
                Outcome::GeneralProtection => Exception::GENERAL_PROTECTION,
                Outcome::InvalidOpcode => Exception::INVALID_OPCODE,
                $($outcome => $code,)*
            },
        }
    };
}

/// Intel SDM vol. 3, "VMX Basic Exit Reasons" and "VM Instruction Error Numbers".
pub(super) const VMX: Codes = codes! {
    call: VMX_EXIT + 18,
    Outcome::NmiExit => VMX_EXIT, "an exit for an NMI";
    Outcome::InterruptExit => VMX_EXIT + 1, "an exit for an interrupt";
    Outcome::RdpmcExit => VMX_EXIT + 15, "an exit for RDPMC";
    Outcome::MsrExit(Access::Read) => VMX_EXIT + 31, "an exit for RDMSR";
    Outcome::MsrExit(Access::Write) => VMX_EXIT + 32, "an exit for WRMSR";
    Outcome::InvalidGuestState => VMX_EXIT + 33, "invalid guest state";
    Outcome::InvalidHostState => VMX_ERROR + 8, "invalid host state";
};

/// AMD APM vol. 2, "SVM Intercept Exit Codes". VMEXIT_INVALID is -1.
pub(super) const SVM: Codes = codes! {
    call: SVM_EXIT + 0x81,
    Outcome::InterruptExit => SVM_EXIT + 0x60, "an exit for an interrupt";
    Outcome::NmiExit => SVM_EXIT + 0x61, "an exit for an NMI";
    Outcome::RdpmcExit => SVM_EXIT + 0x6f, "an exit for RDPMC";
    Outcome::MsrExit(_) => SVM_EXIT + 0x7c, "an exit for an MSR";
    Outcome::InvalidGuestState | Outcome::InvalidHostState => SVM_EXIT - 1, "an invalid VMCB";
};

/// The outcome that the payload will have observed.
#[must_use = "an outcome is only checked by one of its expect methods"]
pub struct Trip {
    pub(super) value: Value,
    pub(super) codes: &'static Codes,
}

impl Trip {
    pub fn expect(&self, wanted: Outcome, basis: Basis) -> Check {
        self.value.expect_eq((self.codes.code)(wanted), basis)
    }

    /// Also records the outcome that each of `bugs` gives instead.
    pub fn expect_unless(
        &self,
        wanted: Outcome,
        basis: Basis,
        bugs: impl IntoIterator<Item = (&'static Bug, Outcome)>,
    ) -> Check {
        bugs.into_iter().fold(self.expect(wanted, basis), |check, (bug, seen)| check.bug(bug, (self.codes.code)(seen)))
    }
}
