//! A counter with its event, and which of them can count at once.

use super::*;

/// One counter and what it counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counting {
    pub counter: Counter,
    pub event: Event,
    /// For a fixed counter, only the ring, AnyThread and interrupt bits matter.
    pub select: EventSelect,
}

impl Counting {
    /// `event` on `counter`, in every ring and without an interrupt.
    pub fn new(pmu: &Pmu, counter: Counter, event: Event) -> Self {
        Self { counter, event, select: EventSelect::counting(pmu.encoding(event).expect("the vendor has the event")) }
    }

    /// `event` on the first general counter.
    pub fn first(pmu: &Pmu, event: Event) -> Self {
        Self::new(pmu, pmu.general_counters().next().expect("the case needs a general counter"), event)
    }

    /// `event` on each counter that can count it.
    pub fn everywhere(pmu: &Pmu, event: Event) -> impl Iterator<Item = Self> {
        let general = pmu.general_counters().filter(move |_| pmu.events().contains(event));
        let fixed = event.fixed_counter().filter(|&counter| pmu.has(counter));
        general.chain(fixed).map(move |counter| Self::new(pmu, counter, event))
    }

    /// Each fixed counter with its own event.
    pub fn fixed(pmu: &Pmu) -> impl Iterator<Item = Self> {
        pmu.fixed_counters()
            .filter_map(|counter| Some(Self::new(pmu, counter, pmu.event_of_fixed_counter(counter.index())?)))
    }

    /// Every counter: `event` on the general ones, and its own on each fixed one.
    pub fn all(pmu: &Pmu, event: Event) -> impl Iterator<Item = Self> {
        pmu.general_counters().map(move |counter| Self::new(pmu, counter, event)).chain(Self::fixed(pmu))
    }

    /// Every counter, with branches and instructions in turn on the general ones.
    pub fn alternating(pmu: &Pmu) -> impl Iterator<Item = Self> {
        let general = pmu.general_counters().zip([Event::Branches, Event::Instructions].into_iter().cycle());
        general.map(|(counter, event)| Self::new(pmu, counter, event)).chain(Self::fixed(pmu))
    }

    /// Branches on the first general counter, and instructions on a fixed one.
    pub fn exact_of_each_kind(pmu: &Pmu) -> impl Iterator<Item = Self> {
        [Self::first(pmu, Event::Branches)].into_iter().chain(Self::fixed(pmu).filter(Self::is_exact))
    }

    pub fn with(self, change: impl FnOnce(EventSelect) -> EventSelect) -> Self {
        Self { select: change(self.select), ..self }
    }

    pub fn in_rings(self, os: bool, user: bool) -> Self {
        self.with(|select| select.with_os(os).with_user(user))
    }

    pub fn interrupting(self) -> Self {
        self.with(|select| select.with_interrupt(true))
    }

    /// Whether the count is exact even where a hypervisor carries out instructions, which it adds to no other event.
    pub fn is_exact(&self) -> bool {
        matches!(self.event, Event::Instructions | Event::Branches)
    }

    pub fn needs_mispredicts(&self) -> bool {
        self.event.expect() == Expect::RisesWith(Workload::Mispredicts)
    }

    /// The register that holds the counter's own enable, and its values for on and for off.
    pub fn local_control(&self, pmu: &Pmu) -> (Msr, u64, u64) {
        match self.counter {
            Counter::General(index) => {
                (pmu.select_msr(index), self.select.into(), self.select.with_enable(false).into())
            }
            Counter::Fixed(_) => (msr::FIXED_CTR_CTRL, self.fixed_control(), 0),
        }
    }

    /// This counter's share of IA32_FIXED_CTR_CTRL.
    pub fn fixed_control(&self) -> u64 {
        let select = self.select;
        let field = FixedControl::new().with_os(select.os()).with_user(select.user());
        let field = field.with_any_thread(select.any_thread()).with_interrupt(select.interrupt());
        if self.counter.is_fixed() { field.at(self.counter.index()) } else { 0 }
    }
}

impl std::fmt::Display for Counting {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} on {}", self.event, self.counter)
    }
}

/// Splits `wanted` into sets that can count at once: no counter twice, and no more than the host leaves free.
/// What can never count is listed as not verified.
pub fn rounds(g: &mut Guest, wanted: impl IntoIterator<Item = Counting>) -> Vec<Vec<Counting>> {
    let free = g.platform().at_once;
    let takes_general = |counting: &Counting| match counting.counter {
        Counter::General(_) => true,
        Counter::Fixed(index) => free.fixed_bits >> index & 1 == 0,
    };
    let mut rounds: Vec<Vec<Counting>> = Vec::new();
    for counting in wanted {
        let never_counts = match counting.counter {
            Counter::General(_) => free.general == 0,
            Counter::Fixed(index) => free.fixed_bits_alone >> index & 1 == 0,
        };
        if never_counts {
            g.not_verified(format_args!("counting on {}: the host holds the counters that it needs", counting.counter));
            continue;
        }
        let has_room = |round: &&mut Vec<Counting>| {
            let generals = round.iter().chain([&counting]).filter(|other| takes_general(other)).count();
            generals <= free.general.into() && round.iter().all(|other| other.counter != counting.counter)
        };
        match rounds.iter_mut().find(has_room) {
            Some(round) => round.push(counting),
            None => rounds.push(vec![counting]),
        }
    }
    rounds
}
