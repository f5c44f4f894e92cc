//! Stops a guest in one QEMU, saves it to a file, and resumes it in another. No socket is opened.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::{Value, json};

use crate::backend::vmm::{self, Limits, Session, Stop, Vmm};

const POLL: Duration = Duration::from_millis(5);

pub enum Migration {
    /// With the serial output of both QEMUs.
    Tried(Session),
    /// QEMU would not start, as for a CPU with `invtsc`.
    Refused(String),
}

/// Boots `image`, migrates it when it prints the line `paused`, and then sends it a byte on its serial port.
pub fn boot(qemu: &Vmm, image: &Path, paused: &str, interrupted: &AtomicBool) -> Result<Migration> {
    let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
    let (state, saved) = (folder.path().join("state"), folder.path().join("saved"));
    let quoted = |path: &Path| shlex::try_quote(&path.to_string_lossy()).map(String::from);
    // QEMU has `file:` only from version 8.2, and reports completion before `cat` has written all.
    let save = format!("exec:cat >{} && : >{}", quoted(&state)?, quoted(&saved)?);
    let restore = format!("exec:cat {}", quoted(&state)?);

    let (source, limits) = (Monitor::new(folder.path().join("source"))?, qemu.limits(interrupted));
    let save_when_paused = |line: &str| {
        if line == paused {
            source.execute("stop", json!({}));
            source.execute("migrate", json!({ "uri": save }));
        }
        (limits.is_last_line)(line)
    };
    let limits_of_source = Limits { is_last_line: &save_when_paused, ..limits };
    let first = source.run(&mut qemu.command(image), Stdio::null(), limits_of_source, "quit", || saved.exists())?;
    match source.migration_end() {
        _ if first.stop != Stop::Exited => return Ok(Migration::Tried(first)),
        None => return Ok(Migration::Tried(first)),
        Some(MigrationEnd::Refused(why)) => return Ok(Migration::Refused(why)),
        Some(MigrationEnd::Failed) => bail!("QEMU could not save the guest"),
        Some(MigrationEnd::Completed) => {}
    }

    let destination = Monitor::new(folder.path().join("destination"))?;
    destination.execute("migrate-incoming", json!({ "uri": restore }));
    // A single byte could arrive before the UART's state is restored, and be lost.
    let bytes = File::open("/dev/zero").context("cannot open /dev/zero")?;
    let second =
        destination.run(qemu.command(image).args(["-incoming", "defer"]), bytes.into(), limits, "cont", || true)?;
    if let Some(MigrationEnd::Refused(_) | MigrationEnd::Failed) = destination.migration_end() {
        bail!("QEMU could not restore the guest");
    }
    Ok(Migration::Tried(Session { serial: first.serial + &second.serial, stop: second.stop }))
}

enum MigrationEnd {
    Completed,
    Failed,
    Refused(String),
}

/// QMP through a `pipe` character device: commands go into a FIFO, and replies into a plain file.
struct Monitor {
    path: PathBuf,
    commands: File,
}

impl Monitor {
    fn new(path: PathBuf) -> Result<Self> {
        let fifo = path.with_extension("in");
        let create = || -> std::io::Result<File> {
            File::create(path.with_extension("out"))?;
            mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR)?;
            // Opened for reading too, it takes commands before QEMU has started.
            File::options().read(true).write(true).open(&fifo)
        };
        let monitor = Self { commands: create().context("cannot create the pipe to QEMU's monitor")?, path };
        monitor.execute("qmp_capabilities", json!({}));
        monitor.execute(
            "migrate-set-capabilities",
            json!({ "capabilities": [{ "capability": "events", "state": true }] }),
        );
        Ok(monitor)
    }

    fn execute(&self, command: &str, arguments: Value) {
        let line = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        (&self.commands).write_all(line.as_bytes()).expect("a pipe with a reader has room for a few lines");
    }

    fn migration_end(&self) -> Option<MigrationEnd> {
        let replies = fs::read(self.path.with_extension("out")).ok()?;
        serde_json::Deserializer::from_slice(&replies).into_iter::<Value>().map_while(Result::ok).find_map(|reply| {
            match (reply["error"]["desc"].as_str(), reply["data"]["status"].as_str()) {
                (Some(why), _) => Some(MigrationEnd::Refused(why.to_owned())),
                (_, Some("failed")) => Some(MigrationEnd::Failed),
                (_, Some("completed")) => Some(MigrationEnd::Completed),
                _ => None,
            }
        })
    }

    /// Runs `qemu`, and gives it the command `then` once its migration has completed and `is_ready`.
    fn run(
        &self,
        qemu: &mut Command,
        input: Stdio,
        limits: Limits,
        then: &str,
        is_ready: impl Fn() -> bool + Sync,
    ) -> Result<Session> {
        let device = format!("pipe,id=pmucheck,path={}", self.path.to_string_lossy().replace(',', ",,"));
        qemu.args(["-chardev", &device, "-mon", "chardev=pmucheck,mode=control"]);
        let has_ended = AtomicBool::new(false);
        thread::scope(|scope| {
            let steer = || {
                while !has_ended.load(Ordering::Relaxed) {
                    match self.migration_end() {
                        Some(MigrationEnd::Completed) if is_ready() => return self.execute(then, json!({})),
                        Some(MigrationEnd::Failed | MigrationEnd::Refused(_)) => {
                            return self.execute("quit", json!({}));
                        }
                        _ => thread::sleep(POLL),
                    }
                }
            };
            thread::Builder::new().spawn_scoped(scope, steer)?;
            let session = vmm::run(qemu, input, limits);
            has_ended.store(true, Ordering::Relaxed);
            session
        })
    }
}
