//! Every built-in x86 profile passes the quick tier on a model of its own CPU.

use std::thread;

use pmucheck::backend::model;
use pmucheck::plan::Choice;
use pmucheck::result::Status;
use pmucheck::run::Request;
use pmucheck_cases::Tier;
use pmucheck_profiles::Profile;

/// The ids that fail or break on `profile`.
fn failures(profile: &Profile) -> Vec<String> {
    let backend = model::open(profile.x86().unwrap(), None, Default::default());
    let results = backend.run(&profile.name, &Request::quiet(&Choice::everything(Tier::Quick))).unwrap().results;
    assert!(results.iter().any(|result| result.status == Status::Pass), "nothing ran on {}", profile.name);
    let failed = results.into_iter().filter(|result| !matches!(result.status, Status::Pass | Status::Skip));
    failed.map(|result| format!("{} --profile {}", result.id, profile.name)).collect()
}

#[test]
fn every_x86_profile_passes() {
    let profiles = Profile::built_in_names().map(|name| Profile::load(name).unwrap());
    let failed: Vec<_> = thread::scope(|scope| {
        let runs =
            profiles.filter(|profile| profile.x86().is_ok()).map(|profile| scope.spawn(move || failures(&profile)));
        runs.collect::<Vec<_>>().into_iter().flat_map(|run| run.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}
