//! LBR in a guest. Unlike KVM's, it has entries for the branches that the hypervisor emulates.

use super::Vpmu;
use crate::silicon::{Branch, Live};

/// A branch, or the delivery of an interrupt, on its way to the LBR.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub branch: Branch,
    pub live: Live,
    /// Whether it ends in ring 3.
    pub user: bool,
    pub emulated: bool,
}

impl Vpmu {
    #[inline]
    pub fn record_branch(&mut self, transfer: Transfer) {
        self.silicon.record_branch(transfer.live, transfer.branch, transfer.user);
    }
}
