//! What a counter's controls tell it to do, in one form for both vendors and both kinds of counter.

use pmucheck_profiles::registers::{AmdEventSelect, EventSelect, FixedControl};
use pmucheck_profiles::{BranchKinds, Counter, Encoding, Event, Vendor};

use super::{Mode, Silicon, Tally, slot};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Program {
    /// None for an encoding that this CPU does not count.
    pub event: Option<Event>,
    /// The kinds of branch that it counts, where those are no architectural event.
    pub branch_kinds: BranchKinds,
    pub enabled: bool,
    pub os: bool,
    pub user: bool,
    pub interrupt: bool,
    pub counter_mask: u8,
    pub invert: bool,
    pub edge: bool,
    pub equal: bool,
    pub guest_only: bool,
    pub host_only: bool,
}

impl Program {
    /// Whether it counts cycles in which a condition holds, and not events.
    pub fn counts_cycles(&self) -> bool {
        self.counter_mask != 0 || self.edge
    }

    /// Whether a single event in a cycle adds one.
    pub fn counts_each_event(&self) -> bool {
        self.counter_mask <= 1 && !self.invert
    }

    /// APM vol. 2, "Core Performance Event-Select Registers": either bit confines counting to EFER.SVME = 1.
    pub fn counts_in(&self, mode: Mode) -> bool {
        let confined = self.guest_only || self.host_only;
        !confined || mode == Mode::Guest && self.guest_only || mode == Mode::Host && self.host_only
    }

    /// Invert and equal have no meaning without a counter mask.
    pub(super) fn holds_in(&self, cycle: &Tally) -> bool {
        let Some(event) = self.event else { return false };
        match u32::from(self.counter_mask) {
            0 => cycle[event] > 0,
            mask if self.equal => (cycle[event] == mask) != self.invert,
            mask => (cycle[event] >= mask) != self.invert,
        }
    }
}

impl Silicon {
    /// The event number and unit mask in the event selector of general counter `index`.
    pub(crate) fn encoding(&self, index: u8) -> Encoding {
        Encoding::in_select(self.pmu.vendor, self.units[usize::from(index)].select)
    }

    /// The program that the registers give `counter`.
    pub(crate) fn decode(&self, counter: Counter) -> Program {
        let index = counter.index();
        if counter.is_fixed() {
            let control = FixedControl::of(self.fixed_control, index);
            return Program {
                event: self.pmu.event_of_fixed_counter(index),
                enabled: true,
                os: control.os(),
                user: control.user(),
                interrupt: control.interrupt(),
                ..Program::default()
            };
        }
        let select = EventSelect::from_bits(self.units[slot(counter)].select);
        let encoding = self.encoding(index);
        let is_precise_branches = self.rules.pebs.is_some_and(|pebs| pebs.branches == encoding);
        let event = if is_precise_branches { Some(Event::Branches) } else { self.pmu.event_with_encoding(encoding) };
        let shared = Program {
            event: event.filter(|&event| self.rules.events.contains(event)),
            branch_kinds: if select.in_tx() && self.pmu.is_intel() {
                BranchKinds::NONE
            } else {
                self.rules.branch_events.kinds(select)
            },
            enabled: select.enable(),
            os: select.os(),
            user: select.user(),
            interrupt: select.interrupt(),
            counter_mask: select.counter_mask(),
            invert: select.invert(),
            edge: select.edge(),
            ..Program::default()
        };
        match self.pmu.vendor {
            // A second unit mask makes it another event, and this CPU never enters a transaction.
            Vendor::Intel if select.umask2() != 0 || select.in_tx() => Program { event: None, ..shared },
            Vendor::Intel => Program { equal: select.equal(), ..shared },
            Vendor::Amd => {
                let select = AmdEventSelect::from_bits(select.into_bits());
                let (guest_only, host_only) = (select.guest_only(), select.host_only());
                Program { guest_only, host_only, ..shared }
            }
        }
    }
}
