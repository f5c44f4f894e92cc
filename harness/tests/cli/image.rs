//! `image`, and the backends that boot one, as a user calls them. Scripts stand in for the VMMs.

use std::fs;

use crate::folder::Folder;
use rstest::rstest;

#[rstest]
#[case("image events -o a", 64, "--profile")]
#[case("image --profile host -o a", 64, "profile import")]
#[case("image --profile power10 -o a", 64, "not an x86 profile")]
#[case("image events.branch --profile zen4 -o a", 64, "no case matches")]
#[case("image --serial com5 -o a", 64, "com1 to com4")]
#[case("image --serial 0x60 -o a", 64, "com1 to com4")]
#[case("image --baud 100000 -o a", 64, "divides 115200")]
#[case("run --backend qemu", 70, "qemu-system-x86_64 was not found")]
#[case("run --backend qemu -- -accel kvm -accel tcg", 64, "one accelerator")]
#[case("run --backend command", 64, "{image}")]
#[case("run --backend command -- /bin/sh", 64, "{image}")]
#[case("run --backend command -- no-such-vmm {image}", 70, "no-such-vmm was not found")]
#[case("run --backend command -- /bin/sh -c 'echo no memory >&2; exit 3' {image}", 70, "no memory")]
#[case("run --backend command -- /bin/sh -c 'test -s $0 && echo PASS' {image}", 70, "the image printed nothing")]
#[case("run --backend model --time-limit 5", 64, "--backend qemu or command")]
fn refusals_say_why_and_write_nothing(#[case] line: &str, #[case] code: i32, #[case] words: &str) {
    let folder = Folder::new();
    folder.expect_words(&format!("PATH=. pmucheck {line}"), code, words);
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 0);
}

#[test]
fn an_image_is_repeatable_and_has_what_both_kinds_of_loader_look_for() {
    let folder = Folder::new();
    let [image, again] = ["a", "b"].map(|name| {
        folder.expect(&format!("pmucheck image rdpmc.fast_bit_faults --profile yonah --serial COM2 -o {name}"), 0);
        fs::read(folder.0.path().join(name)).unwrap()
    });
    assert!(image == again && image.starts_with(b"\x7fELF\x02"));

    let words: Vec<_> = image[..8192].as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let after = |start: &[u32]| &words[words.windows(start.len()).position(|window| window == start).unwrap()..];
    let (multiboot, pvh) = (after(&[0x1bad_b002]), after(&[18, u32::from_le_bytes(*b"Xen\0")]));
    assert_eq!(multiboot[..3].iter().fold(0u32, |sum, word| sum.wrapping_add(*word)), 0);
    assert_eq!(multiboot[7], pvh[2], "the entry points");
    let entry_offset = 4 * (words.len() - multiboot.len()) + (multiboot[7] - multiboot[3]) as usize;
    assert_eq!(image[entry_offset], 0xfa, "CLI");
}

/// Cloud Hypervisor and Firecracker load a kernel with this crate.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
fn linux_loader_finds_the_pvh_entry() {
    use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
    use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

    let folder = Folder::new();
    folder.expect("pmucheck image -o a", 0);
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 32 << 20)]).unwrap();
    let mut file = fs::File::open(folder.0.path().join("a")).unwrap();
    let loaded = Elf::load(&memory, None, &mut file, Some(GuestAddress(1 << 20))).unwrap();
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else { panic!("no PVH entry") };
    assert_eq!(memory.read_obj::<u8>(entry).unwrap(), 0xfa, "CLI");
}
