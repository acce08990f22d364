//! The manual pages: what `--help` says, and the sections that it has no room for.

use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::Man;

use crate::text::quote::shown;

const PROGRAM: &str = "vhost-user-vram";

/// Each line is what an example does, a colon and its arguments. The example goes on the page of
/// its subcommand, if it has one.
const EXAMPLES: &str = "\
Serve a scratch disk on a quarter of the best GPU: --name scratch --size 25%
Serve swap, and keep the next VM from reading it: --swap --size 4G
Stripe a disk over two unequal cards: --device cuda:0=6G --device vulkan:1=2G
Hold 10 GiB in at most 4 GiB of VRAM, with no write ever failing: \
--compress --size 10G --memory-limit 4G --spill file:/var/tmp
Give a VM 2 GiB of swap: run --swap --size 2G -- qemu-system-x86_64 -m 4G -drive file=system.qcow2
Boot a VM from an image that stays unchanged: run --base system.qcow2 -- qemu-system-x86_64 -m 4G
Write what a bug report needs: doctor --json
Check a config file and start nothing: --config disks.toml --check
List the devices, and what to install for each API that is missing: devices
Prove one card through Vulkan: selftest --device vulkan:0
Measure the latency of one request: bench --device cuda:0 --only baseline,4k-depth1
Print the XML that attaches the daemon's disk to a libvirt VM: snippet libvirt
Print the XML by which a VM named web gets 4 GiB of swap whenever it starts: \
    snippet libvirt --vm web --disk swap --size 4G
Give a script the state of every disk: status --json
Watch a daemon that has a socket of its own: top --control $XDG_RUNTIME_DIR/control.sock
List the disks: list
Add a disk named scratch: add scratch --size 8G --thin
Remove it, and destroy its contents: remove scratch
Grow a disk while its guest runs: resize scratch 16G
Apply an edited config file: reload --config /etc/vhost-user-vram/config.toml
Empty one card into another: move --from cuda:0 --to cuda:1
Give a game the whole card for as long as it runs: park -- steam
Park in a folder of your choice: park --to file:/var/tmp
Take the card back: unpark
Copy a disk to a file while its guest runs: save scratch scratch.img
Make a disk ready for its guest's migration to the host named other: \
    mirror swap -- ssh other vhost-user-vram receive swap
Take a disk from a mirror, and let an early guest wait for five minutes: receive --wait 300
Reserve a swap disk while its guest is saved and restored: hand-over swap
Blank a disk: wipe scratch
Limit a disk to 500 MiB a second: limit scratch --max-bandwidth 500M
Let all disks together hold 4 GiB of each card: limit --vram-limit 4G
Serve with the version that was just installed: restart
End the daemon, unless a guest needs its data: stop
Clear away the host disks of a daemon that was killed: sweep
Print the completions for bash: completions bash";

const EXAMPLE_CONFIG: &str = r#"control = "control.sock"
control-group = "kvm"

[defaults]
socket-group = "kvm"

[[disk]]
socket-path = "swap.sock"
size = "4G"
serial = "vram-swap"
wipe-on-disconnect = true

[[disk]]
socket-path = "scratch.sock"
device = ["cuda:0=6G", "vulkan:1=2G"]
"#;

// The sections below are in roff, the language of manual pages.

const CONFIGURATION: &str = r#".SH CONFIGURATION
The file of \fB\-\-config\fR is TOML. A key is a flag's name without its two dashes.
A switch takes \fBtrue\fR or \fBfalse\fR, and a flag that can be repeated takes a list.
Relative paths are relative to the file.
.PP
The daemon's own flags come first. The table \fB[defaults]\fR may give \fBsocket\-group\fR,
\fBdevice\fR, \fBcpus\fR and \fBpoll\fR to every disk that does not set them, also to one that is
added later. Each \fB[[disk]]\fR then holds one disk's flags.
"#;

// In these lists, each line is a term, a colon and what the term means.

const ENVIRONMENT: &str = "\
VHOST_USER_VRAM_CONTROL: The control socket, where \\fB--control\\fR is not given.
RUST_LOG: What to log, like \\fBdebug\\fR or \\fBvhost_user_vram::server=debug\\fR.";

const FILES: &str = "\
/etc/vhost-user-vram/config.toml: The settings of the system's service.
/etc/vhost-user-vram/hooks.toml: For the disks that the libvirt and Proxmox hooks make: \
    \\fBmax-size\\fR, \\fBdevice\\fR and the daemon's \\fBcontrol\\fR socket.
/etc/libvirt/hooks/qemu.d/vhost-user-vram: \
    The libvirt hook. libvirt sees its first hook only after it is reloaded.
/usr/share/vhost-user-vram/: The Proxmox hookscript, and alert rules for Prometheus.
~/.config/vhost-user-vram/config.toml: The settings of a user's own service.
$XDG_RUNTIME_DIR/vhost-user-vram/control.sock: The control socket of a user's own daemon. \
    Without that variable its folder is \\fI/tmp/vhost-user-vram-UID\\fR. \
    Commands try it first, except as root.
/run/vhost-user-vram/control.sock: \
    The control socket of the system's service. Its disks' sockets are beside it.
/var/lib/vhost-user-vram/: Where that service may keep images.
/usr/share/doc/vhost-user-vram/: The manual and the examples.";

const EXIT_STATUS: &str = "\
0: Success.
1: A failure. The message on standard error says why.
2: The arguments were not understood.";

/// Writes a page for the program, and one for each subcommand that `--help` lists.
pub fn write(program: Command, folder: &Path) -> Result<()> {
    let mut program = program.disable_help_subcommand(true);
    program.build();
    let subcommands = program.get_subcommands().filter(|it| !it.is_hide_set());
    for command in subcommands.chain([&program]) {
        // The examples that may end `--help` have a section of their own here.
        let man = Man::new(command.clone().after_help(None::<&str>));
        let mut page = Vec::new();
        man.render(&mut page)?;
        page.extend(further_sections(command.get_name()).bytes());
        let path = folder.join(man.get_filename());
        std::fs::write(&path, page).with_context(|| format!("cannot write {}", shown(&path)))?;
    }
    Ok(())
}

/// `name` is the program's or a subcommand's.
fn further_sections(name: &str) -> String {
    let mut text = String::new();
    if name == PROGRAM {
        text += &format!("{CONFIGURATION}{}", verbatim(EXAMPLE_CONFIG));
        text += &(list("ENVIRONMENT", ".B", ENVIRONMENT) + &list("FILES", ".I", FILES));
    }
    text += &list("\"EXIT STATUS\"", ".B", EXIT_STATUS);
    if name == "park" || name == "run" {
        text += ".PP\nOnce it has run a command, it exits with that command's status.\n";
    }
    let examples = entries(EXAMPLES).filter(|(_, arguments)| page_of(arguments) == name);
    for (index, (purpose, arguments)) in examples.enumerate() {
        let opening = if index == 0 { ".SH EXAMPLES" } else { ".PP" };
        text += &format!("{opening}\n{purpose}:\n{}", verbatim(&format!("{PROGRAM} {arguments}")));
    }
    if name != PROGRAM {
        text += &format!(".SH \"SEE ALSO\"\n.BR {} (1)\n", escaped(PROGRAM));
    }
    text
}

fn entries(lines: &str) -> impl Iterator<Item = (&str, &str)> {
    lines.lines().map(|line| line.split_once(": ").expect("each line has a colon"))
}

fn list(title: &str, font: &str, lines: &str) -> String {
    let entry = |(term, meaning)| escaped(&format!(".TP\n{font} {term}\n{meaning}\n"));
    format!(".SH {title}\n{}", entries(lines).map(entry).collect::<String>())
}

fn page_of(arguments: &str) -> &str {
    arguments.split(' ').next().filter(|word| !word.starts_with('-')).unwrap_or(PROGRAM)
}

/// A plain dash may be shown as a hyphen, which a shell would not take.
fn escaped(text: &str) -> String {
    text.replace('-', r"\-")
}

/// An indented block whose lines stay as they are.
fn verbatim(text: &str) -> String {
    format!(".PP\n.RS 4\n.nf\n{}\n.fi\n.RE\n", escaped(text.trim_end()))
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::Cli;
    use crate::config::Config;

    #[test]
    fn every_example_is_a_command_that_the_program_takes() {
        for (_, arguments) in entries(EXAMPLES) {
            let words = [PROGRAM].into_iter().chain(arguments.split(' '));
            Cli::try_parse_from(words).unwrap_or_else(|error| panic!("{arguments}: {error}"));
        }
    }

    #[test]
    fn the_example_config_is_valid() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, EXAMPLE_CONFIG).unwrap();
        let config = Config::read(file.path()).unwrap();
        config.validate().unwrap();
        assert_eq!(config.disk.len(), 2);
    }

    #[test]
    fn every_page_has_exit_statuses_and_an_example_and_the_main_one_has_files() {
        let folder = tempfile::tempdir().unwrap();
        write(Cli::command(), folder.path()).unwrap();
        for entry in std::fs::read_dir(&folder).unwrap() {
            let path = entry.unwrap().path();
            let page = std::fs::read_to_string(&path).unwrap();
            assert!(page.contains("EXIT STATUS"), "{path:?}");
            assert!(page.contains(".SH EXAMPLES"), "{path:?} needs a line in EXAMPLES");
        }
        let main = std::fs::read_to_string(folder.path().join("vhost-user-vram.1")).unwrap();
        assert!(main.contains(".SH FILES") && main.contains("[[disk]]"));
    }
}
