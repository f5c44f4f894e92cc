//! Files for the lab's machine, as a cpio archive. The host's files keep their paths in it, so arguments and messages need no translation.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;
use pmucheck_profiles::Error as InputError;

use crate::tool;

/// A third of the most memory that the machine can have: it holds the archive and the files at once.
const SIZE_LIMIT: u64 = 640 << 20;

enum Node {
    File(Vec<u8>),
    Link(PathBuf),
}

#[derive(Default)]
pub struct Archive {
    folders: BTreeSet<PathBuf>,
    nodes: BTreeMap<PathBuf, Node>,
    size: u64,
}

impl Archive {
    /// Makes every folder that the absolute `path` passes through, and returns it without its dots.
    pub fn folder(&mut self, path: &Path) -> PathBuf {
        let mut plain = PathBuf::from("/");
        for component in path.components() {
            match component {
                Component::Normal(name) => plain.push(name),
                Component::ParentDir => _ = plain.pop(),
                _ => continue,
            }
            self.folders.insert(plain.clone());
        }
        plain
    }

    fn add(&mut self, path: &Path, node: Node) {
        let folder = self.folder(path.parent().unwrap_or(path));
        self.nodes.insert(folder.join(path.file_name().unwrap_or_default()), node);
    }

    pub fn file(&mut self, path: impl AsRef<Path>, bytes: Vec<u8>) {
        self.size += bytes.len() as u64;
        self.add(path.as_ref(), Node::File(bytes));
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) {
        self.add(path.as_ref(), Node::Link(target.into()));
    }

    /// Copies the host's file or folder `from` to `to`.
    pub fn copy(&mut self, from: &Path, to: &Path) -> Result<()> {
        let context = || format!("cannot bring {} into the lab", from.display());
        if from.is_dir() {
            self.folder(to);
            for entry in fs::read_dir(from).map_err(InputError::from).with_context(context)? {
                let entry = entry?;
                // A link to a folder may lead in a circle, and a pipe or a socket may never end.
                if entry.file_type()?.is_dir() || entry.path().is_file() {
                    self.copy(&entry.path(), &to.join(entry.file_name()))?;
                }
            }
        } else if !self.nodes.contains_key(to) {
            let (file, mut bytes) = (File::open(from).map_err(InputError::from).with_context(context)?, Vec::new());
            let room = SIZE_LIMIT.saturating_sub(self.size);
            let fits = file.metadata()?.len() < room && (file.take(room).read_to_end(&mut bytes)? as u64) < room;
            ensure!(fits, "{}: it takes {} MiB of files at most", context(), SIZE_LIMIT >> 20);
            self.file(to, bytes);
        }
        Ok(())
    }

    /// Like [`Self::copy`], and if `from` is a program, copies the shared libraries that it loads as well.
    pub fn program(&mut self, from: &Path, to: &Path) -> Result<()> {
        self.copy(from, to)?;
        if from.is_dir() || from.metadata()?.permissions().mode() & 0o111 == 0 {
            return Ok(());
        }
        tool::require(&["ldd"])?;
        // ldd fails on what is not linked dynamically, and that needs no libraries.
        for library in libraries(&tool::text(Command::new("ldd").arg(from)).unwrap_or_default()) {
            self.copy(library, library)?;
            // The host's loader may know the folder only from its cache.
            self.link(Path::new(LIBRARIES).join(library.file_name().unwrap_or_default()), library);
        }
        Ok(())
    }

    /// The archive, not compressed.
    pub fn pack(mut self) -> Result<Vec<u8>> {
        const FOLDER: u32 = 0o040_755;
        const FILE: u32 = 0o100_755;
        const LINK: u32 = 0o120_777;
        const CHARACTER_DEVICE: u32 = 0o020_666;
        self.folder(Path::new("/dev"));
        self.folder(Path::new("/tmp"));
        let mut archive = Vec::with_capacity(self.size as usize + (1 << 20));
        let mut append = |path: &Path, mode: u32, bytes: &[u8]| -> Result<()> {
            let name = path.to_str().with_context(|| format!("the name {} is not UTF-8", path.display()))?;
            let header = NewcBuilder::new(name).mode(mode).rdev_major(1).rdev_minor(3);
            let mut entry = header.write(&mut archive, bytes.len() as u32);
            entry.write_all(bytes)?;
            Ok(entry.finish().map(drop)?)
        };
        self.folders.iter().try_for_each(|folder| append(folder, FOLDER, &[]))?;
        // Init starts without a console, and Rust's runtime then opens this as its standard streams.
        append(Path::new("/dev/null"), CHARACTER_DEVICE, &[])?;
        for (path, node) in &self.nodes {
            match node {
                Node::File(bytes) => append(path, FILE, bytes)?,
                Node::Link(target) => append(path, LINK, target.as_os_str().as_encoded_bytes())?,
            }
        }
        cpio::newc::trailer(&mut archive)?;
        Ok(archive)
    }
}

/// Every shared library has a link in this folder.
pub const LIBRARIES: &str = "/lab/lib";

/// The paths in ldd's listing.
fn libraries(listing: &str) -> impl Iterator<Item = &Path> {
    let paths = listing.lines().filter_map(|line| Some(line.rsplit("=> ").next()?.rsplit_once(" (")?.0.trim()));
    paths.map(Path::new).filter(|path| path.is_absolute())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_with_dots_resolves_inside_as_it_was_typed() {
        let mut files = Archive::default();
        files.file("/a/b/../c/./d", b"bytes".into());
        let (archive, mut names) = (files.pack().unwrap(), Vec::new());
        let mut rest = &archive[..];
        while let Some(entry) = cpio::NewcReader::new(rest).ok().filter(|entry| !entry.entry().is_trailer()) {
            names.push(entry.entry().name().to_owned());
            rest = entry.finish().unwrap();
        }
        assert_eq!(names, ["/a", "/a/b", "/a/c", "/dev", "/tmp", "/dev/null", "/a/c/d"]);
    }

    #[test]
    fn ldd_names_libraries_and_the_loader_but_not_the_vdso() {
        let listing = "\tlinux-vdso.so.1 (0x1)\n\tlibc.so.6 => /my libs/libc.so.6 (0x2)\n\t/lib64/ld.so.2 (0x3)\n";
        assert_eq!(libraries(listing).collect::<Vec<_>>(), ["/my libs/libc.so.6", "/lib64/ld.so.2"].map(Path::new));
    }

    #[test]
    fn a_file_over_the_limit_is_refused_unread() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 40).unwrap();
        let error = Archive::default().copy(file.path(), Path::new("/big")).unwrap_err();
        assert!(error.to_string().ends_with("640 MiB of files at most"));
    }
}
