//! The one screen of `-h`. `--help` is clap's own, and has every flag.

const HEAD: &str = "\
Gives a virtual machine a disk kept in GPU memory.

  vhost-user-vram run --swap --size 2G -- qemu-system-x86_64 -m 4G ...
  vhost-user-vram --name scratch --size 25%     (serves until it is stopped)
";

const GROUPS: [(&str, &[&str]); 5] = [
    ("Start a VM", &["run", "snippet"]),
    (
        "Manage disks",
        &["status", "top", "list", "add", "resize", "limit", "save", "wipe", "remove"],
    ),
    ("Free the card, or move a VM", &["park", "unpark", "move", "mirror", "receive", "hand-over"]),
    ("Manage the daemon", &["reload", "restart", "stop", "sweep", "completions"]),
    ("Check the host", &["doctor", "devices", "selftest", "bench"]),
];

const TAIL: &str = "
A disk's main flags are --size, --swap, --compress, --base FILE, --backing FILE
and --device. For all flags: vhost-user-vram --help, or COMMAND --help.";

pub fn short(program: &clap::Command) -> String {
    let mut text = String::from(HEAD);
    for (title, names) in GROUPS {
        text += &format!("\n{title}:\n");
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            text += &format!("  {:13}{about}\n", command.get_name());
        }
    }
    text + TAIL
}
