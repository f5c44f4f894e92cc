//! An outside check of the emulated PMU: through the kernel's own perf driver, it must count what is known to be so.
#![allow(unsafe_code)]

use std::arch::x86_64::__cpuid_count;
use std::arch::{asm, global_asm};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use pmucheck_profiles::registers::PerfCapabilities;
use pmucheck_profiles::{Counter, Pmu};

use super::perf::{self, PerfEvent};

const PERIOD: u64 = 10_007;
const ROUNDS: u64 = 100_000;

// Two instructions and one branch in each round, at addresses that the checks can name.
global_asm!(".globl lab_spin, lab_spin_branch", "lab_spin: dec rdi", "lab_spin_branch: jnz lab_spin", "ret");

unsafe extern "C" {
    safe fn lab_spin(rounds: u64);
    safe fn lab_spin_branch();
}

pub fn main() -> ExitCode {
    let cpuid = |leaf, subleaf| {
        let answer = __cpuid_count(leaf, subleaf);
        [answer.eax, answer.ebx, answer.ecx, answer.edx]
    };
    let pmu = Pmu::from_cpuid(cpuid, PerfCapabilities::new());
    let offers = |capability| {
        std::fs::read_to_string(format!("/sys/devices/cpu/caps/{capability}")).is_ok_and(|value| value.trim() != "0")
    };

    let mut results = vec![("exact counts".to_owned(), exact_counts()), ("PMIs".into(), interrupts())];
    for counter in pmu.fixed_counters() {
        results.push((format!("fixed counter {}", counter.index()), fixed_counter(&pmu, counter)));
    }
    results.extend(offers("branches").then(|| ("LBR".into(), lbr_samples())));
    results.extend((pmu.is_intel() && offers("max_precise")).then(|| ("PEBS".into(), precise_samples())));
    for (name, result) in &results {
        match result {
            Ok(seen) => println!("perf: ok      {name}: {seen}"),
            Err(error) => println!("perf: FAILED  {name}: {error:#}"),
        }
    }
    ExitCode::from(u8::from(results.iter().any(|(_, result)| result.is_err())))
}

fn in_user_space(kind: u32, config: u64) -> perf_event_attr {
    let mut attributes = perf::attributes(kind, config);
    attributes.set_exclude_kernel(1);
    attributes.set_disabled(1);
    attributes
}

fn branches() -> perf_event_attr {
    in_user_space(sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS.into())
}

/// Two runs that differ by a known number of rounds.
fn exact_counts() -> Result<String> {
    let difference = |attributes| -> Result<u64> {
        let count = |rounds| PerfEvent::open(attributes, None)?.during(&|| lab_spin(rounds))?.count();
        Ok(count(2 * ROUNDS)?.wrapping_sub(count(ROUNDS)?))
    };
    let instructions = difference(in_user_space(sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_INSTRUCTIONS.into()))?;
    let branches = difference(branches())?;
    let seen = format!("{instructions} instructions and {branches} branches in {ROUNDS} rounds");
    ensure!((instructions, branches) == (2 * ROUNDS, ROUNDS), seen);
    Ok(seen)
}

/// Perf puts an event on the fixed counter, and there it counts what it does on a general one.
fn fixed_counter(pmu: &Pmu, counter: Counter) -> Result<String> {
    let event = pmu.event_of_fixed_counter(counter.index()).context("it has no known event")?;
    let general = pmu.encoding(event).context("its event has no encoding")?.bits();
    // A driver that does not know the CPU's model has only a pseudo-encoding for it.
    for config in [general, (u64::from(counter.index()) + 1) << 8] {
        let Ok(fixed) = PerfEvent::open(in_user_space(sys::PERF_TYPE_RAW, config), None) else { continue };
        let page = fixed.map()?;
        let twin =
            pmu.events().contains(event).then(|| fixed.join(in_user_space(sys::PERF_TYPE_RAW, general))).transpose()?;
        let selector = std::cell::Cell::new(None);
        fixed.during(&|| {
            selector.set(page.rdpmc_selector());
            mispredict();
        })?;
        if selector.get() == Some(1 << 30 | u32::from(counter.index())) {
            let (count, on_general) = (fixed.count()?, twin.map(|twin| twin.count()).transpose()?);
            let beside = on_general.map_or(String::new(), |count| format!(", and {count} on a general counter"));
            let seen = format!("{count} {event}{beside}");
            ensure!(count > 0 && on_general.is_none_or(|other| other == count), seen);
            return Ok(seen);
        }
    }
    anyhow::bail!("perf puts no event on it")
}

/// Branches on the bits of a pseudo-random sequence, so that every top-down class gets some slots.
fn mispredict() {
    for round in 0..1000u64 {
        let bits = (round * round).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // SAFETY: it changes only the flags.
        unsafe { asm!("test {0}, {0}", "js 2f", "nop", "2:", in(reg) bits) };
    }
}

/// Samples the branches of the loop. Each sample starts with its address.
fn samples(adjust: impl FnOnce(&mut perf_event_attr)) -> Result<Vec<perf::Sample>> {
    let mut attributes = branches();
    attributes.sample_period = PERIOD;
    attributes.sample_type = sys::PERF_SAMPLE_IP.into();
    adjust(&mut attributes);
    let event = PerfEvent::open(attributes, None)?;
    let page = event.map()?;
    let (count, samples) = (event.during(&|| lab_spin(ROUNDS))?.count()?, page.samples());
    ensure!(samples.len() as u64 == ROUNDS / PERIOD, "{} samples for {count} branches, one in {PERIOD}", samples.len());
    Ok(samples)
}

fn loop_addresses() -> [u64; 2] {
    [lab_spin as *const () as u64, lab_spin_branch as *const () as u64]
}

fn interrupts() -> Result<String> {
    let samples = samples(|_| {})?;
    ensure!(samples.iter().all(|sample| loop_addresses().contains(&sample.words[0])), "a sample is not in the loop");
    Ok(format!("{} samples, all in the loop", samples.len()))
}

fn lbr_samples() -> Result<String> {
    let samples = samples(|attributes| {
        attributes.sample_type |= u64::from(sys::PERF_SAMPLE_BRANCH_STACK);
        attributes.branch_sample_type = (sys::PERF_SAMPLE_BRANCH_USER | sys::PERF_SAMPLE_BRANCH_ANY).into();
    })?;
    let [target, source] = loop_addresses();
    // The address, the number of entries, and then each one's source, target and flags.
    let entries: Vec<_> = samples.iter().flat_map(|sample| sample.words[2..].as_chunks::<3>().0).collect();
    ensure!(entries.len() >= samples.len(), "only {} entries in {} samples", entries.len(), samples.len());
    for [from, to, _] in &entries {
        ensure!((*from, *to) == (source, target), "{from:#x} to {to:#x} is not the loop's {source:#x} to {target:#x}");
    }
    Ok(format!("{} entries, all of the loop's branch", entries.len()))
}

fn precise_samples() -> Result<String> {
    let samples = samples(|attributes| attributes.set_precise_ip(2))?;
    for sample in &samples {
        let address = sample.words[0];
        ensure!(sample.is_exact && address == loop_addresses()[1], "{address:#x} is not the loop's branch");
    }
    Ok(format!("{} samples, all at the loop's branch", samples.len()))
}
