//! Carries out the [`Job`].

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result};

use super::perf;
use crate::channel::{self, Stream, send};
use crate::job::{Event, JOB_FILE, Job, Step};

pub fn main() -> ! {
    channel::end(run())
}

fn run() -> Result<()> {
    let job: Job = serde_json::from_slice(&fs::read(JOB_FILE)?)?;
    if job.nmi_watchdog {
        fs::write("/proc/sys/kernel/nmi_watchdog", "1").context("the kernel has no NMI watchdog on this CPU")?;
    }
    let _pinned = perf::pin(job.pinned_counters)?;
    for step in &job.steps {
        execute(step, &job).with_context(|| format!("cannot run {}", step.program.display()))?;
    }
    if job.symbols {
        send(Stream::Symbols, &fs::read("/proc/kallsyms").context("the kernel has no /proc/kallsyms")?);
    }
    Ok(())
}

fn execute(step: &Step, job: &Job) -> Result<()> {
    let read_output = || fs::read(Path::new(&job.folder).join(step.output.as_ref()?)).ok();
    let old_output = read_output();
    report(&Event::StepStarts);
    let start = Instant::now();
    let mut child = Command::new(&step.program)
        .args(&step.arguments)
        .current_dir(&job.folder)
        .envs(job.environment.iter().cloned())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
    thread::scope(|scope| {
        scope.spawn(|| relay(stderr, Stream::Stderr));
        relay(stdout, Stream::Stdout);
    });
    let status = child.wait()?;
    let seconds = start.elapsed().as_secs_f64();
    if status.code().is_none() {
        send(Stream::Stderr, format!("lab: {} was ended by {status}\n", step.program.display()).as_bytes());
    }
    report(&Event::StepEnds { code: status.code().map(|code| code as u8), seconds });
    if let Some(output) = read_output().filter(|output| Some(output) != old_output.as_ref()) {
        send(Stream::Output, &output);
    }
    Ok(())
}

fn relay(mut pipe: impl Read, stream: Stream) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = pipe.read(&mut buffer) {
        send(stream, &buffer[..length]);
    }
}

fn report(event: &Event) {
    send(Stream::Events, &serde_json::to_vec(event).expect("events are plain data"));
}
