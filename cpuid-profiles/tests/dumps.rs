//! Importing CPUID dumps. The dumps are written here, in each tool's format, from the built-in profiles.

use pmucheck_profiles::{Dump, Pmu, Profile, cpuid};
use rstest::rstest;

type Line = (u32, u32, [u32; 4]);
type Writer = fn(&[Line]) -> String;

fn pmu(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

/// Every leaf of a CPU with this profile. A `kind` other than 0 makes it one core of a hybrid CPU.
fn cpu(name: &str, kind: u32) -> Vec<Line> {
    let leaves = pmu(name).leaves();
    let read = |leaf, subleaf| {
        let own = match (leaf, subleaf) {
            (0, _) => leaves.read(0, 0),
            (7, 0) if kind != 0 => [0, 0, 0, cpuid::HYBRID.mask],
            (0x1a, _) => [kind, 0, 0, 0],
            (0x8000_0000, _) => [0x8000_0008, 0, 0, 0],
            (0x8000_0008, _) => [0x3030, 0, 0, 0],
            _ => [0; 4],
        };
        (leaf, subleaf, leaves.apply(leaf, subleaf, own))
    };
    let all = (0..=read(0, 0).2[0]).chain(0x8000_0000..=read(0x8000_0000, 0).2[0]);
    let subleaves = |leaf| 0..if matches!(leaf, 7 | 0x23) { 4 } else { 1 };
    all.flat_map(|leaf| subleaves(leaf).map(move |subleaf| read(leaf, subleaf))).collect()
}

fn raw(cpu: &[Line]) -> String {
    let line = |(leaf, subleaf, [a, b, c, d]): &Line| {
        format!("   {leaf:#010x} {subleaf:#04x}: eax={a:#010x} ebx={b:#010x} ecx={c:#010x} edx={d:#010x}\n")
    };
    format!("CPU:\n{}", cpu.iter().map(line).collect::<String>())
}

fn aida64(cpu: &[Line]) -> String {
    // Subleaf 2 is left out, as the tool leaves out invalid ones, so counting lines would go wrong.
    let lines = cpu.iter().filter(|line| line.1 != 2).map(|(leaf, subleaf, [a, b, c, d])| {
        format!("CPUID {leaf:08X}: {a:08X}-{b:08X}-{c:08X}-{d:08X} [SL {subleaf:02X}] [comment]\n")
    });
    format!("CPUID Revision : 000306C3h\n------[ Logical CPU #0 ]------\n{}", lines.collect::<String>())
}

fn old_aida64(cpu: &[Line]) -> String {
    cpu.iter()
        .map(|(leaf, _, [a, b, c, d])| format!("CPUID {leaf:08x}  \t{a:08x} {b:08x} {c:08x} {d:08x} [375H]\n"))
        .collect()
}

fn libvirt(cpu: &[Line]) -> String {
    let line = |(leaf, subleaf, [a, b, c, d]): &Line| {
        let registers = format!("eax='{a:#010x}' ebx='{b:#010x}' ecx='{c:#010x}' edx='{d:#010x}'");
        format!("  <cpuid eax_in='{leaf:#010x}' ecx_in='{subleaf:#04x}' {registers}/>\n")
    };
    format!("<cpudata arch='x86'>\n{}</cpudata>\n", cpu.iter().map(line).collect::<String>())
}

fn libcpuid(cpu: &[Line]) -> String {
    let array = |name: &'static str, base: u32| {
        (0..32).map(move |index| {
            let line = cpu.iter().find(|line| line.0 == base + index);
            let [a, b, c, d] = line.map_or([0xdead_beef; 4], |line| line.2);
            format!("{name}[{index}]={a:08x} {b:08x} {c:08x} {d:08x}\n")
        })
    };
    array("basic_cpuid", 0).chain(array("ext_cpuid", 0x8000_0000)).collect()
}

fn firecracker(cpu: &[Line]) -> String {
    let leaf = |(leaf, subleaf, values): &Line| {
        let register = |(name, value)| serde_json::json!({"register": name, "bitmap": format!("{value:#034b}")});
        let modifiers: Vec<_> = ["eax", "ebx", "ecx", "edx"].into_iter().zip(values).map(register).collect();
        serde_json::json!({"leaf": format!("{leaf:#x}"), "subleaf": format!("{subleaf:#x}"), "modifiers": modifiers})
    };
    format!(
        "{:#}\n",
        serde_json::json!({"guest_cpu_config": {"cpuid_modifiers": Vec::from_iter(cpu.iter().map(leaf))}})
    )
}

fn lines(cpu: &[Line], line: impl Fn(u32, u32, [u32; 4]) -> String) -> String {
    cpu.iter().map(|&(leaf, subleaf, registers)| line(leaf, subleaf, registers) + "\n").collect()
}

fn without_zeros(cpu: &[Line]) -> Vec<Line> {
    cpu.iter().copied().filter(|line| line.2 != [0; 4]).collect()
}

fn kcpuid(cpu: &[Line]) -> String {
    let body = lines(&without_zeros(cpu), |leaf, subleaf, [a, b, c, d]| {
        let head = match (leaf, subleaf) {
            (7 | 0x23, 0) => format!("{leaf:#010x}: subleafs:\n  0"),
            (7 | 0x23, _) => format!(" {subleaf:2}"),
            _ => format!("{leaf:#010x}"),
        };
        format!("{head}: EAX={a:#010x}, EBX={b:#010x}, ECX={c:#010x}, EDX={d:#010x}")
    });
    format!("Standard Leafs :\n================\n{body}")
}

fn xen(cpu: &[Line]) -> String {
    lines(&without_zeros(cpu), |leaf, subleaf, [a, b, c, d]| {
        let subleaf = if matches!(leaf, 7 | 0x23) { subleaf } else { u32::MAX };
        format!("  {leaf:08x}:{subleaf:08x} -> {a:08x}:{b:08x}:{c:08x}:{d:08x}")
    })
}

fn x86info(cpu: &[Line]) -> String {
    lines(cpu, |leaf, _, [a, b, c, d]| {
        format!("eax in: {leaf:#010x}, eax = {a:08x} ebx = {b:08x} ecx = {c:08x} edx = {d:08x}")
    })
}

/// It has no subleaf numbers, and subleaf 2 is left out.
fn cpu_z(cpu: &[Line]) -> String {
    let valid: Vec<_> = cpu.iter().copied().filter(|line| line.1 != 2).collect();
    lines(&valid, |leaf, _, [a, b, c, d]| format!("\t{leaf:#010X}\t\t{a:#010X}\t{b:#010X}\t{c:#010X}\t{d:#010X}"))
}

fn cpucontrol(cpu: &[Line]) -> String {
    lines(cpu, |leaf, subleaf, [a, b, c, d]| {
        let subleaf = if subleaf == 0 { String::new() } else { format!(", level_type {subleaf:#x}") };
        format!("cpuid level {leaf:#x}{subleaf}: {a:#010x} {b:#010x} {c:#010x} {d:#010x}")
    })
}

fn table(cpu: &[Line]) -> String {
    lines(cpu, |leaf, subleaf, [a, b, c, d]| format!("{leaf:08x} {subleaf:08x} {a:08x} {b:08x} {c:08x} {d:08x}"))
}

fn printk(cpu: &[Line]) -> String {
    lines(cpu, |leaf, subleaf, [a, b, c, d]| {
        format!("[   12.000345] leaf {leaf:#x} subleaf {subleaf}: eax={a:#x} ebx={b:#x} ecx={c:#x} edx={d:#x}")
    })
}

fn kvm_entries(cpu: &[Line]) -> String {
    lines(cpu, |leaf, subleaf, [a, b, c, d]| {
        format!("function={leaf:#x} index={subleaf} flags=0x1 eax={a:#x} ebx={b:#x} ecx={c:#x} edx={d:#x}")
    })
}

fn coloured(cpu: &[Line]) -> String {
    let body: String = raw(cpu).lines().map(|line| format!("\x1b[32m{}\x1b[0m\n", line.trim())).collect();
    format!("noise \x1b]\n{body}")
}

fn vmware(cpu: &[Line], label: &str) -> String {
    lines(cpu, |leaf, subleaf, [a, b, c, d]| {
        let registers = format!("{a:#010x} {b:#010x} {c:#010x} {d:#010x}");
        format!("2026-01-02T03:04:05.678Z In(05) vmx {label} level {leaf:08x}, {subleaf:2x}: {registers}")
    })
}

/// Each of the guest's lines, followed by the host's. The two have the same leaves.
fn in_turn(guest: &[Line], host: &[Line], pair: impl Fn(Line, Line) -> String) -> String {
    guest.iter().zip(host).map(|(&guest, &host)| pair(guest, host)).collect()
}

fn virtualbox(guest: &[Line], host: &[Line]) -> String {
    let words = |[a, b, c, d]: [u32; 4]| format!("{a:08x} {b:08x} {c:08x} {d:08x}");
    in_turn(guest, host, |(leaf, subleaf, guest), (.., host)| {
        let (guest, host) = (words(guest), words(host));
        format!("00:00:02.000010 Gst: {leaf:08x}/{subleaf:04x}  {guest}\n00:00:02.000011 Hst:                {host}\n")
    })
}

fn vmware_comparison(guest: &[Line], host: &[Line]) -> String {
    in_turn(guest, host, |guest, host| {
        let differing = if guest == host { vec![] } else { vec![host] };
        vmware(&[guest], "guest vs. host CPUID guest") + &vmware(&differing, "guest vs. host CPUID *host")
    })
}

fn vmware_log(guest: &[Line], host: &[Line]) -> String {
    vmware(host, "CPUID[0]") + &vmware(host, "hostCPUID") + &vmware_comparison(guest, host)
}

fn xen_policies(guest: &[Line], host: &[Line]) -> String {
    format!("Host policy: 9 leaves, 2 MSRs\n{} MSRs:\nGuest policy: 8 leaves, 2 MSRs\n{}", xen(host), xen(guest))
}

fn mail(guest: &[Line], host: &[Line]) -> String {
    format!("Outside:\n{}Inside:\n{}", raw(host), raw(guest))
}

fn import(text: &str) -> Result<Pmu, String> {
    let profile = Dump::parse(text).and_then(|dump| dump.profile(None)).map_err(|error| error.to_string())?;
    Ok(profile.x86().unwrap().clone())
}

#[rstest]
fn every_format_gives_the_pmu_also_from_a_mail(
    #[values(raw, aida64, old_aida64, libvirt, firecracker, kcpuid, xen, x86info, cpu_z, cpucontrol, table, printk)]
    write: Writer,
    #[values("haswell", "clearwater-forest", "k10", "zen4")] name: &str,
) {
    let text = write(&cpu(name, 0));
    assert_eq!(import(&text), Ok(pmu(name)));
    let quoted: String = text.lines().map(|line| format!("> > {line}\r\n")).collect();
    assert_eq!(import(&format!("About CPUID 000D06D1, you wrote:\r\n{quoted}\r\n-- \r\nThanks")), Ok(pmu(name)));
}

#[rstest]
fn flags_and_colours_are_no_part_of_a_leaf(#[values(kvm_entries, coloured)] write: Writer) {
    assert_eq!(import(&write(&cpu("clearwater-forest", 0))), Ok(pmu("clearwater-forest")));
}

#[test]
fn a_hex_dump_in_the_same_log_is_no_cpu() {
    let memory = "Stack:\n00000000: 00000001 00000002 00000003 00000004\n";
    assert_eq!(import(&(x86info(&cpu("haswell", 0)) + memory)), Ok(pmu("haswell")));
}

#[test]
fn wrapped_lines_are_joined() {
    assert_eq!(import(&raw(&cpu("nehalem", 0)).replace(" edx=", "\n> edx=")), Ok(pmu("nehalem")));
}

#[rstest]
fn a_truncated_dump_never_gives_another_pmu(
    #[values(raw, aida64, libvirt, kcpuid, xen, cpu_z, table, printk)] write: Writer,
    #[values("granite-rapids", "zen4")] name: &str,
) {
    let text = write(&cpu(name, 0));
    let imported: Vec<_> = (0..text.len()).rev().step_by(23).filter_map(|end| import(&text[..end]).ok()).collect();
    assert!(imported.iter().all(|found| *found == pmu(name)));
    assert!(import(&text[..text.len() / 4]).is_err());
}

#[rstest]
#[case::libcpuid_amd(libcpuid(&cpu("zen4", 0)), "cannot hold leaf 0x80000022")]
#[case::libcpuid_intel(libcpuid(&cpu("granite-rapids", 0)), "cannot hold leaf 0x23")]
#[case::template(firecracker(&cpu("zen4", 0)).replacen("0b0", "0bx", 1), "Firecracker template: only a patch")]
#[case::cloud_hypervisor(r#"{"adjustments": []}"#.to_owned(), "Cloud Hypervisor profile: only a patch")]
#[case::cut_json(firecracker(&cpu("zen4", 0))[..900].to_owned(), "cut off")]
#[case::feature_mask(libvirt(&cpu("zen4", 0)[1..]), "no leaf 0")]
#[case::another_cpu_cut(raw(&cpu("zen4", 0)) + &raw(&cpu("zen5", 0)[..20]), "CPU 1 lacks leaf 0x80000022")]
#[case::one_leaf(raw(&cpu("haswell", 0)[13..14]), "version 3, 4 general and 3 fixed counters")]
#[case::one_leaf_advice(raw(&cpu("haswell", 0)[13..14]), "leave out `-l`")]
#[case::damaged_is_not_zero(xen(&cpu("haswell", 0)).replace(":00000603", ""), "cut off or damaged")]
#[case::damaged_in_kcpuid(kcpuid(&cpu("haswell", 0)).replace("0x07300403", "0x073004"), "cut off or damaged")]
#[case::first_subleaf_only(kcpuid(&cpu("granite-rapids", 0)).replace("  3: EAX", "\n-- EAX"), "lacks leaf 0x23.3")]
#[case::damaged(raw(&cpu("haswell", 0)).replace("0x07300403", "0x073004"), "line 15: ")]
#[case::decoded("CPU 0:\n   vendor_id = \"GenuineIntel\"\n".to_owned(), "the -r is needed")]
fn refusals_give_their_reason(#[case] text: String, #[case] reason: &str) {
    let error = import(&text).unwrap_err();
    assert!(error.contains(reason), "{error}");
}

#[rstest]
#[case(&format!("CPU:\n   vendor_id = \"GenuineIntel\"\n{}", raw(&[(0x11, 0, [0; 4])])), "decoded", "cpuid -r")]
#[case("[    0.1] Performance Events: Haswell events, Intel PMU driver.\n", "kernel log", "cpuid -r")]
#[case(r#"{"return": {"model": {"name": "max", "props": {"pmu": true}}}}"#, "no PMU leaves", "--backend qemu")]
#[case("processor\t: 0\ncpu family\t: 6\ncpuid level\t: 22\n", "/proc/cpuinfo", "cpuid -r")]
#[case("Vendor ID:   GenuineIntel\nCPU family:   6\nBogoMIPS:   4000\n", "lscpu", "cpuid -r")]
#[case("Coreinfo v3.6\nPDCM   *   Supports Performance Capabilities MSR\n", "Coreinfo", "CPU-Z")]
#[case("hw_caps : bfebfbff:77faf3ff:2c100800:00000121:0000000f:009c6fbf\n", "xl info", "xen-cpuid -p")]
#[case("Dear all,\n", "neither a profile nor", "cpuid -r")]
fn a_text_without_the_leaves_is_named_with_what_to_run(#[case] text: &str, #[case] what: &str, #[case] advice: &str) {
    let error = import(text).unwrap_err();
    assert!(error.contains(what) && error.contains(advice), "{error}");
}

#[test]
fn a_dump_may_end_once_the_pmu_is_whole() {
    let skylake = cpu("skylake-sp", 0);
    let end = 1 + skylake.iter().position(|line| line.0 == 0xa).unwrap();
    assert_eq!(import(&raw(&skylake[..end])), Ok(pmu("skylake-sp")));
    assert_eq!(import(&(raw(&skylake) + &raw(&skylake[..3]))), Ok(pmu("skylake-sp")));
}

#[rstest]
fn a_guest_and_its_host_are_a_choice(
    #[values(virtualbox, vmware_log, vmware_comparison, xen_policies, mail)] write: fn(&[Line], &[Line]) -> String,
) {
    let host = cpu("skylake-sp", 0);
    let hide = |&(leaf, subleaf, [a, b, c, d]): &Line| match leaf {
        1 => (leaf, subleaf, [a, b, c | cpuid::HYPERVISOR.mask, d]),
        0xa => (leaf, subleaf, [0; 4]),
        _ => (leaf, subleaf, [a, b, c, d]),
    };
    let dump = Dump::parse(&write(&Vec::from_iter(host.iter().map(hide)), &host)).unwrap();
    let error = dump.profile(None).unwrap_err().to_string();
    assert!(error.contains("--core guest") && error.contains("--core host"), "{error}");
    assert!(!dump.profile(Some("guest")).unwrap().x86().unwrap().exists());
    assert_eq!(dump.profile(Some("host")).unwrap().x86(), Ok(&pmu("skylake-sp")));
}

#[rstest]
fn zhaoxin_is_not_passed_off_as_intel(#[values(b"CentaurHauls", b"  Shanghai  ")] vendor: &[u8; 12]) {
    let mut lines = cpu("penryn", 0);
    let word = |at: usize| u32::from_le_bytes(vendor[at..at + 4].try_into().unwrap());
    lines[0].2 = [0xa, word(0), word(8), word(4)];
    let profile = Dump::parse(&raw(&lines)).unwrap().profile(None).unwrap();
    assert!(profile.description.starts_with("Zhaoxin") && profile.inferred[0].contains("encodings may differ"));
}

#[rstest]
fn leaves_past_the_maximum_are_ignored(#[values("haswell", "zen2")] name: &str) {
    assert_eq!(import(&libcpuid(&cpu(name, 0))), Ok(pmu(name)));
}

#[test]
fn a_hybrid_cpu_has_a_profile_for_each_kind_of_core() {
    let (big, small) = (raw(&cpu("granite-rapids", 0x4000_0003)), raw(&cpu("clearwater-forest", 0x2000_0003)));
    let dump = Dump::parse(&[big.as_str(), &small, &big].concat()).unwrap();
    let kinds: Vec<_> = dump.cores.iter().map(|core| (core.name.as_str(), core.first_cpu, core.cpus)).collect();
    assert_eq!(kinds, [("p", 0, 2), ("e", 1, 1)]);
    for choice in ["E", "0x20000003", "cpu1"] {
        assert_eq!(dump.profile(Some(choice)).unwrap().x86(), Ok(&pmu("clearwater-forest")));
    }
    let error = dump.profile(None).unwrap_err().to_string();
    assert!(error.contains("--core p") && error.contains("--core e"), "{error}");
    assert!(import(&big).unwrap_err().contains("only one kind of core"));
}

#[rstest]
#[case("# msr 0x345: 0x0000000000002000")]
#[case("MSR 0x00000345\t0x00000000\t0x00002000")]
#[case("MSR 00000345: 0000-0000-0000-2000")]
#[case("<msr index='0x345' edx='0x00000000' eax='0x00002000'/>")]
fn a_serial_log_is_read_with_its_capabilities(#[case] msr: &str) {
    let dump: String = raw(&cpu("haswell", 0)).lines().map(|line| format!("# {line}\r\n")).collect();
    let log = format!("SeaBIOS\r\nKTAP version 1\r\n{dump}{msr}\r\n1..1\r\nok 1 events.instructions\r\n");
    let profile = Dump::parse(&log).unwrap().profile(None).unwrap();
    assert_eq!(profile.x86().unwrap().capabilities, Some(0x2000.into()));
    assert!(profile.inferred.is_empty());
}

#[rstest]
#[case::two_cpus("skylake-sp", "")]
#[case::two_values("haswell", "msr 0x345: 0x0000000000000005\n")]
fn one_cpus_capabilities_are_not_given_to_another(#[case] name: &str, #[case] msr: &str) {
    let text = raw(&cpu("haswell", 0)) + "msr 0x345: 0x0000000000002000\n" + &raw(&cpu(name, 0)) + msr;
    let profile = Dump::parse(&text).unwrap().cores.pop().unwrap().profile;
    assert_eq!(profile.x86(), Ok(&pmu(name)));
    assert!(profile.inferred[0].starts_with("[capabilities]"));
}

#[rstest]
fn capabilities_are_inferred_from_the_same_kind_of_core(#[values("panther-lake-p", "panther-lake-e")] name: &str) {
    let profile = Dump::parse(&raw(&cpu(name, 0))).unwrap().profile(None).unwrap();
    assert!(profile.inferred[0].ends_with(name), "{:?}", profile.inferred);
}

#[test]
fn bits_without_a_key_are_kept_but_not_offered() {
    let text = raw(&cpu("clearwater-forest", 0))
        .replace("0x00000023 0x00: eax=0x0000000b", "0x00000023 0x00: eax=0x0000000f")
        .replace("0x00000023 0x02: eax=0x00000000", "0x00000023 0x02: eax=0x000000fc");
    let saved = Dump::parse(&text).unwrap().profile(None).unwrap().to_toml();
    let profile = Profile::from_toml("saved", &saved).unwrap();
    assert_eq!(profile.raw_leaves()[&cpuid::EXTENDED], [0xf, 3, 8, 0]);
    assert_eq!(profile.raw_leaves()[&cpuid::LeafId::new(0x23, 2)], [0xfc, 0, 0, 0]);
    assert_eq!(profile.x86().unwrap().leaves().read(0x23, 2), [0; 4]);
}

/// A boot image's log has no MSR after an AMD CPU's leaves, so the checksum stands alone. Its results are rows of numbers.
#[test]
fn the_rest_of_a_boot_images_log_is_no_part_of_its_dump() {
    let leaves = "# pmu: CPU:
# pmu: 0x00000000 0x00: eax=0x00000001 ebx=0x68747541 ecx=0x444d4163 edx=0x69746e65
# pmu: 0x00000001 0x00: eax=0x00800f11 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
# pmu: 0x80000000 0x00: eax=0x80000001 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
# pmu: 0x80000001 0x00: eax=0x00000000 ebx=0x00000000 ecx=0x00800000 edx=0x00000000
";
    let rest = "# pmu: =0de980ae
# pmu: run a.b.c 8e5cfa5f
# pmu: 80000001 0 ff000000 ff000000 ff000000 ff000000
# pmu: 12345678 1 =c08deff6
";
    let pmu = |text: &str| Dump::parse(text).unwrap().cores.remove(0).profile.pmu;
    assert_eq!(pmu(&format!("{leaves}{rest}")), pmu(leaves));
}
