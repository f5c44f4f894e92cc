//! From an image's log to results.

use anyhow::{Result, ensure};
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::Capacity;
use pmucheck_guest::x86::image::log::Log;
use pmucheck_guest::x86::protocol::{Ending, Run};

use super::{Machine, NO_XAPIC, Setting, Suite, name};
use crate::backend::Outcome;
use crate::backend::x86::Plan;
use crate::result::{CaseResult, Status};

impl Suite {
    /// If the log breaks off, `cut` is the reason given for the case in which it does.
    pub fn judge(&self, log: &Log, machine: &Machine, mut cut: &str) -> Result<Outcome> {
        ensure!(log.held(name::XAPIC) != Some(false), NO_XAPIC);
        let is_short = self.may_be_short() && log.held(name::COUNTERS_BEFORE) == Some(false);
        let setting = Setting { is_short, ..machine.setting };
        let plan = self.plan(setting);
        let is_mode_unknown = plan.platform.kvm_rules && plan.platform.kvm_mode.is_none();
        let modes = match is_mode_unknown {
            true => PmuMode::ALL.map(Some).to_vec(),
            false => vec![plan.platform.kvm_mode],
        };
        let in_mode = |kvm_mode| {
            let mut plan = plan.clone();
            plan.platform.kvm_mode = kvm_mode;
            (plan, Vec::new())
        };
        let mut readings: Vec<(Plan, Vec<CaseResult>)> = modes.into_iter().map(in_mode).collect();

        let mut outcome = Outcome::default();
        for item in plan.items(&self.choice) {
            let title = item.variant.case.title;
            outcome.claims.entry(title.to_string()).or_insert_with(|| title.claim().to_owned());
            let payload = plan.payload(&item.variant);
            let run = payload.as_ref().ok().map(|payload| log.run(&item.id, payload)).transpose()?.flatten();
            ensure!(
                run.is_some() || payload.is_err() || !log.is_whole(),
                "it is whole but lacks {}: the machine changed, or its image came from another build of pmucheck",
                item.id
            );
            for (plan, results) in &mut readings {
                results.push(match (&payload, &run) {
                    (Err(reason), _) => plan.blank_result(&item).cut_short(Status::Skip, reason),
                    (Ok(_), None) => plan.blank_result(&item).cut_short(Status::Error, cut),
                    (Ok(payload), Some(run)) => plan.judge(&item, payload, run),
                });
            }
            if let Ok(payload) = payload {
                outcome.not_verified.extend(payload.expectations.not_verified);
                cut = if run.is_none() { "the log ends before this case" } else { cut };
            }
        }

        // A host has one mode, so one mode's known bugs must explain the whole log.
        let failures = |results: &[CaseResult]| results.iter().filter(|result| result.status == Status::Fail).count();
        let (best, results) =
            readings.into_iter().min_by_key(|(_, results)| failures(results)).expect("there is a mode");
        let is_spoilt = self.lacked_counters(log, &plan)?;
        let excuse = |result: CaseResult| match result.status {
            Status::Fail if is_spoilt => result
                .cut_short(Status::Error, "the host held counters that the image used, so the misses prove nothing"),
            _ => result,
        };
        outcome.results = results.into_iter().map(excuse).collect();
        if self.pmu.exists() {
            outcome.not_verified.extend(self.losses(setting, best.platform.kvm_mode.filter(|_| is_mode_unknown)));
        }
        Ok(outcome)
    }

    /// Whether fewer counters counted than the payloads rely on. Where /dev/kvm was asked what the host holds, a guest
    /// that gets fewer from the start has found a bug.
    fn lacked_counters(&self, log: &Log, plan: &Plan) -> Result<bool> {
        let Some(probe) = self.capacity_probe() else { return Ok(false) };
        let measured = |name| -> Result<Option<Capacity>> {
            let finished = |run: &Run| matches!(run.ending, Ending::Finished { .. });
            Ok(log.run(name, &probe.payload)?.filter(finished).map(|run| probe.capacity(&run.observations)))
        };
        let (before, after) = (measured(name::COUNTERS_BEFORE)?, measured(name::COUNTERS_AFTER)?);
        let assumed = before.filter(|_| self.kvm.is_some()).unwrap_or(plan.platform.at_once);
        Ok(before.into_iter().chain(after).any(|capacity| capacity.falls_short_of(assumed)))
    }

    /// What an image cannot show in `setting`.
    fn losses(&self, setting: Setting, guessed_mode: Option<PmuMode>) -> Vec<String> {
        let is_kvm = setting.is_kvm || self.kvm.is_some();
        let losses = [
            (is_kvm, "host steps, the state after reset and crafted CPUIDs: run `--backend kvm` on the host"),
            (
                setting.is_short,
                "all counters at once: some stood still, as when the host holds them, so half were used at a time. \
                 Stop the NMI watchdog and other perf users on the host",
            ),
            (
                is_kvm && !setting.forced_emulation,
                "how KVM's emulator counts: forced emulation is off (kvm.force_emulation_prefix=1, on a test host only)",
            ),
            (
                setting.has_hypervisor && !is_kvm,
                "KVM's own rules and known bugs: the hypervisor does not call itself KVM",
            ),
        ];
        let guess = guessed_mode.map(|mode| {
            format!(
                "the mode of KVM's PMU, which a guest cannot see: the known bugs of the {} mode were allowed for. \
                 Give it with --pmu-mode",
                mode.name()
            )
        });
        losses.into_iter().filter(|(applies, _)| *applies).map(|(_, loss)| loss.to_owned()).chain(guess).collect()
    }
}
