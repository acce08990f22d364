//! Files that people mistake for raw images, and how each becomes one.

/// How much of a file's start and end is looked at.
pub const SAMPLE: usize = 512;

enum Signature {
    At(usize, &'static [u8]),
    /// At the start of the last 512 bytes.
    Footer(&'static [u8]),
}
use Signature::{At, Footer};

pub struct Format {
    /// Fits into "it is ...".
    pub name: &'static str,
    signature: Signature,
    /// The command that converts it. `{}` stands for the file.
    command: &'static str,
}

const fn format(name: &'static str, signature: Signature, command: &'static str) -> Format {
    Format { name, signature, command }
}

const CONVERT: &str = "qemu-img convert -O raw {} disk.raw";

#[rustfmt::skip]
const FORMATS: &[Format] = &[
    format("a qcow2 image", At(0, b"QFI\xfb"), CONVERT),
    format("a QED image", At(0, b"QED\0"), CONVERT),
    format("a VMDK image", At(0, b"KDMV"), CONVERT),
    format("a VMDK image", At(0, b"COWD"), CONVERT),
    format("a VMDK descriptor", At(0, b"# Disk DescriptorFile"), CONVERT),
    format("a VDI image", At(64, b"\x7f\x10\xda\xbe"), CONVERT),
    format("a VHDX image", At(0, b"vhdxfile"), CONVERT),
    format("a VHD image", At(0, b"conectix"), CONVERT),
    format("a VHD image", Footer(b"conectix"), "qemu-img convert -f vpc -O raw {} disk.raw"),
    format("a Parallels image", At(0, b"WithoutFreeSpace"), CONVERT),
    format("a Parallels image", At(0, b"WithouFreSpacExt"), CONVERT),
    format("a Bochs image", At(0, b"Bochs Virtual HD Image"), CONVERT),
    format("a DMG image", Footer(b"koly\0\0\0\x04"), "qemu-img convert -f dmg -O raw {} disk.raw"),
    format("an Android sparse image", At(0, b"\x3a\xff\x26\xed"), "simg2img {} disk.raw"),
    format("a Proxmox backup", At(0, b"VMA\0"), "vma extract {} disks"),
    format("compressed with gzip", At(0, b"\x1f\x8b\x08"), "gzip -dc {} >disk.raw"),
    format("compressed with xz", At(0, b"\xfd7zXZ\0"), "xz -dc {} >disk.raw"),
    format("compressed with lzma", At(0, b"\x5d\0\0\x80\0"), "xz -dc {} >disk.raw"),
    format("compressed with zstd", At(0, b"\x28\xb5\x2f\xfd"), "zstd -dc {} >disk.raw"),
    format("compressed with zstd", At(0, b"\x50\x2a\x4d\x18"), "zstd -dc {} >disk.raw"),
    format("compressed with bzip2", At(4, b"1AY&SY"), "bzip2 -dc {} >disk.raw"),
    format("compressed with lz4", At(0, b"\x04\x22\x4d\x18"), "lz4 -dc {} >disk.raw"),
    format("compressed with lz4", At(0, b"\x02\x21\x4c\x18"), "lz4 -dc {} >disk.raw"),
    format("compressed with lzip", At(0, b"LZIP\x01"), "lzip -dc {} >disk.raw"),
    format("compressed with lzop", At(0, b"\x89LZO\0"), "lzop -dc {} >disk.raw"),
    format("compressed with compress", At(0, b"\x1f\x9d\x90"), "gzip -dc {} >disk.raw"),
    format("a zip archive", At(0, b"PK\x03\x04"), "unzip {}"),
    format("a 7z archive", At(0, b"7z\xbc\xaf\x27\x1c"), "7z x {}"),
    format("a RAR archive", At(0, b"Rar!\x1a\x07"), "unrar x {}"),
    format("a tar archive", At(257, b"ustar"), "tar -xf {}"),
];

impl Format {
    /// The format of a file with these first and last [`SAMPLE`] bytes, if it is a known one.
    pub fn of(start: &[u8], end: &[u8]) -> Option<&'static Self> {
        FORMATS.iter().find(|format| match format.signature {
            At(offset, bytes) => start.get(offset..).is_some_and(|rest| rest.starts_with(bytes)),
            Footer(bytes) => end.starts_with(bytes),
        })
    }

    /// The command that converts `file`, as a shell takes it.
    pub fn conversion(&self, file: &str) -> String {
        let plain = file.chars().all(|c| c.is_alphanumeric() || "/._-+,:@".contains(c));
        let word = if plain { file.into() } else { format!("'{}'", file.replace('\'', r"'\''")) };
        self.command.replace("{}", &word)
    }
}
