//! Writing results. A file is replaced whole or not at all, and nothing here panics as `println!` would.

use std::fmt::Display;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail, ensure};
use pmucheck_profiles::is_bad_path;
use tempfile::NamedTempFile;

use crate::{precious, signals, text};

/// Linux's limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// Output was lost.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {destination}: {cause}")]
pub struct WriteError {
    destination: String,
    cause: io::Error,
}

enum Destination {
    Stdout,
    /// A device, a pipe or an open descriptor, which can only be written in place.
    Stream(PathBuf),
    /// A regular file or a new name, after following links.
    File(PathBuf),
}

impl Destination {
    fn of(path: Option<&Path>) -> io::Result<Self> {
        let Some(mut path) = path.filter(|path| *path != "-" && *path != "/dev/stdout").map(Path::to_owned) else {
            return Ok(Self::Stdout);
        };
        for _ in 0..MAX_LINKS {
            match fs::symlink_metadata(&path).map(|metadata| metadata.file_type()) {
                Ok(kind) if kind.is_dir() => return Err(ErrorKind::IsADirectory.into()),
                // /dev/fd/N leads here. The file behind it is the shell's, and may hold earlier output.
                Ok(kind) if kind.is_symlink() && folder_of(&path).canonicalize()?.starts_with("/proc") => {
                    return Ok(Self::Stream(path));
                }
                Ok(kind) if kind.is_symlink() => path = folder_of(&path).join(fs::read_link(&path)?),
                Ok(kind) if !kind.is_file() => return Ok(Self::Stream(path)),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                Err(error) if path.to_string_lossy().ends_with(std::path::is_separator) => return Err(error),
                _ => return Ok(Self::File(path)),
            }
        }
        Err(io::Error::new(ErrorKind::InvalidFilename, "too many levels of symbolic links"))
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => signals::fatal_during(|| io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())),
            Self::Stream(path) => {
                signals::fatal_during(|| OpenOptions::new().append(true).open(path)?.write_all(bytes))
            }
            Self::File(path) => replace(path, |mut draft| draft.write_all(bytes)),
        }
    }
}

fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let draft = draft_for(path)?;
    fill(draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."))
}

/// An empty file next to `path`, with the permissions that `path` has or would get.
fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let create = |draft: &Path| File::create_new(draft);
    let draft = tempfile::Builder::new().prefix(".pmucheck").make_in(folder_of(path), create)?;
    // A rename would also replace a file that its owner has made read-only.
    match OpenOptions::new().append(true).open(path) {
        Ok(earlier) => draft.as_file().set_permissions(earlier.metadata()?.permissions())?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    Ok(draft)
}

fn name_of(path: Option<&Path>) -> String {
    path.map_or("to standard output".to_owned(), |path| path.display().to_string())
}

/// Writes text to the file at `path`, or to standard output for `None` and `-`, with nothing in it that would steer a
/// terminal. A reader that has left, as `head` does, is no error.
pub fn write(path: Option<&Path>, content: impl AsRef<[u8]>) -> Result<(), WriteError> {
    write_raw(path, &*text::escaped(&String::from_utf8_lossy(content.as_ref())))
}

/// Like [`write()`], for an image, or for a page that has colours of its own and has made its users' text printable.
pub fn write_raw(path: Option<&Path>, content: impl AsRef<[u8]>) -> Result<(), WriteError> {
    match Destination::of(path).and_then(|destination| destination.write(content.as_ref())) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(WriteError { destination: name_of(path), cause }),
        _ => Ok(()),
    }
}

/// Finds out before a long job whether [`write()`] could work, and that it would replace none of `inputs`.
pub fn check(path: Option<&Path>, inputs: &[PathBuf]) -> anyhow::Result<()> {
    let blame = |cause: io::Error| {
        let (is_mistake, error) = (is_bad_path(&cause), WriteError { destination: name_of(path), cause });
        if is_mistake { anyhow!("{error}") } else { error.into() }
    };
    if let Destination::File(file) = Destination::of(path).map_err(blame)? {
        for input in inputs {
            let (name, shown) = (name_of(path), input.display());
            ensure!(!precious::is_part_of(input, &file), "cannot write {name}: {shown} is an input of this command");
        }
        draft_for(&file).map_err(blame)?;
    }
    Ok(())
}

/// Like [`check`], for a command that keeps nothing of the earlier file, which must then be nothing precious.
pub fn check_replaceable(path: Option<&Path>, inputs: &[PathBuf]) -> anyhow::Result<()> {
    check(path, inputs)?;
    if let Ok(Destination::File(file)) = Destination::of(path)
        && let Some(kind) = precious::kind_of(&file)
    {
        bail!("cannot write {}: it holds {kind}. Give another name, or remove the file first", name_of(path));
    }
    Ok(())
}

/// An earlier report, whose file has been emptied. However the run ends, and even if it takes the host down, nobody can
/// then take that report for the new one.
pub struct Withdrawn(Option<(PathBuf, File)>);

impl Withdrawn {
    pub fn from(path: Option<&Path>) -> Result<Self, WriteError> {
        let withdraw = || match Destination::of(path)? {
            Destination::File(file) if would_replace(&file) => {
                let earlier = File::open(&file)?;
                replace(&file, |_| Ok(()))?;
                Ok(Self(Some((file, earlier))))
            }
            _ => Ok(Self(None)),
        };
        withdraw().map_err(|cause| WriteError { destination: name_of(path), cause })
    }

    /// Puts the report back, because the command was refused and nothing ran.
    pub fn restore(&self) -> Result<(), WriteError> {
        let Some((path, earlier)) = &self.0 else { return Ok(()) };
        let fill = |mut draft: &File| {
            io::copy(&mut &*earlier, &mut draft)?;
            draft.set_modified(earlier.metadata()?.modified()?)
        };
        replace(path, fill).map_err(|cause| WriteError { destination: name_of(Some(path)), cause })
    }
}

/// Whether [`write()`] would change nothing.
pub fn holds(path: &Path, content: &str) -> bool {
    would_replace(path) && fs::read(path).is_ok_and(|earlier| earlier == text::escaped(content).as_bytes())
}

/// Whether [`write()`] would replace a file that holds something.
pub fn would_replace(path: &Path) -> bool {
    let holds_something = |file: &Path| fs::metadata(file).is_ok_and(|metadata| metadata.len() > 0);
    matches!(Destination::of(Some(path)), Ok(Destination::File(file)) if holds_something(&file))
}

/// Whether [`write()`] would go to standard output.
pub fn is_stdout(path: Option<&Path>) -> bool {
    matches!(Destination::of(path), Ok(Destination::Stdout))
}

/// Writes a line to standard error, if that can be done: there is nowhere else to complain.
pub fn note(line: impl Display) {
    note_styled(&text::printable(&line.to_string()));
}

/// Like [`note`], for a page that has colours of its own and has made its users' text printable.
pub fn note_styled(page: &str) {
    let _ = signals::fatal_during(|| writeln!(io::stderr(), "{page}"));
}
