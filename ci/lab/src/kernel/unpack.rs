//! Opens packages, compressed modules and bzImages with the host's own tools.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use linux_loader::bootparam::{boot_params, setup_header};
use vm_memory::ByteValued;

use crate::tool;

const ELF_MAGIC: &[u8] = b"\x7fELF";
const HEADER_END: usize = offset_of!(boot_params, hdr) + size_of::<setup_header>();

/// Every compression that Linux offers for itself or its modules, by magic number.
const COMPRESSORS: &[(&[u8], &str)] = &[
    (b"\xfd7zXZ", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\x1f\x8b", "gzip"),
    (b"BZh", "bzip2"),
    (b"\x5d\0\0", "lzma"),
    (b"\x89LZO", "lzop"),
    (b"\x02\x21\x4c\x18", "lz4"),
];

enum Kind {
    Deb,
    Rpm,
    Image,
    Tar,
}

fn start_of(file: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file)
        .with_context(|| format!("cannot read {}", file.display()))?
        .take(HEADER_END as u64)
        .read_to_end(&mut start)?;
    Ok(start)
}

fn kind(file: &Path) -> Result<Kind> {
    Ok(match start_of(file)? {
        start if start.starts_with(b"!<arch>") => Kind::Deb,
        start if start.starts_with(b"\xed\xab\xee\xdb") => Kind::Rpm,
        start if start.starts_with(ELF_MAGIC) || bzimage_header(&start).is_some() => Kind::Image,
        _ => Kind::Tar,
    })
}

pub fn tools(file: &Path) -> &'static [&'static str] {
    match kind(file) {
        Ok(Kind::Deb) => &["dpkg-deb", "tar"],
        Ok(Kind::Rpm) => &["rpm2archive", "tar"],
        Ok(Kind::Tar) => &["tar"],
        _ => &[],
    }
}

/// Unpacks `file` into `folder`.
pub fn package(file: &Path, folder: &Path) -> Result<()> {
    let untar =
        |file: &Path| tool::output(Command::new("tar").args(["--no-same-owner", "-xf"]).arg(file).current_dir(folder));
    match kind(file)? {
        Kind::Deb => tool::output(Command::new("dpkg-deb").arg("--extract").args([file, folder])),
        Kind::Rpm => {
            let archive = tempfile::NamedTempFile::new_in(folder)?;
            tool::output(Command::new("rpm2archive").arg("-").stdin(File::open(file)?).stdout(archive.reopen()?))?;
            untar(archive.path())
        }
        Kind::Tar => untar(file),
        Kind::Image => return Ok(fs::copy(file, folder.join("vmlinuz")).map(drop)?),
    }
    .with_context(|| format!("{} is not a kernel image or a whole .deb, .rpm or tar package", file.display()))?;
    Ok(())
}

/// `image` as an ELF file. A bzImage is unpacked into `folder`: on the emulated CPU that would take most of the boot.
pub fn vmlinux(image: &Path, folder: &Path) -> Result<PathBuf> {
    if start_of(image)?.starts_with(ELF_MAGIC) {
        return Ok(image.to_owned());
    }
    let bytes = fs::read(image)?;
    let payload = payload(&bytes).with_context(|| format!("{} is not a whole x86 kernel image", image.display()))?;
    let vmlinux = folder.join("vmlinux");
    fs::write(&vmlinux, decompress(payload.to_vec())?)?;
    Ok(vmlinux)
}

/// The header of a bzImage (Documentation/arch/x86/boot.rst), if `image` starts like one.
fn bzimage_header(image: &[u8]) -> Option<setup_header> {
    let header = *setup_header::from_slice(image.get(offset_of!(boot_params, hdr)..HEADER_END)?)?;
    (header.header.to_le_bytes() == *b"HdrS").then_some(header)
}

/// The compressed kernel in a bzImage.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let header = bzimage_header(image)?;
    let start = (usize::from(header.setup_sects) + 1) * 512 + header.payload_offset as usize;
    let payload = image.get(start..)?.get(..header.payload_length as usize)?;
    // The build appends the unpacked size, which only gzip has as part of its format.
    payload.get(..payload.len().checked_sub(if payload.starts_with(b"\x1f\x8b") { 0 } else { 4 })?)
}

/// An ELF file, from `bytes` that may be compressed.
pub fn decompress(mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    if let Some((_, program)) = COMPRESSORS.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        let mut input = tempfile::NamedTempFile::new()?;
        input.write_all(&bytes)?;
        bytes = tool::output(Command::new(program).arg("-dc").stdin(input.reopen()?))?;
    }
    ensure!(bytes.starts_with(ELF_MAGIC), "it holds no ELF file");
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_payload_comes_without_its_size_and_never_from_a_cut_image() {
        let mut image = vec![0; 0x410];
        image[0x1f1] = 1;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        (image[0x248], image[0x24c]) = (0x10, 9);
        image.extend(b"BZh..size");
        assert_eq!(payload(&image), Some(&b"BZh.."[..]));
        assert!((0..image.len()).all(|length| payload(&image[..length]).is_none()));
    }
}
