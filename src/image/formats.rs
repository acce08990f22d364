//! Telling from an image's bytes what it is: a file that people mistake for a raw image, or a disk
//! whose partition table suits only one block size.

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
        // Only a NUL cannot be quoted, and no path has one.
        self.command.replace("{}", &shlex::try_quote(file).unwrap_or_default())
    }
}

/// How much of an image's start holds both kinds of table, at either block size.
pub const TABLES_LEN: usize = 8192;
const GPT_SIGNATURE: &[u8] = b"EFI PART";
/// The type of the one MBR entry that stands for a GPT.
const PROTECTIVE: u8 = 0xee;

/// A partition table counts in blocks and does not say how large they are. On a disk with the other
/// size, a guest finds no GPT at all, and looks for an MBR's partitions in the wrong place.
pub enum PartitionTable {
    /// Its header is the second block, so there is a header at each size that the table suits.
    Gpt { block_sizes: Vec<u64> },
    /// The first block of its first partition, and the block after its last partition.
    Mbr { start: u64, end: u64 },
}

impl PartitionTable {
    /// The table in the first bytes of a disk of `len` bytes, if there is one.
    pub fn find(bytes: &[u8], len: u64) -> Option<Self> {
        if bytes.get(510..512)? != [0x55, 0xaa] {
            return None;
        }
        let entries = || bytes[446..510].chunks(16);
        let has_header = |&size: &u64| {
            bytes.get(size as usize..).is_some_and(|block| block.starts_with(GPT_SIGNATURE))
        };
        let block_sizes: Vec<_> = [512, 4096].into_iter().filter(has_header).collect();
        if !block_sizes.is_empty() && entries().any(|entry| entry[4] == PROTECTIVE) {
            return Some(Self::Gpt { block_sizes });
        }
        // A file system's boot sector ends like an MBR, and has code in the place of the entries.
        if entries().any(|entry| entry[0] & 0x7f != 0) {
            return None;
        }
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &it| sum << 8 | u64::from(it));
        let partitions = || {
            entries()
                .filter(|entry| entry[4] != 0 && entry[4] != PROTECTIVE)
                .map(|entry| (number(&entry[8..12]), number(&entry[12..])))
                .filter(|&(start, count)| start > 0 && count > 0 && start * 512 < len)
        };
        let start = partitions().map(|(start, _)| start).min()?;
        let end = partitions().map(|(start, count)| start + count).max()?;
        Some(Self::Mbr { start, end })
    }
}
