//! How many counters the host leaves to a guest.

use std::io::{self, Read};

use pmucheck_cases::x86::probe::CapacityProbe;
use pmucheck_guest::x86::{Capacity, Platform};
use pmucheck_guest::{Ending, PmuMode};
use pmucheck_machine::{Machine, driver};
use pmucheck_profiles::{Event, Pmu};

use super::machine::KvmMachine;
use super::raw;

/// A mediated PMU is the guest's alone while it runs.
fn can_be_short(platform: &Platform) -> bool {
    platform.offer.exists() && platform.kvm_mode == Some(PmuMode::PerfBased)
}

/// A mediated PMU is all or nothing, and with nothing KVM makes no vCPU.
pub fn is_locked_out(platform: &Platform) -> bool {
    platform.offer.exists() && !can_be_short(platform) && platform.at_once == NOTHING
}

const NOTHING: Capacity = Capacity { general: 0, fixed_bits: 0, fixed_bits_alone: 0 };

pub fn at_start(machine: &mut KvmMachine, platform: &Platform) -> anyhow::Result<Capacity> {
    Ok(if !can_be_short(platform) && machine.is_pmu_busy()? { NOTHING } else { probe(machine, platform) })
}

/// A guest finds out what counts. Where that is less than all, the host's own perf is asked too, if this process may:
/// what it can schedule is not held, and a guest that does not get it has found a bug.
pub fn probe(machine: &mut dyn Machine, platform: &Platform) -> Capacity {
    let (offer, all) = (&platform.offer, Capacity::of(&platform.offer));
    let Some(probe) = can_be_short(platform).then(|| CapacityProbe::new(platform)).flatten() else { return all };
    let guest = match driver::run(machine, &probe.payload, offer) {
        Ok(run) if matches!(run.ending, Ending::Finished(_)) => probe.capacity(&run.observations),
        // The cases will show what is wrong.
        _ => return all,
    };
    if guest == all { all } else { or_free_on_host(guest, offer).unwrap_or(guest) }
}

fn or_free_on_host(guest: Capacity, offer: &Pmu) -> io::Result<Capacity> {
    // Perf's own encoding for reference cycles, which fixed counter 2 always takes.
    const REFERENCE_CYCLES: u64 = 0x300;
    let raw = |event| offer.encoding(event).map_or(0, |encoding| encoding.bits());
    let branches = |count: u8| vec![raw(Event::Branches); count.into()];
    let general = guest.general.max(scheduled(&branches(Capacity::of(offer).general))?);
    let mut capacity = Capacity { general, ..guest };
    for index in offer.fixed_counters().map(|counter| counter.index()) {
        let Some(event) = Event::of_fixed_counter(index) else { continue };
        let config = if event == Event::ReferenceCycles { REFERENCE_CYCLES } else { raw(event) };
        capacity.fixed_bits_alone |= u32::from(scheduled(&[config])? == 1) << index;
        capacity.fixed_bits |= u32::from(scheduled(&[branches(general), vec![config]].concat())? > general) << index;
    }
    Ok(capacity)
}

/// How many of these events get a counter at once. A pinned event that gets none reads as the end of the file.
fn scheduled(configs: &[u64]) -> io::Result<u8> {
    let events: Vec<_> = configs.iter().map(|&config| raw::pinned_event(config)).collect::<io::Result<_>>()?;
    events.iter().map(|mut event| event.read(&mut [0; 8]).map(|length| u8::from(length > 0))).sum()
}
