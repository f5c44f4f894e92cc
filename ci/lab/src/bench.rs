//! Times pmucheck beside Linux 7.3's pmu_counters_test, in one boot.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use pmucheck_profiles::{Event, Pmu};
use serde::Deserialize;

use crate::job::PMUCHECK;
use crate::plan::{Plan, Program, Task};
use crate::selftests::COUNTERS_TEST;
use crate::session::TaskResult;

const TIERS: [&str; 3] = ["selftest", "default", "quick"];

/// How many tasks [`add`] adds.
pub const TASKS: usize = 1 + TIERS.len();

pub fn add(plan: &mut Plan, selftests: &Path) -> Result<()> {
    let peer = plan.bring(&selftests.join(COUNTERS_TEST))?;
    plan.add(Program::Selftest, peer, &[]).quiet = true;
    for tier in TIERS {
        let report = format!("/tmp/{tier}.json");
        let arguments = ["run", "--tier", tier, "--jobs", "1", "--format", "json", "--output", &report];
        let task = plan.add(Program::Pmucheck, PMUCHECK, &arguments);
        (task.step.output, task.title, task.quiet) = (Some(report.into()), format!("pmucheck, {tier} tier"), true);
    }
    Ok(())
}

pub fn table(tasks: &[Task], results: &[TaskResult], cpu: &Pmu) -> Result<String> {
    let mut table =
        format!("{:24}{:>15}{:>8}{:>10}{:>10}{:>8}\n", "", "guest seconds", "vCPUs", "exits", "checks", "speed");
    for (task, result) in tasks.iter().zip(results) {
        let checks = if task.program == Program::Selftest {
            peer_checks(cpu)
        } else {
            checks(&result.output).with_context(|| format!("{} wrote no report", task.title))?
        };
        let TaskResult { seconds, activity, .. } = result;
        let (vcpus, exits, speed) = (activity.launches, activity.exits, results[0].seconds / seconds);
        let note = if result.code == Some(0) { "" } else { "  did not pass" };
        writeln!(table, "{:24}{seconds:15.3}{vcpus:8}{exits:10}{checks:10}{speed:7.2}x{note}", task.title)?;
    }
    Ok(table + "\nThe checks of pmu_counters_test are worked out from its loop bounds. All else is measured.\n")
}

/// How many assertions about the PMU the peer evaluates with forced emulation on, where KVM offers version 2.
fn peer_checks(cpu: &Pmu) -> u64 {
    const UNCHECKED: [Event; 3] = [Event::BranchMisses, Event::TopdownBadSpeculation, Event::LbrInserts];
    // Reads, writes and RDPMC, native and emulated, for a counter that is there and for one that is not.
    const PRESENT: u64 = 10;
    const ABSENT: u64 = 7;
    let (general, fixed) = (u64::from(cpu.general.count.min(8)), u64::from(cpu.fixed.count.min(3)));
    let asserted = cpu.events().iter().filter(|event| !UNCHECKED.contains(event)).count() as u64;
    let mut checks = 0;
    for (version, full_width) in (0..=5).flat_map(|version| [(version, false), (version, true)]) {
        let has_fixed = u64::from(version >= 2);
        if version > 0 {
            // 15 lengths and 9 masks. Each measurement runs twice, and ends with two checks of the stopped counter.
            checks += 15 * 9 * 2 * (asserted + 2 * u64::from(Event::COUNT) + has_fixed * fixed * 3);
        }
        for count in (0..=general).map(|count| if version > 0 { count } else { 0 }) {
            // PERF_GLOBAL_CTRL's first value, and the two absent counters that read as zero.
            let extras = has_fixed + if full_width { 0 } else { 2u64.saturating_sub(count) };
            checks += count * PRESENT + (8 - count) * ABSENT + extras;
        }
        for count in (0..=fixed).map(|count| has_fixed * count) {
            checks += (count * (PRESENT + 1) + (3 - count) * (ABSENT + 2)) << fixed;
        }
    }
    checks
}

fn checks(report: &[u8]) -> Result<u64> {
    #[derive(Deserialize)]
    struct Report {
        results: Vec<Verdict>,
    }
    #[derive(Deserialize)]
    struct Verdict {
        checks: u64,
    }
    Ok(serde_json::from_slice::<Report>(report)?.results.iter().map(|result| result.checks).sum())
}

#[cfg(test)]
mod tests {
    use pmucheck_profiles::Profile;

    use super::*;

    #[test]
    fn a_row_has_its_reports_checks_and_its_speed_against_the_peer() {
        let mut plan = Plan::new("/".into());
        plan.add(Program::Selftest, "peer", &[]);
        plan.add(Program::Pmucheck, "ours", &[]);
        let report = br#"{"results": [{"id": "a", "checks": 3}, {"id": "b", "checks": 4}]}"#;
        let results = [
            TaskResult { code: Some(0), seconds: 6.0, ..TaskResult::default() },
            TaskResult { code: Some(1), seconds: 1.5, output: report.into(), ..TaskResult::default() },
        ];
        let table = table(&plan.tasks, &results, Profile::load("all-events").unwrap().x86().unwrap()).unwrap();
        let row: Vec<_> = table.lines().nth(2).unwrap().split_whitespace().collect();
        assert_eq!(row.join(" "), "ours 1.500 0 0 7 4.00x did not pass");
    }
}
