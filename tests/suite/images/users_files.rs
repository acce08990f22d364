//! An image is a user's file: it is not lost, taken from its owner or served in a wrong state.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::fs::XattrFlags;
use serde_json::{Value, json};

use crate::support::front::IOERR;
use crate::support::*;

const IN_USE: &str = "it is in use by a running VM";
const NOBODY: u32 = 65534;

fn write_mark(daemon: &Daemon, byte: u8) {
    Front::connect(&daemon.socket()).write(0, &[byte; 4096]).unwrap();
}

fn first_byte(path: impl AsRef<Path>) -> u8 {
    fs::read(path).unwrap()[0]
}

fn loading(flags: &str, image: &Path) -> Launch {
    Launch::new(&format!("--device ram {flags} --load {}", image.display()))
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Has the daemon open the file, as a VM's hook does. Returns its last line.
fn save_by_path(daemon: &Daemon, file: impl AsRef<Path>) -> String {
    let request = json!({"command": "save", "disk": "disk", "file": file.as_ref()});
    daemon.send(&request.to_string()).last().unwrap().to_string()
}

#[test]
fn save_on_exit_does_not_start_from_one_image_to_overwrite_another() {
    let launch = Launch::new("--device ram --load a --save-on-exit b").file("a", [1; 4096]);
    let daemon = launch.start();
    write_mark(&daemon, 2);
    let b = daemon.path("b");
    let mut launch = daemon.finish();
    assert_contains(&launch.fails(), "Leave --load out to start from");
    assert_eq!(first_byte(&b), 2);

    symlink("b", launch.folder.path().join("link")).unwrap();
    launch.flags = launch.flags.replace("--load a", "--load link");
    Front::connect(&launch.start().socket()).assert_holds(0, &[2; 4096]);
}

#[test]
fn save_on_exit_spares_a_file_that_has_come_or_changed_while_the_disk_ran() {
    let daemon = Daemon::start("--size 1M --device ram --save-on-exit image");
    let image = daemon.path("image");
    write_mark(&daemon, 1);
    for len in [4096, 1 << 20] {
        fs::write(&image, vec![9; len]).unwrap();
        // Two writes within one tick of the clock would have the same time.
        File::open(&image).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        daemon.replace_child();
        assert_contains(&daemon.refuses("remove disk"), "not the image that 'disk' started from");
        assert_eq!(first_byte(&image), 9);
        daemon.run("save image");
        assert_eq!(first_byte(&image), 1);
    }
    write_mark(&daemon, 2);
    daemon.replace_child();
    daemon.run("remove disk");
    assert_eq!(first_byte(&image), 2);
}

#[test]
fn a_truncated_image_or_a_damaged_note_is_refused() {
    let daemon = Daemon::start("--size 1M --device ram --save-on-exit image");
    let [image, note] = ["image", "image.guest"].map(|name| daemon.path(name));
    let launch = daemon.finish();
    let other = Daemon::start("--size 1M --device ram");
    let add = format!("add --socket-path new.sock --device ram --load {}", image.display());
    let assert_refused = |why: &str| {
        assert_contains(&launch.fails(), why);
        assert_contains(&loading("--size 1M", &image).fails(), why);
        assert_contains(&other.refuses(&add), why);
    };
    for len in [MIB / 2, 0] {
        File::options().write(true).open(&image).unwrap().set_len(len).unwrap();
        assert_refused(&format!("it is truncated: it has {len} of the 1048576 bytes"));
    }
    fs::write(&note, "{\"gue").unwrap();
    assert_refused("image.guest cannot be read");
    // Deleting the image is how one starts afresh.
    fs::remove_file(image).unwrap();
    launch.start().finish().start();
}

#[test]
fn after_a_kill_of_both_processes_the_image_is_called_stale_and_its_guest_is_refused() {
    let daemon = Daemon::start("--size 1M --device ram --save-on-exit image");
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[1; 4096]).unwrap();
    let image = daemon.path("image");
    let launch = daemon.finish();
    let saved_at = SystemTime::now() - Duration::from_secs(3 * 86_400);
    File::open(&image).unwrap().set_modified(saved_at).unwrap();
    let mut killed = launch.start();
    front.write(0, &[2; 4096]).unwrap();
    assert_eq!(killed.disk()["started-from"]["is-stale"], false);

    killed.kill_all();
    eventually("the image is let go", || !is_locked(&image, 101));
    let daemon = killed.into_launch().start();
    const STALE: &str = "image, saved 3 days ago. It is STALE";
    assert_contains(&daemon.log(), STALE);
    assert_eq!(front.read(0, 4096), Err(IOERR));
    drop(front);
    daemon.replace_child();
    assert_contains(&daemon.run("status -v"), STALE);
    assert_eq!(daemon.finish().start().disk()["started-from"]["is-stale"], false);
}

fn lock_byte(file: &File, command: i32, kind: i32, byte: i64) -> i32 {
    let mut lock =
        libc::flock { l_type: kind as _, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a pointer to a `flock`, which is live.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) }, 0);
    lock.l_type.into()
}

fn is_locked(path: &Path, byte: i64) -> bool {
    lock_byte(&File::open(path).unwrap(), libc::F_OFD_GETLK, libc::F_WRLCK, byte) != libc::F_UNLCK
}

#[test]
fn an_image_with_qemus_locks_is_not_replaced_and_is_loaded_only_if_nobody_writes() {
    let daemon = Launch::new("--size 1M --device ram").file("image", [7; 4096]).start();
    let image = daemon.path("image");
    let holder = File::open(&image).unwrap();
    let hold = |byte| lock_byte(&holder, libc::F_OFD_SETLK, libc::F_RDLCK, byte);
    // It reads, and lets nobody write.
    hold(100);
    hold(201);
    assert_contains(&daemon.refuses("save image"), IN_USE);
    assert_contains(&save_by_path(&daemon, "image"), IN_USE);
    assert_contains(&daemon.refuses("add --socket-path a.sock --save-on-exit image"), IN_USE);
    daemon.run("add --socket-path a.sock --device ram --load image");
    // It writes too.
    hold(101);
    assert_contains(&daemon.refuses("add --socket-path b.sock --load image"), IN_USE);
    assert_contains(&loading("", &image).fails(), IN_USE);
    assert_eq!(first_byte(&image), 7);
    drop(holder);
    eventually("no lock is left", || !is_locked(&image, 100) && !is_locked(&image, 201));
}

#[test]
fn the_image_of_another_disk_is_neither_replaced_nor_loaded() {
    let holder = Daemon::start("--size 1M --device ram --save-on-exit image");
    let image = holder.path("image");
    let other = Daemon::start("--size 1M --device ram");
    let save = format!("save {}", image.display());
    assert_contains(&other.refuses(&save), "another disk is saved to that file");
    holder.run("save image");
    holder.replace_child();
    assert_contains(&other.refuses(&save), "another disk is saved to that file");
    assert_contains(&loading("", &image).fails(), IN_USE);
    holder.run("remove disk");
    other.run(&save);
}

#[test]
#[ignore = "needs QEMU's tools"]
fn qemu_and_the_daemon_keep_each_other_from_an_image() {
    let daemon = Launch::new("--size 1M --device ram").file("image", [7; 4096]).start();
    let tool = |line: &str| {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(daemon.path(""));
        command
    };
    for (flags, may_load) in [("-f raw", false), ("-r -f raw", true)] {
        let mut io = tool(&format!("qemu-io {flags} image"));
        let mut io = io.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(io.stdin.as_ref().unwrap(), "length").unwrap();
        BufReader::new(io.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert_contains(&daemon.refuses("save --disk disk image"), IN_USE);
        let add = daemon.subcommand("add --socket-path a.sock --device ram --load image").output();
        assert_eq!(add.unwrap().status.success(), may_load);
        drop(io.stdin.take());
        assert!(io.wait().unwrap().success());
    }
    daemon.run("add --socket-path b.sock --device ram --save-on-exit image");
    let nbd = format!("timeout 20 qemu-nbd -f raw -k {} image", daemon.path("nbd").display());
    for line in ["qemu-io -f raw -c length image", "qemu-img resize -f raw image 1M", &nbd] {
        let output = tool(line).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stderr), "Is another process using");
    }
    daemon.run("remove b");
    output_of(&mut tool("qemu-img resize -f raw image 1M"));
}

const ACL: &str = "system.posix_acl_access";

/// An access control list that lets the owner read and write, and the user `NOBODY` read.
fn acl() -> Vec<u8> {
    let entries = [(1u16, 6u16, !0), (2, 4, NOBODY), (4, 0, !0), (0x10, 4, !0), (0x20, 0, !0)];
    let entries = entries.map(|(tag, rights, id)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    [2u32.to_le_bytes().to_vec(), entries.concat()].concat()
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    let len = rustix::fs::getxattr(path, name, &mut value).ok()?;
    Some(value[..len].into())
}

fn set_attribute(path: &Path, name: &str, value: &[u8]) {
    rustix::fs::setxattr(path, name, value, XattrFlags::empty()).unwrap();
}

/// The temporary folder may be on a tmpfs, which has users' attributes only from Linux 6.6.
fn folder_with_attributes() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[test]
fn a_replaced_image_keeps_its_permissions_attributes_and_links() {
    let folder = folder_with_attributes();
    let [image, note, link, hard] =
        ["image", "image.guest", "link", "hard"].map(|name| folder.path().join(name));
    fs::write(&image, "old")
        .and(symlink("image", &link))
        .and(fs::hard_link(&image, &hard))
        .unwrap();
    set_attribute(&image, "user.comment", b"mine");
    set_attribute(&image, ACL, &acl());
    let daemon = Daemon::start("--size 1M --device ram");
    let output = daemon.subcommand(&format!("save {}", link.display())).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&output.stderr), "hard links");
    assert_contains(&save_by_path(&daemon, &link), "ok");
    assert!(link.is_symlink() && fs::read(hard).unwrap() == b"old" && first_byte(&image) == 0);
    assert_eq!(attribute(&image, "user.comment"), Some(b"mine".into()));
    for path in [&image, &note] {
        assert_eq!((mode(path), attribute(path, ACL)), (0o640, Some(acl())));
    }

    // The folder's default list was not on the old file, so it must not come onto the new one.
    rustix::fs::removexattr(&image, ACL).unwrap();
    set_attribute(folder.path(), "system.posix_acl_default", &acl());
    set_mode(&image, 0o660);
    daemon.run(&format!("save {}", image.display()));
    assert_eq!((mode(&image), attribute(&image, ACL)), (0o660, None));

    set_mode(&image, 0o440);
    assert_contains(&daemon.refuses(&format!("save {}", image.display())), "write-protected");
}

#[test]
#[ignore = "needs root"]
fn a_replaced_image_stays_its_owners() {
    let daemon = Launch::new("--size 1M --device ram").file("image", "old").start();
    let image = daemon.path("image");
    chown(&image, Some(NOBODY), Some(NOBODY - 1)).unwrap();
    daemon.run("save image");
    assert_contains(&save_by_path(&daemon, "image"), "ok");
    for file in ["image", "image.guest"].map(|name| daemon.path(name).metadata().unwrap()) {
        assert_eq!((file.uid(), file.gid()), (NOBODY, NOBODY - 1));
    }
    // Here its owner could be anyone who wants the disk's data.
    set_mode(daemon.path(""), 0o1777);
    assert_contains(&daemon.refuses("save image"), "another user has put it into a shared folder");

    let unprivileged =
        Launch::new("--size 1M --device ram").file("roots", "old").confined().start();
    set_mode(unprivileged.path("roots"), 0o666);
    assert_contains(&save_by_path(&unprivileged, "roots"), "it belongs to another user");
    assert_eq!(fs::read(unprivileged.path("roots")).unwrap(), b"old");
}

#[test]
fn a_private_disks_image_is_for_its_owner_and_stays_private_without_a_matching_note() {
    let folder = folder_with_attributes();
    let [image, copy] = ["image", "copy"].map(|name| folder.path().join(name));
    fs::write(&image, "old").unwrap();
    set_attribute(&image, ACL, &acl());
    let daemon = Daemon::start("--size 1M --device ram --wipe-on-disconnect");
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[7; 4096]).unwrap();
    daemon.run(&format!("save {}", image.display()));
    assert_eq!((mode(&image), attribute(&image, ACL)), (0o600, None));

    // The copy is edited and has the note. The original has only its mark.
    let mut edited = fs::read(&image).unwrap();
    edited[8192] = 1;
    fs::write(&copy, edited).unwrap();
    fs::rename(image.with_extension("guest"), copy.with_extension("guest")).unwrap();
    for path in [copy, image] {
        let loaded = loading("--wipe-on-disconnect", &path).start();
        Front::connect(&loaded.socket()).assert_holds(0, &[0; 4096]);
        assert_contains(&loaded.log(), "was saved from a private disk");
    }
}

#[test]
fn a_save_that_is_killed_or_fails_leaves_an_image_with_a_note_that_fits() {
    let daemon = Launch::new("--size 1M --device ram").file("image", [1; 4096]).start();
    let image = daemon.path("image");
    for (step, written, kept) in
        [("before", 2, 1), ("after", 3, 3), ("before", 4, 3), ("before", 5, 3), ("after", 6, 6)]
    {
        write_mark(&daemon, written);
        daemon.run(&format!("resize --size {written}M"));
        let save =
            daemon.subcommand("save image").env("VRAM_TEST", format!("exit-{step}-image")).output();
        assert!(!save.unwrap().status.success());
        let loaded = loading("", &image).start();
        Front::connect(&loaded.socket()).assert_holds(0, &[kept; 4096]);
        assert!(kept == 1 || !loaded.log().contains("is not the image"), "{}", loaded.log());
    }
    write_mark(&daemon, 7);
    let note = daemon.path("image.guest");
    fs::remove_file(&note).and(fs::create_dir(&note)).unwrap();
    assert_contains(&daemon.refuses("save image"), "cannot write its note");
    assert_eq!(first_byte(image), 6);
}

#[test]
#[ignore = "needs user namespaces"]
fn an_image_in_a_services_private_tmp_is_refused() {
    let in_service = |launch: &Launch| {
        let (inner, mut command) = (launch.command(), Command::new("unshare"));
        let private = "systemd-private-0123-vhost-user-vram.service-AbCdEf/tmp";
        let script =
            format!(r#"mkdir -p tmp {private} && mount --bind {private} tmp && exec "$@""#);
        command.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
        command.arg(inner.get_program()).args(inner.get_args()).current_dir(&launch.folder);
        command
    };
    let launch = Launch::new("--size 1M --device ram --save-on-exit lasting");
    let command = in_service(&launch);
    let daemon = launch.start_with(command);
    symlink("tmp/image", daemon.path("link")).unwrap();
    for name in ["tmp/image", "link"] {
        let add = format!("add --socket-path a.sock --size 1M --device ram --save-on-exit {name}");
        assert_contains(&daemon.refuses(&add), "which systemd deletes");
        assert_contains(&save_by_path(&daemon, name), "which systemd deletes");
    }
}

/// An image of 16 MiB with one partition from 1 MiB to `end`, in a table for blocks of `block`.
fn partitioned(is_gpt: bool, block: u64, end: u64) -> tempfile::NamedTempFile {
    let image = tempfile::NamedTempFile::new().unwrap();
    let put = |offset, bytes: &[u8]| image.as_file().write_all_at(bytes, offset).unwrap();
    image.as_file().set_len(16 * MIB).unwrap();
    let (kind, start) = if is_gpt { (0xee, 1) } else { (0x83, MIB / block) };
    put(450, &[kind]);
    put(454, &[start, end / block - start].map(|it| (it as u32).to_le_bytes()).concat());
    put(510, &[0x55, 0xaa]);
    if is_gpt {
        put(block, b"EFI PART");
    }
    put(MIB + 1024, b"a superblock");
    image
}

#[test]
fn an_image_whose_partitions_the_block_size_would_hide_is_refused() {
    for (is_gpt, end) in [(true, 16 * MIB), (false, 16 * MIB), (false, 2 * MIB)] {
        for (block, wrong) in [(512, "--block-size 4096"), (4096, "--block-size 512")] {
            let image = partitioned(is_gpt, block, end);
            let message = loading(wrong, image.path()).fails();
            assert_contains(&message, &format!("is for blocks of {block} bytes"));
            loading(&format!("--block-size {block}"), image.path()).start();
        }
    }
    // Whatever a guest has written, its own disk's image loads again.
    let image = partitioned(true, 512, 16 * MIB);
    let daemon = loading("--block-size 4096 --assume-raw", image.path()).start();
    daemon.run("save image");
    loading("--block-size 4096", &daemon.path("image")).start();
}

#[test]
fn a_dash_is_not_taken_for_a_files_name() {
    let daemon = Daemon::start("--size 1M --device ram");
    for words in ["save -", "add --socket-path a.sock --size 1M --save-on-exit -"] {
        assert_contains(&daemon.refuses(words), "cannot go to standard output");
    }
    assert_contains(&Launch::new("--size 1M --save-on-exit -").fails(), "standard output");
    assert!(!daemon.path("-").exists());
    daemon.run("save ./-");
}

#[test]
#[ignore = "needs the earlier releases"]
fn the_last_releases_image_restores_its_guest_and_so_does_one_saved_after_an_upgrade() {
    for upgrades in [false, true] {
        let mut launch = Launch::new("--size 1M --device ram --save-on-exit image");
        launch.binary = crate::upgrade::released(2, "vhost-user-vram");
        let daemon = launch.start().finish().start();
        let mut front = Front::connect(&daemon.socket());
        let model = Model::filled(&mut front, 1);
        if upgrades {
            daemon.run(&format!("restart --binary {}", daemon::binary().display()));
            assert_eq!(daemon.status()["landlock"], Value::from("old-parent"));
            assert!(is_locked(&daemon.path("image"), 101));
            set_mode(daemon.path("image"), 0o640);
        }
        let mut launch = daemon.finish();
        launch.binary = daemon::binary();
        let daemon = launch.start();
        model.check_all(&mut front);
        assert_eq!(mode(daemon.path("image")), if upgrades { 0o640 } else { 0o600 });
    }
}
