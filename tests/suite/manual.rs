//! Runs the commands that the README and the walk-throughs show, a page at a time.
//!
//! A block that is marked `sh` runs to its end. One that is marked `sh keep` stands for a terminal
//! of its own, and runs until the page is done. `sh guest` and `sh system` need a guest, or a host
//! with a GPU, systemd or libvirt: here only their syntax is checked, and other modules test what
//! they do.
//!
//! QEMU is the real one, under emulation. It runs the firmware for a moment and is then told to
//! quit.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::*;

const QEMU: &str = r#"#!/bin/bash
[ "$1" != --version ] || exec /usr/bin/qemu-system-x86_64 --version
echo Ready.
exec /usr/bin/qemu-system-x86_64 "${@/#kvm/tcg}" -display none -nic none -monitor stdio >/dev/null \
    < <(sleep "$LIFE"; echo quit)"#;
/// The other host is this one, with another runtime folder.
const SSH: &str = "#!/bin/sh\nshift; mkdir -pm 700 $XDG_RUNTIME_DIR/other; XDG_RUNTIME_DIR=$XDG_RUNTIME_DIR/other exec \"$@\"";

/// Dropping it closes the terminal.
struct Terminal(Child);

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

fn follow(page: &str) {
    let launch = Launch::bare("");
    let (folder, bin) = (launch.folder.path(), launch.runtime.path().join("bin"));
    fs::create_dir(&bin).unwrap();
    symlink(&launch.binary, bin.join("vhost-user-vram")).unwrap();
    for (name, script) in
        [("qemu-system-x86_64", QEMU), ("ssh", SSH), ("llama-server", "#!/bin/sh")]
    {
        fs::write(bin.join(name), script).unwrap();
        fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    output_of(
        Command::new("qemu-img")
            .args(["create", "-qf", "qcow2", "system.qcow2", "1G"])
            .current_dir(folder),
    );
    let shell = |script: &str, life: &str| {
        let mut shell = Command::new("bash");
        shell.envs(launch.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env("PATH", format!("{}:/usr/bin:/usr/sbin", bin.display())).env("LIFE", life);
        shell.args(["-eo", "pipefail", "-c", script]).current_dir(folder).stdin(Stdio::null());
        shell
    };

    let (text, mut terminals, mut count) =
        (fs::read_to_string(repository(page)).unwrap(), Vec::new(), 0);
    for block in text.split("```").skip(1).step_by(2) {
        let (kind, script) = block.split_once('\n').unwrap();
        match kind {
            "sh" => _ = output_of(&mut shell(script, "1")),
            "sh keep" => {
                terminals.push(open(shell(script, "600"), &folder.join(format!("{count}.log"))))
            }
            "sh guest" | "sh system" => {
                _ = output_of(Command::new("bash").args(["-n", "-c", script]))
            }
            _ => assert!(matches!(kind, "text" | "toml"), "{page} has a block of {kind}"),
        }
        count += usize::from(matches!(kind, "sh" | "sh keep"));
    }
    assert!(count > 0);
    terminals.into_iter().rev().for_each(drop);
}

fn open(mut shell: Command, log: &Path) -> Terminal {
    let file = fs::File::create(log).unwrap();
    let mut terminal = Terminal(
        shell.stdout(file.try_clone().unwrap()).stderr(file).process_group(0).spawn().unwrap(),
    );
    let output = || fs::read_to_string(log).unwrap();
    let mut has_not_failed = || terminal.0.try_wait().unwrap().is_none_or(|it| it.success());
    eventually("the command is ready", || {
        assert!(has_not_failed(), "{shell:?}: {}", output());
        ["Ready.", "In step", "has the whole disk"].iter().any(|it| output().contains(it))
    });
    assert_stays("the command works", 1000, has_not_failed);
    terminal
}

macro_rules! pages {
    ($($name:ident: $page:expr;)*) => {$(
        #[test]
        #[ignore = "needs QEMU"]
        fn $name() {
            follow($page);
        }
    )*};
}

pages! {
    readme: "README.md";
    swap: "docs/swap.md";
    scratch: "docs/scratch.md";
    sharing: "docs/freeing-the-gpu.md";
    cached_disk: "docs/cached-disk.md";
    base_image: "docs/base-image.md";
    migration: "docs/migration.md";
}

#[test]
fn the_manual_is_short_and_its_links_lead_somewhere() {
    let docs = fs::read_dir(repository("docs")).unwrap().flatten().map(|it| it.path());
    let pages = docs
        .filter(|it| it.extension().is_some_and(|it| it == "md"))
        .chain([repository("README.md")]);
    let pages: Vec<_> = pages.collect();
    let words: usize =
        pages.iter().map(|it| fs::read_to_string(it).unwrap().split_whitespace().count()).sum();
    assert!(words <= 16_000, "{words} words");

    let anchor = |title: &str| {
        title
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in pages.into_iter().chain(["CHANGELOG.md", "CONTRIBUTING.md"].map(repository)) {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines()
                    .filter_map(|it| it.strip_prefix('#'))
                    .any(|it| anchor(it.trim_start_matches(['#', ' '])) == section)
            };
            assert!(
                target.exists() && (section.is_empty() || has_section()),
                "{}: {link}",
                page.display()
            );
        }
    }
}
