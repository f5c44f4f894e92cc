//! Which tool wrote a text, and what the readers yield.

use std::collections::BTreeSet;

use crate::cpuid::Registers;

/// The tool behind a dump. Its lines are read alike whichever it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Format {
    #[strum(to_string = "A CPUID dump")]
    Plain,
    #[strum(to_string = "An AIDA64 dump")]
    Aida64,
    #[strum(to_string = "A libcpuid dump")]
    Libcpuid,
    #[strum(to_string = "libvirt's CPU data")]
    Libvirt,
    #[strum(to_string = "A Firecracker fingerprint")]
    Firecracker,
    #[strum(to_string = "A dump from kcpuid")]
    Kcpuid,
    #[strum(to_string = "Xen's CPU policies")]
    Xen,
    #[strum(to_string = "A log of VirtualBox")]
    VirtualBox,
    #[strum(to_string = "A log of VMware")]
    Vmware,
}

impl Format {
    /// `text` is in lower case.
    pub fn of(text: &str) -> Self {
        let marks = [
            ("basic_cpuid[", Self::Libcpuid),
            ("<cpuid ", Self::Libvirt),
            ("leafs :", Self::Kcpuid),
            (": subleafs:", Self::Kcpuid),
            (":ffffffff -> ", Self::Xen),
            ("gst: 00000000", Self::VirtualBox),
            (" level 00000000", Self::Vmware),
            ("cpuid 00000000", Self::Aida64),
        ];
        marks.into_iter().find(|(mark, _)| text.contains(mark)).map_or(Self::Plain, |(_, format)| format)
    }

    /// Whether it leaves out a leaf whose registers are all zero.
    pub fn omits_zeros(self) -> bool {
        matches!(self, Self::Kcpuid | Self::Xen)
    }
}

#[derive(Clone, Copy)]
pub struct Leaf {
    pub leaf: u32,
    pub subleaf: Option<u32>,
    pub registers: Registers,
}

/// All that a text says of CPUs.
#[derive(Default)]
pub struct Listing {
    /// The leaves in their order, under the name of whose they are, such as `guest` or `host`. It may be empty.
    pub views: indexmap::IndexMap<String, Vec<Leaf>>,
    /// IA32_PERF_CAPABILITIES.
    pub capabilities: BTreeSet<u64>,
}

pub const GUEST: &str = "guest";
pub const HOST: &str = "host";

/// What to do when a text will not serve.
pub const USE_CPUID: &str = "run `cpuid -r` on that machine, and import its output";

/// What a text is that cannot hold the leaves, and how to get them. `text` is in lower case.
pub fn explain(text: &str) -> Option<String> {
    const USE_QEMU: &str = "`pmucheck run --backend qemu -- -accel kvm -cpu MODEL,pmu=on` checks what QEMU gives a guest, \
                            and `cpuid -r` inside a guest makes a dump to import";
    const IN_GUEST: &str = "run `cpuid -r` inside the guest, and import its output";
    const ON_WINDOWS: &str = "save a text report from CPU-Z or a CPUID dump from AIDA64, or run `cpuid -r` under Linux";
    const ON_XEN: &str = "run `xen-cpuid -p` in dom0, or `cpuid -r` inside a guest";
    const WHOLE_LOG: &str = "import the whole log of a VM that has started, or run `cpuid -r` inside the guest";
    let kinds: [(&[&str], &str, &str); 18] = [
        (&["vendor_id = \"", "(0xa):", "(0xa/e"], "the decoded output of `cpuid`", "run `cpuid -r` (the -r is needed)"),
        (&["cpuid_0x"], "the decoded output of `kcpuid`", "run `kcpuid -r` or `cpuid -r`"),
        (&["x86info v"], "the decoded output of `x86info`", "run `x86info -r` or `cpuid -r`"),
        (&["\"props\"", "\"qmp\"", "\"return\":"], "an answer of QEMU's QMP", USE_QEMU),
        (&["recognized cpuid flags", "available cpus:"], "QEMU's list of CPU models", USE_QEMU),
        (&["coreinfo", "logical to physical processor map"], "the output of Coreinfo", ON_WINDOWS),
        (&["cpu-z"], "a part of a report from CPU-Z", "save the whole report as text, or run `cpuid -r` under Linux"),
        (&["hw_caps", "xen_version"], "the output of `xl info`", ON_XEN),
        (&["dynamic sets:", "static sets:"], "a list of Xen's feature sets", ON_XEN),
        (&["virtualhw.version", "vmx|", "log for vmware"], "a configuration or a part of a log of VMware", WHOLE_LOG),
        (&["virtualbox vm ", "<virtualbox"], "a configuration or a part of a log of VirtualBox", WHOLE_LOG),
        (&["<domain", "<capabilities", "<cpu>", "<cpu "], "libvirt's description of a CPU model", IN_GUEST),
        (&["performance events:", "... generic ", "linux version ", "origin=\""], "a kernel log (dmesg)", USE_CPUID),
        (&["vendor id:", "cpu op-mode", "\"lscpu\""], "the output of `lscpu`", USE_CPUID),
        (&["bogomips", "cpu family"], "/proc/cpuinfo", USE_CPUID),
        (&["machdep.cpu."], "the output of `sysctl`", USE_CPUID),
        (&["performance counter stats", "[hardware event]"], "the output of `perf`", USE_CPUID),
        (&["\"eventname\""], "an event file", "give it to --events"),
    ];
    let (_, what, advice) = kinds.iter().find(|(marks, ..)| marks.iter().any(|mark| text.contains(mark)))?;
    Some(format!("this is {what}, which holds no PMU leaves of CPUID in raw form; {advice}"))
}
