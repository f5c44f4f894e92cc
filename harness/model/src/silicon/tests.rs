use pmucheck_profiles::lbr::BranchClass;
use pmucheck_profiles::registers::{DebugControl, EventSelect, Global, PerfCapabilities};
use pmucheck_profiles::{Bank, Event, Pmu, Vendor, msr};

use super::*;

fn intel(version: u8) -> Pmu {
    Pmu {
        version,
        general: Bank { count: 8, width: 48 },
        fixed: Bank { count: 3, width: 48 },
        event_length: Event::COUNT,
        capabilities: Some(PerfCapabilities::new().with_full_width_writes(true)),
        ..Pmu::default()
    }
}

fn select(event: Event) -> EventSelect {
    EventSelect::counting(event.encoding(Vendor::Intel).unwrap())
}

fn step(silicon: &mut Silicon, branch: Option<Branch>) {
    let live = silicon.live(false, Mode::Plain);
    silicon.retire(live, &Retired { branch, ..Retired::default() });
}

/// Counts 1,000 passes of two plain instructions, a load and a branch that is taken at random.
fn measure<const N: usize>(selects: [EventSelect; N], flushing: bool) -> [u64; N] {
    let mut silicon = Silicon::new(&intel(2));
    for (msr, select) in msr::PERFEVTSEL.iter().zip(selects) {
        silicon.wrmsr(msr, select.into_bits()).unwrap();
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        if flushing {
            silicon.flush(0x1000);
        }
        step(&mut silicon, None);
        silicon.access(0x1008);
        step(&mut silicon, None);
        step(&mut silicon, None);
        step(&mut silicon, Some(Branch { kind: BranchClass::Conditional, from: 8, to: 0, taken: random.bool() }));
    }
    silicon.drain();
    std::array::from_fn(|index| silicon.rdpmc(index as u32).unwrap())
}

#[test]
fn every_slot_has_one_class() {
    use Event::*;
    let events = [TopdownRetiring, TopdownFrontendBound, TopdownBackendBound, TopdownBadSpeculation, TopdownSlots];
    let [classes @ .., slots] = measure(events.map(select), true);
    assert!(classes.iter().all(|&count| count > 0));
    assert_eq!(classes.iter().sum::<u64>(), slots);
}

#[test]
fn events_follow_the_workload() {
    let selects = [Event::Instructions, Event::Branches, Event::LlcMisses, Event::BranchMisses].map(select);
    assert!(matches!(measure(selects, false), [4000, 1000, 0, 400..600]));
    assert!(matches!(measure(selects, true), [4000, 1000, 1000, _]));
}

#[test]
fn a_counter_mask_and_its_inverse_divide_the_cycles() {
    let busy = select(Event::Instructions).with_counter_mask(1);
    let selects = [select(Event::CoreCycles), busy, busy.with_invert(true), busy.with_edge(true)];
    let [cycles, busy, stalled, bursts] = measure(selects, false);
    assert_eq!(busy + stalled, cycles);
    assert!(0 < bursts && bursts < busy && busy < 4000);
}

#[test]
fn only_the_write_that_stops_a_counter_is_counted() {
    let mut silicon = Silicon::new(&intel(2));
    for value in [select(Event::Instructions).into_bits(), 0] {
        let live = silicon.live(false, Mode::Plain);
        silicon.wrmsr(msr::PERFEVTSEL.at(0), value).unwrap();
        silicon.retire(live, &Retired::default());
        assert_eq!(silicon.rdpmc(0), Some((value == 0).into()));
    }
    assert!(silicon.is_idle());
}

#[test]
fn an_interrupt_freezes_the_counters_in_the_style_of_the_version() {
    let frozen = Global::new().with_counters_frozen(true).into_bits();
    for (version, control, status) in [(2, 0, 1), (4, 0xff, frozen | 1)] {
        let mut silicon = Silicon::new(&intel(version));
        silicon.wrmsr(msr::DEBUGCTL, DebugControl::new().with_freeze_counters_on_pmi(true).into_bits()).unwrap();
        silicon.wrmsr(msr::PMC.at(0), u32::MAX.into()).unwrap();
        silicon.wrmsr(msr::PERFEVTSEL.at(0), select(Event::Instructions).with_interrupt(true).into_bits()).unwrap();
        step(&mut silicon, None);
        assert!(silicon.take_pmi() && silicon.is_idle());
        assert_eq!((silicon.rdmsr(msr::GLOBAL_CTRL), silicon.rdmsr(msr::GLOBAL_STATUS)), (Ok(control), Ok(status)));
    }
}
