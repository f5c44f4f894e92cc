//! Builds Bochs 2.7 and the shim into a shared object.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache::{self, Cache};
use crate::debian::{self, Debian};
use crate::tool;

const HEADER: &str = include_str!("../../shim/instrument.h");
const SHIM: &str = include_str!("../../shim/shim.cc");

/// Hidden symbols keep position-independent code as fast as an executable's.
const COMPILER_FLAGS: &str =
    "-O2 -w -std=gnu++14 -fPIC -fvisibility=hidden -fno-stack-protector -fcf-protection=none -U_FORTIFY_SOURCE";

const SHIM_FLAGS: &str = "-I. -Iinstrument/stubs -fno-access-control -shared -pthread -Wl,--no-undefined,--wrap=signal";

const CONFIGURE: &str = "--with-nogui --enable-instrumentation=instrument/stubs --enable-cpu-level=6 \
    --enable-x86-64 --enable-vmx=2 --enable-svm --enable-avx --enable-pci \
    --enable-repeat-speedups --enable-fast-function-calls --enable-handlers-chaining --enable-trace-linking \
    --disable-plugins --disable-docbook --disable-readline --disable-cdrom --disable-show-ips --disable-stats \
    --disable-large-ramfile";

const OBJECTS: &[&str] =
    &["logio.o", "main.o", "config.o", "pc_system.o", "osdep.o", "plugin.o", "crc.o", "bxthread.o"];
const LIBRARIES: &[&str] = &[
    "cpu/libcpu.a",
    "cpu/avx/libavx.a",
    "cpu/cpudb/libcpudb.a",
    "cpu/fpu/libfpu.a",
    "gui/libgui.a",
    "iodev/libiodev.a",
    "iodev/display/libdisplay.a",
    "iodev/hdimage/libhdimage.a",
    "memory/libmemory.a",
];

/// A statement that goes into a function of Bochs, where its instrumentation interface has no macro.
struct Insertion {
    file: &'static str,
    function: &'static str,
    /// The first line of the function that holds this text comes after the statement.
    before: &'static str,
    statement: &'static str,
}

const fn insert(
    file: &'static str,
    function: &'static str,
    before: &'static str,
    statement: &'static str,
) -> Insertion {
    Insertion { file, function, before, statement }
}

#[rustfmt::skip]
const INSERTIONS: &[Insertion] = &[
    insert("cpu/proc_ctrl.cc", "::CPUID(", "RAX =", "lab_cpuid(EAX, ECX, &leaf.eax);"),
    insert("cpu/proc_ctrl.cc", "::RDPMC(", "/* According", "lab_rdpmc(BX_CPU_THIS); BX_NEXT_INSTR(i);"),
    insert("cpu/msr.cc", "::rdmsr(", "val64", "LAB_MSR(lab_rdmsr(BX_CPU_THIS, index, msr))"),
    insert("cpu/exception.cc", "::interrupt(", "EXT = 0", "lab_interrupt_delivered(BX_CPU_THIS, type);"),
    insert("cpu/vmx.cc", "::VMLAUNCH(", "qualification =",
        "if (!lab_vmx_host_state_valid(BX_CPU_THIS)) { VMfail(VMXERR_VMENTRY_INVALID_VM_HOST_STATE_FIELD); BX_NEXT_TRACE(i); }"),
    insert("cpu/vmx.cc", "::VMLAUNCH(", "state_load_error =",
        "if (!lab_vmx_guest_state_valid(BX_CPU_THIS)) VMexit(VMX_VMEXIT_VMENTRY_FAILURE_GUEST_STATE | 1 << 31, 0);"),
    insert("cpu/vmx.cc", "::VMLAUNCH(", "LoadMSRs(", "lab_vmx_load_guest(BX_CPU_THIS);"),
    insert("cpu/vmx.cc", "::VMLAUNCH(", "unmask_event(", "lab_vm_entry(BX_CPU_THIS);"),
    insert("cpu/vmx.cc", "::VMexit(", "StoreMSRs(", "lab_vmx_save_guest(BX_CPU_THIS);"),
    insert("cpu/vmx.cc", "::VMexit(", "LoadMSRs(", "lab_vmx_load_host(BX_CPU_THIS);"),
    insert("cpu/svm.cc", "::VMRUN(", "svm_gif = 1", "lab_vm_entry(BX_CPU_THIS);"),
    insert("cpu/svm.cc", "::Svm_Vmexit(", "in_svm_guest = 0", "lab_vm_exit(BX_CPU_THIS);"),
    // Two departures of Bochs from AMD's manual (vol. 2, 15.14.3 and 15.20): a guest's triple fault can be
    // intercepted, and an injected NMI blocks no others.
    insert("cpu/exception.cc", "::exception(", "RESET_ON_TRIPLE_FAULT", "if (BX_CPU_THIS_PTR in_svm_guest) shutdown();"),
    insert("cpu/svm.cc", "::SvmInjectEvents(", "vector = 2;", "unmask_event(BX_EVENT_NMI);"),
    // A third (table 15-7): RDPMC faults on a bad index before it is intercepted.
    insert("cpu/proc_ctrl.cc", "::RDPMC(", "SVM_INTERCEPT0_RDPMC",
        "{ Bit64u low = RAX, high = RDX; lab_rdpmc(BX_CPU_THIS); RAX = low; RDX = high; }"),
    // Bochs masks interrupts by the guest's IF before it knows that it is in a guest, so the host's would never cause an exit.
    insert("cpu/vmx.cc", "::VMLAUNCH(", "unmask_event(", "handleInterruptMaskChange();"),
    insert("cpu/svm.cc", "::VMRUN(", "svm_gif = 1",
        "if (SVM_V_INTR_MASKING && SVM_HOST_IF) unmask_event(BX_EVENT_PENDING_INTR | BX_EVENT_PENDING_LAPIC_INTR);"),
    // Bochs's clock catches up only between chains of traces, thousands of instructions apart.
    insert("cpu/proc_ctrl.cc", "::RDTSC(", "RAX =",
        "if (BX_SMP_PROCESSORS == 1) ticks += BX_CPU_THIS_PTR icount - BX_CPU_THIS_PTR icount_last_sync;"),
    // An idle CPU goes straight to the next timer.
    insert("cpu/event.cc", "::handleWaitForEvent(", "BX_TICKN(", "BX_TICKN(bx_pc_system.getNumCpuTicksLeftNextEvent()); continue;"),
];

impl Insertion {
    fn apply(&self, source: &str) -> Option<String> {
        let function = source.find(self.function)?;
        let body = &source[function..][..source[function..].find("\n}")?];
        let line = function + body[..body.find(self.before)?].rfind('\n')? + 1;
        Some(format!("{}{}\n{}", &source[..line], self.statement, &source[line..]))
    }
}

/// Which Bochs to build.
pub struct Build<'a> {
    /// A source folder of the user's, in place of Debian's.
    pub source: Option<&'a Path>,
    /// Support for several CPUs slows a single one, so that is a build of its own.
    pub multiprocessor: bool,
}

impl Build<'_> {
    /// The programs that are needed for what `cache` does not hold yet.
    pub fn tools(&self, cache: &Cache) -> Vec<&'static str> {
        let mut tools = Vec::new();
        if !cache.has(&self.shim_key()) {
            tools.push("g++");
        }
        if !cache.has(&self.bochs_key()) {
            tools.extend(["make", "ar", "cp", "sh"]);
            if self.source.is_none() {
                tools.extend(debian::TOOLS);
                tools.push("dpkg-source");
            }
        }
        tools
    }

    /// The shared object, built if need be.
    pub fn library(&self, cache: &Cache, debian: &Debian) -> Result<PathBuf> {
        let entry = cache.entry(&self.shim_key(), |folder| {
            let bochs = cache.entry(&self.bochs_key(), |folder| self.compile(&folder.join("tree"), debian))?;
            link(&bochs.join("tree"), folder)
        })?;
        Ok(entry.join("bochs.so"))
    }

    fn bochs_key(&self) -> String {
        let insertions: Vec<_> = INSERTIONS.iter().map(|each| (each.function, each.before, each.statement)).collect();
        let source = self.source.and_then(|source| source.canonicalize().ok());
        cache::key("bochs", (HEADER, COMPILER_FLAGS, CONFIGURE, insertions, source, self.multiprocessor))
    }

    fn shim_key(&self) -> String {
        cache::key("shim", (self.bochs_key(), SHIM))
    }

    fn compile(&self, tree: &Path, debian: &Debian) -> Result<()> {
        match self.source {
            Some(source) => copy_source(source, tree)?,
            None => debian.source("bochs", tree)?,
        }
        pmucheck::output::note(format_args!("lab: building Bochs, once"));
        fs::write(tree.join("instrument/stubs/instrument.h"), HEADER)?;
        for insertion @ Insertion { file, function, before, .. } in INSERTIONS {
            let path = tree.join(file);
            let changed = insertion.apply(&String::from_utf8_lossy(&fs::read(&path)?));
            let changed =
                changed.with_context(|| format!("this is not Bochs 2.7: {file} has no `{before}` in {function}"))?;
            fs::write(path, changed)?;
        }
        tool::output(
            Command::new("sh")
                .arg("configure")
                .args(CONFIGURE.split_whitespace())
                .args(self.multiprocessor.then_some("--enable-smp"))
                .env("CXXFLAGS", COMPILER_FLAGS)
                .env("CFLAGS", "-O2 -w -fPIC")
                .current_dir(tree),
        )?;
        tool::output(tool::make().args(OBJECTS).args(LIBRARIES).current_dir(tree))?;
        Ok(())
    }
}

fn copy_source(source: &Path, tree: &Path) -> Result<()> {
    // Bochs's repository keeps the emulator one folder down.
    let source = [source.to_owned(), source.join("bochs")]
        .into_iter()
        .find(|folder| folder.join("bochs.h").exists())
        .with_context(|| format!("{} is not a Bochs source folder", source.display()))?;
    ensure!(!source.join("config.h").exists(), "{} has been built in: run `make dist-clean` there", source.display());
    tool::output(Command::new("cp").args(["-R", "--no-preserve=mode", "--"]).arg(source.join(".")).arg(tree))?;
    Ok(())
}

fn link(tree: &Path, folder: &Path) -> Result<()> {
    fs::write(folder.join("shim.cc"), SHIM)?;
    tool::output(
        Command::new("g++")
            .args(COMPILER_FLAGS.split(' '))
            .args(SHIM_FLAGS.split(' '))
            .arg("-o")
            .args([folder.join("bochs.so"), folder.join("shim.cc")])
            .args(OBJECTS)
            .arg("-Wl,--start-group")
            .args(LIBRARIES)
            .arg("-Wl,--end-group")
            .current_dir(tree),
    )?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "void C::one()\n{\n  step();\n}\n\nvoid C::two()\n{\n  first();\n  x = step();\n}\n";

    #[test]
    fn a_statement_goes_into_the_function_that_is_named() {
        let changed = insert("", "::two(", "step(", "hook();").apply(SOURCE).unwrap();
        assert_eq!(changed, SOURCE.replace("  x =", "hook();\n  x ="));
    }

    #[test]
    fn a_line_of_a_later_function_is_no_match() {
        assert!(insert("", "::one(", "first(", "hook();").apply(SOURCE).is_none());
    }
}
