//! Names this build by the source that decides what a run checks, since the version stays the same over many commits.

use std::path::Path;
use std::{fs, io};

const SOURCES: [&str; 5] =
    ["src", "../cases/src", "../guest/src", "../cpuid-profiles/src", "../cpuid-profiles/profiles"];

fn add(path: &Path, digest: &mut crc32fast::Hasher) -> io::Result<()> {
    if path.is_dir() {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        return entries.iter().try_for_each(|entry| add(entry, digest));
    }
    if path.is_file() && path.extension().is_some_and(|extension| extension == "rs" || extension == "toml") {
        digest.update(&fs::read(path)?);
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut digest = crc32fast::Hasher::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        add(Path::new(source), &mut digest)?;
    }
    println!("cargo::rustc-env=PMUCHECK_BUILD={:08x}", digest.finalize());
    Ok(())
}
