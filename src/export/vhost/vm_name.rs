//! What a front end calls its VM, for the log.

use crate::text::quote::abridged;

/// From QEMU's `-name` or Firecracker's `--id`, if the process's command line can be read.
pub fn of_process(pid: u32) -> Option<String> {
    let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    from_command_line(&String::from_utf8_lossy(&command_line))
}

fn from_command_line(line: &str) -> Option<String> {
    let mut words = line.split('\0').skip_while(|word| !["-name", "--name", "--id"].contains(word));
    // QEMU separates options by commas, and doubles a comma that is part of one.
    let options = words.nth(1)?.replace(",,", "\0");
    let mut options = options.split(',');
    let first = options.clone().next().filter(|option| !option.contains('='));
    let name = options.find_map(|option| option.strip_prefix("guest=")).or(first)?;
    Some(abridged(&name.replace('\0', ","), 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_is_found_as_libvirt_proxmox_and_people_write_it() {
        for (words, name) in [
            ("qemu -name guest=web,,db,debug-threads=on -S", Some("web,db")),
            ("kvm -id 100 -name web,debug-threads=on", Some("web")),
            ("qemu -name process=other", None),
            ("firecracker --id web", Some("web")),
            ("qemu -m 4G -name", None),
        ] {
            assert_eq!(from_command_line(&words.replace(' ', "\0")).as_deref(), name, "{words}");
        }
    }
}
