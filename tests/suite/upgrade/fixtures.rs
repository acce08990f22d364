//! The records that each release left, as committed in `tests/fixtures/`, must always open whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::parent::{Records, ServingProcess, listen, socket_path};
use super::released;
use crate::support::*;

/// The disks that they were captured from. The played parent binds none of these paths.
const CONFIG: &str = "tests/fixtures/disks.toml";
const DISKS: [&str; 4] = ["parked", "plain", "striped", "thin"];
const BLOCK: usize = 16;

#[derive(Serialize, Deserialize)]
struct StoredRecord {
    value: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    descriptor: Option<Descriptor>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Descriptor {
    ListeningSocket,
    /// It is `background` throughout, but for some blocks, given in hexadecimal by their offsets.
    Memory {
        len: usize,
        background: u8,
        blocks: BTreeMap<usize, String>,
    },
}

impl Descriptor {
    fn of(fd: OwnedFd) -> Self {
        let file = File::from(fd);
        let metadata = file.metadata().unwrap();
        if !metadata.is_file() {
            return Self::ListeningSocket;
        }
        let mut bytes = vec![0; metadata.len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        let background = bytes[bytes.len() - 1];
        let mut blocks = BTreeMap::new();
        for (index, block) in bytes.as_chunks::<BLOCK>().0.iter().enumerate() {
            if *block != [background; BLOCK] {
                blocks.insert(index * BLOCK, format!("{:032x}", u128::from_be_bytes(*block)));
            }
        }
        Self::Memory { len: bytes.len(), background, blocks }
    }

    fn open(self, folder: &Path, key: &str) -> OwnedFd {
        let Self::Memory { len, background, blocks } = self else { return listen(folder, key) };
        let file = File::from(rustix::fs::memfd_create("vram-disk", MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(&vec![background; len], 0).unwrap();
        for (offset, block) in blocks {
            let block = u128::from_str_radix(&block, 16).unwrap().to_be_bytes();
            file.write_all_at(&block, offset as u64).unwrap();
        }
        file.into()
    }
}

fn connect(folder: &Path, disk: &str) -> Front {
    Front::connect(&socket_path(folder, &format!("disk/{disk}/socket")))
}

/// The first 8 MiB of a disk: each stripe starts with a mark that says where it belongs.
fn marked(disk: &str) -> Vec<u8> {
    let mut bytes = vec![0; 8 * MIB as usize];
    for (number, stripe) in bytes.chunks_mut(512 * KIB as usize).enumerate() {
        let mark = format!("{disk} {number}");
        stripe[..mark.len()].copy_from_slice(mark.as_bytes());
    }
    bytes
}

#[test]
#[ignore = "slow"]
fn the_records_of_every_format_open_whole() {
    [1, 2].into_iter().for_each(open_whole);
}

fn open_whole(format: u32) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let mut text = fs::read_to_string(format!("tests/fixtures/records-{format}.json")).unwrap();
    for disk in DISKS {
        // A socket whose file is missing would be made again.
        let path = socket_path(folder, &format!("disk/{disk}/socket"));
        text = text.replace(&format!("/run/vhost-user-vram/{disk}.sock"), path.to_str().unwrap());
    }
    let stored: BTreeMap<String, StoredRecord> = serde_json::from_str(&text).unwrap();
    assert_eq!(stored["version"].value, format);
    let mut records = Records::new();
    for (key, StoredRecord { value, descriptor }) in stored {
        let fd = descriptor.map(|descriptor| descriptor.open(folder, &key));
        records.insert(key, (value, fd));
    }
    // The first process migrates the records, and the second reads what that one left.
    for last in [false, true] {
        let process = ServingProcess::start(&daemon::binary(), records, folder);
        if last {
            process.command(json!({"command": "unpark"}));
        }
        let disks = process.command(json!({"command": "list"}));
        assert_eq!(disks[0]["homes"][0]["device"], if last { "sim:2" } else { "ram" });
        assert_eq!(disks[1]["limits"]["iops"], 123456);
        assert_eq!(disks[1]["serial"], "vram-swap");
        assert_eq!(disks[2]["homes"].as_array().unwrap().len(), 3);
        assert_eq!(disks[3]["homes"][0]["bytes"], 8 * MIB);
        if !last {
            let image = folder.join("image");
            process.command(json!({"command": "save", "disk": "plain", "file": image}));
            assert!(fs::read(image).unwrap() == marked("plain"));
        }
        for disk in DISKS {
            let mut front = connect(folder, disk);
            // It has the swap serial, so a new guest must not see what the last one left.
            let mut expected = if disk == "plain" { Vec::new() } else { marked(disk) };
            expected.resize(front.capacity() as usize, 0);
            front.assert_holds(0, &expected);
        }
        records = process.kill();
    }
}

/// This is how the last fixture was made. A fixture never changes once its release is out.
#[test]
#[ignore = "writes target/records.json, from the last release"]
fn capture_the_records_of_the_last_release() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let binary = released(2, "vhost-user-vram");
    let config: Value = toml::from_str(&fs::read_to_string(CONFIG).unwrap()).unwrap();
    let mut records = Records::from([
        ("config".into(), (json!({}), None)),
        ("control".into(), (Value::Null, Some(listen(folder, "control")))),
        ("history".into(), (json!({"restarts": 0, "last-restart": null}), None)),
    ]);
    for (number, disk) in config["disk"].as_array().unwrap().iter().enumerate() {
        records.insert(format!("first-disks/{number}"), (disk.clone(), None));
    }
    let process = ServingProcess::start(&binary, records, folder);
    for disk in DISKS {
        connect(folder, disk).write(0, &marked(disk)).unwrap();
    }
    process.command(json!({"command": "park", "disk": "parked"}));
    process.command(json!({"command": "limit", "disk": "plain", "max-iops": 123456}));
    // The memory for proofs is full of noise, and a new process does without it.
    let records = process.kill().into_iter().filter(|(key, _)| !key.starts_with("scratch/"));
    // One record to a line.
    let lines = records.map(|(key, (value, fd))| {
        let record = StoredRecord { value, descriptor: fd.map(Descriptor::of) };
        format!("{}: {}", json!(key), serde_json::to_string(&record).unwrap())
    });
    let lines: Vec<_> = lines.collect();
    fs::write("target/records.json", format!("{{\n{}\n}}\n", lines.join(",\n"))).unwrap();
}
