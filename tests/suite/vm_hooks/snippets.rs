//! What `snippet` prints for QEMU, as a shell and QEMU take it.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::support::*;

/// The words that a command gets from `line`, a shell's command with `$vram` for our program.
fn words(line: &str, socket: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).env("vram", daemon::binary()).env("socket", socket);
    let words = output_of(shell.current_dir(&folder)).lines().map(Into::into).collect();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0, "{socket} was run");
    words
}

#[test]
fn a_shell_passes_the_flags_on_whole_and_a_path_stays_text() {
    let flags = r#"$("$vram" snippet qemu --socket-path "$socket")"#;
    let chardev = |words: Vec<String>| {
        assert_eq!(words.len(), 10, "{words:?}");
        words[7].split_once("path=").unwrap().1.split_once(",reconnect").unwrap().0.to_owned()
    };
    for socket in ["/run/user/1000/vram.sock", "/home/zoé@example.org/c++/100%.sock"] {
        assert_eq!(chardev(words(&format!(r"printf '%s\n' {flags}"), socket)), socket);
    }
    for socket in ["/a b/it's,*.sock", "/$(touch x)/`touch y`;touch z\\\"!.sock"] {
        let pasted = words(&format!(r#"eval "printf '%s\n' {flags}""#), socket);
        assert_eq!(chardev(pasted), socket.replace(',', ",,"));
    }
}

#[test]
fn each_qemu_is_told_to_reconnect_in_its_own_spelling() {
    let folder = tempfile::tempdir().unwrap();
    let [script, qemu] = ["script".into(), format!("qemu-system-{}", std::env::consts::ARCH)]
        .map(|name: String| folder.path().join(name));
    fs::write(&script, "#!/bin/sh\necho \"QEMU emulator version $VERSION (Debian 1:1.0)\"")
        .unwrap();
    output_of(Command::new("install").arg(script).arg(qemu));
    for (installed, words, option) in [
        ("7.2.17", "qemu", ",reconnect=1 "),
        ("9.1.3", "proxmox", ",reconnect=1 "),
        ("9.2.0", "qemu", ",reconnect-ms=200 "),
        ("10.2.1", "proxmox", ",reconnect-ms=200 "),
        ("10.2.1", "qemu --qemu-version 8.2", ",reconnect=1 "),
    ] {
        let mut snippet = Launch::bare(&format!("snippet {words} --socket-path /a.sock")).command();
        snippet.current_dir("/").env("PATH", folder.path()).env("VERSION", installed);
        assert_contains(&output_of(&mut snippet), option);
    }
    assert_contains(&Launch::bare("snippet qemu --qemu-version new").fails(), "like 7.2");
}

#[test]
fn the_proxmox_snippet_says_what_differs_with_huge_pages_or_virtiofs() {
    let output =
        Launch::bare("snippet proxmox --socket-path /a.sock").command().current_dir("/").output();
    assert_contains(&String::from_utf8_lossy(&output.unwrap().stderr), "hugepages or virtiofs");
}

#[test]
#[ignore = "needs QEMU"]
fn qemu_takes_the_snippet_by_substitution_and_reconnects_to_a_new_daemon() {
    let mut daemon = Daemon::start("--size 8M --device ram");
    let line = r#"exec timeout 120 qemu-system-x86_64 -nodefaults -display none -S -monitor stdio \
        $("$0" snippet qemu --memory 64M --control control.sock)"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).arg(daemon::binary()).current_dir(daemon.path(""));
    let mut qemu = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut monitor = qemu.stdin.take().unwrap();
    let mut await_connection = |daemon: &Daemon| {
        eventually("QEMU is connected", || {
            assert_eq!(qemu.try_wait().unwrap(), None);
            !daemon.disk()["client"].is_null()
        });
    };
    await_connection(&daemon);
    daemon = daemon.finish().start();
    await_connection(&daemon);
    monitor.write_all(b"quit\n").unwrap();
    assert!(qemu.wait().unwrap().success());
}
