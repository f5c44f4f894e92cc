//! The calls that no crate offers safely. All of the KVM backend's unsafe code is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::sync::Arc;

use kvm_bindings::{KVMIO, kvm_pmu_event_filter, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, PERF_TYPE_RAW, perf_event_attr};
use pmucheck_guest::x86::EventFilter;
use vm_memory::{Address, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_ptr;
use vmm_sys_util::ioctl_iow_nr;

ioctl_iow_nr!(KVM_SET_PMU_EVENT_FILTER, KVMIO, 0xb2, kvm_pmu_event_filter);

/// KVM takes 300, and a case offers it more.
const MOST_FILTER_ENTRIES: usize = 512;

/// A VM that keeps its memory mapped. Each of its vCPUs holds one of these.
pub struct MappedVm {
    pub fd: VmFd,
    _memory: Arc<GuestMemoryMmap>,
}

impl MappedVm {
    pub fn new(fd: VmFd, memory: &Arc<GuestMemoryMmap>) -> io::Result<Self> {
        for (slot, region) in (0..).zip(memory.iter()) {
            let (guest_phys_addr, userspace_addr) = (region.start_addr().raw_value(), region.as_ptr() as u64);
            let region = kvm_userspace_memory_region {
                slot,
                guest_phys_addr,
                memory_size: region.len(),
                userspace_addr,
                flags: 0,
            };
            // SAFETY: the regions do not overlap, and they stay mapped for as long as a vCPU of this VM can run.
            unsafe { fd.set_user_memory_region(region) }?;
        }
        Ok(Self { fd, _memory: Arc::clone(memory) })
    }

    pub fn set_event_filter(&self, filter: &EventFilter) -> io::Result<()> {
        #[repr(C)]
        struct Argument {
            header: kvm_pmu_event_filter,
            events: [u64; MOST_FILTER_ENTRIES],
        }
        let header = kvm_pmu_event_filter {
            action: filter.action,
            nevents: filter.entries.len() as u32,
            fixed_counter_bitmap: filter.fixed_counters,
            flags: filter.flags,
            ..Default::default()
        };
        let mut argument = Argument { header, events: [0; _] };
        argument
            .events
            .get_mut(..filter.entries.len())
            .ok_or(io::ErrorKind::InvalidInput)?
            .copy_from_slice(&filter.entries);
        // SAFETY: the kernel only reads the header and as many entries as it announces, which are all there.
        let result = unsafe { ioctl_with_ptr(&self.fd, KVM_SET_PMU_EVENT_FILTER(), &raw const argument) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

/// A pinned perf event that counts the raw event `config` in this thread's user space.
pub fn pinned_event(config: u64) -> io::Result<File> {
    let mut attributes = perf_event_attr::default();
    (attributes.type_, attributes.size, attributes.config) =
        (PERF_TYPE_RAW, size_of::<perf_event_attr>() as u32, config);
    attributes.set_pinned(1);
    attributes.set_exclude_kernel(1);
    // SAFETY: the attributes are initialised, and carry their own size.
    let fd = unsafe { perf_event_open_sys::perf_event_open(&mut attributes, 0, -1, -1, PERF_FLAG_FD_CLOEXEC.into()) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { File::from_raw_fd(fd) }) }
}
