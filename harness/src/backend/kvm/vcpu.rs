//! A vCPU on a thread of its own.
//!
//! KVM binds a counter's perf event to the thread that programs it. On a shared thread one vCPU's counters would count
//! another's code, and those that a finished payload left behind would crowd out the next one's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use kvm_ioctls::{VcpuExit, VcpuFd};
use pmucheck_guest::x86::protocol;
use pmucheck_machine::Exit;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::raw::MappedVm;

/// Payloads take milliseconds between two exits to user space.
const TIME_LIMIT: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce(&mut VcpuFd) + Send>;

pub struct VcpuThread {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
    stop: Arc<AtomicBool>,
}

impl VcpuThread {
    pub fn spawn(mut fd: VcpuFd, vm: Arc<MappedVm>) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let serve = move || {
            queue.into_iter().for_each(|job| job(&mut fd));
            drop((fd, vm));
        };
        let thread = thread::Builder::new().stack_size(256 << 10).spawn(serve).context("starting a vCPU's thread")?;
        Ok(Self { jobs, thread, stop: Arc::default() })
    }

    fn post<T: Send + 'static>(&self, job: impl FnOnce(&mut VcpuFd) -> T + Send + 'static) -> Receiver<T> {
        let (reply, result) = mpsc::sync_channel(1);
        // If the thread is gone, so is the reply, and the receiver says so.
        let _ = self.jobs.send(Box::new(move |fd| drop(reply.send(job(fd)))));
        result
    }

    pub fn call<T: Send + 'static>(&self, job: impl FnOnce(&mut VcpuFd) -> Result<T> + Send + 'static) -> Result<T> {
        self.post(job).recv().context("the vCPU's thread ended")?
    }

    pub fn start(&self) -> Receiver<Result<Exit>> {
        let stop = Arc::clone(&self.stop);
        self.post(move |fd| run(fd, &stop))
    }

    /// Waits for the exit of a vCPU that was started, and stops it at the time limit.
    pub fn wait(&self, exit: &Receiver<Result<Exit>>) -> Result<Exit> {
        let mut patience = TIME_LIMIT;
        loop {
            match exit.recv_timeout(patience) {
                Err(RecvTimeoutError::Timeout) => self.kick()?,
                result => return result.context("the vCPU's thread ended")?,
            }
            // The signal is lost if it comes just outside KVM_RUN.
            patience = Duration::from_millis(10);
        }
    }

    fn kick(&self) -> Result<()> {
        extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| register_signal_handler(SIGRTMIN(), interrupt_only).expect("SIGRTMIN can have a handler"));
        self.stop.store(true, Ordering::Relaxed);
        self.thread.kill(SIGRTMIN()).context("signalling the vCPU's thread")
    }

    /// Ends the thread, and with it the perf events that it has.
    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.thread.join();
    }
}

fn run(fd: &mut VcpuFd, stop: &AtomicBool) -> Result<Exit> {
    loop {
        return Ok(match fd.run() {
            Ok(VcpuExit::IoOut(port, &[a, b, c, d])) if port == u16::from(protocol::PORT) => {
                Exit::Hypercall(u32::from_le_bytes([a, b, c, d]))
            }
            Ok(VcpuExit::Shutdown) => Exit::Crashed("a triple fault".to_owned()),
            Ok(other) => {
                let exit = format!("{other:x?}");
                Exit::Crashed(format!("KVM_RUN ended with {exit} at {:#x}", fd.get_regs().context("KVM_GET_REGS")?.rip))
            }
            Err(error) if error.errno() != libc::EINTR => return Err(error).context("KVM_RUN"),
            Err(_) if stop.load(Ordering::Relaxed) => Exit::TimedOut,
            Err(_) => continue,
        });
    }
}
