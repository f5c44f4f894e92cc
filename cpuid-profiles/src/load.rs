//! Finds a profile: built in, in a TOML file, or in a CPUID dump.

use std::path::Path;

use crate::profile::BUILT_IN;
use crate::{Dump, MAX_FILE_BYTES, Profile, Result, read_text};

impl Profile {
    /// A built-in profile by name, or else the profile or the CPUID dump in a file.
    pub fn load(name_or_file: impl AsRef<Path>) -> Result<Self> {
        Self::load_core(name_or_file.as_ref(), None)
    }

    /// The same, with a kind of core to choose from a dump.
    pub fn load_core(path: &Path, core: Option<&str>) -> Result<Self> {
        let spelling = path.to_string_lossy().to_lowercase().replace(['_', ' '], "-");
        match BUILT_IN.iter().find(|(name, _)| *name == spelling) {
            Some((name, text)) => Self::from_text(name, text, core).map_err(|error| error.in_file(path)),
            None if path == "-" || path.exists() => Self::from_file(path, core),
            None => {
                let names: Vec<_> = Self::built_in_names().collect();
                refuse!("{} is neither a file nor a built-in profile ({})", path.display(), names.join(", "))
            }
        }
    }

    /// The profile or the CPUID dump in a file, named after it.
    pub fn from_file(path: &Path, core: Option<&str>) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        read_text(path, MAX_FILE_BYTES)
            .and_then(|text| Self::from_text(&name, &text, core))
            .map_err(|error| error.in_file(path))
    }

    fn from_text(name: &str, text: &str, core: Option<&str>) -> Result<Self> {
        match (text.lines().any(marks_a_profile), core) {
            (false, _) => Ok(Self { name: name.to_owned(), ..Dump::parse(text)?.profile(core)? }),
            (true, None) => Self::from_toml(name, text),
            (true, Some(_)) => refuse!("this is a profile, which has no kinds of core to choose from"),
        }
    }
}

/// A profile's comments may quote the dump that it came from, and a mail's headers may say `format=flowed`.
fn marks_a_profile(line: &str) -> bool {
    let starts = |text: &str, mark: &str| text.get(..mark.len()).is_some_and(|start| start.eq_ignore_ascii_case(mark));
    let line = line.trim_start();
    let is_version = |(_, value): (&str, &str)| value.trim_start().starts_with(|first: char| first.is_ascii_digit());
    starts(line, "[pmu]")
        || starts(line, "[power]")
        || starts(line, "format") && line.split_once('=').is_some_and(is_version)
}
