//! Ctrl-C, SIGTERM and SIGHUP. They end the process, until [`catch`] turns them into a request to stop.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on a signal sets the flag that is returned, so that VMMs are stopped and results are saved.
/// A caught signal does not end a read, so every input must have been read by now.
pub fn catch() -> io::Result<Arc<AtomicBool>> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        if signal != SIGHUP || !is_under_nohup() {
            flag::register_conditional_default(signal, Arc::clone(&FATAL))?;
            flag::register(signal, Arc::clone(&INTERRUPTED))?;
        }
    }
    Ok(Arc::clone(&INTERRUPTED))
}

/// The flag that a caught signal sets.
pub fn interrupted() -> &'static AtomicBool {
    &INTERRUPTED
}

/// Lets a signal end the process during `write`, which waits for a reader and so may never return.
pub fn fatal_during<T>(write: impl FnOnce() -> T) -> T {
    FATAL.store(true, Ordering::SeqCst);
    let result = write();
    FATAL.store(false, Ordering::SeqCst);
    result
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (SIGHUP - 1) != 0)
}
