//! The CPU's copies through VRAM that is mapped.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::support::front::IOERR;
use crate::support::*;

fn on_sim(flags: &str, faults: &str) -> Daemon {
    Launch::new(&format!("--device sim:0 --size 8M --pin never {flags}"))
        .file("sim:0", faults)
        .start()
}

/// Writes and reads one page at a time, over what the GPU has written and for it to read. Returns
/// how many bytes the CPU has copied.
fn cpu_bytes_of_lone_requests(daemon: &Daemon) -> u64 {
    let (mut front, mut data) = (Front::connect(&daemon.socket()), random_bytes(1, MIB));
    let before = daemon.traffic("cpu-bytes");
    front.write(0, &data).unwrap();
    for (index, page) in data.chunks_mut(4096).enumerate().step_by(2) {
        front.assert_holds(index as u64 * 4096, page);
        page.reverse();
        front.write(index as u64 * 4096, page).unwrap();
    }
    front.assert_holds(0, &data);
    daemon.see_off(front);
    daemon.traffic("cpu-bytes") - before
}

#[test]
fn the_cpu_copies_lone_requests_also_after_a_kill_but_only_once_that_is_proved() {
    let daemon = on_sim("", "mappable");
    assert!(cpu_bytes_of_lone_requests(&daemon) > MIB / 2);
    daemon.replace_child();
    assert!(cpu_bytes_of_lone_requests(&daemon) > MIB / 2);

    assert_eq!(cpu_bytes_of_lone_requests(&on_sim("--engine copy", "mappable")), 0);
    let daemon = on_sim("", "mappable sloppy=mapping");
    assert_eq!(cpu_bytes_of_lone_requests(&daemon), 0);
    assert_contains(&daemon.run("status -v"), "'mapped' FAILED its proof");
}

fn on_vulkan(hooks: &str) -> Daemon {
    Launch::new("--device vulkan:0 --size 8M").hooks(hooks).start()
}

pub fn the_cpu_copies_on_vulkan(hooks: &str) {
    assert!(cpu_bytes_of_lone_requests(&on_vulkan(hooks)) > MIB / 2);
}

#[test]
#[ignore = "needs lavapipe"]
fn vulkan_maps_its_memory_unless_the_bar_is_small() {
    the_cpu_copies_on_vulkan("");
    assert_eq!(cpu_bytes_of_lone_requests(&on_vulkan("small-bar")), 0);
}

#[test]
fn a_reset_that_nothing_reports_is_never_passed_off_as_data() {
    for is_write in [false, true] {
        let daemon = on_sim("", "mappable");
        let mut front = Front::connect(&daemon.socket());
        front.write(0, &[1; 4096]).unwrap();
        // The simulated card's memory is in files that the parent holds.
        for entry in fs::read_dir(format!("/proc/{}/fd", daemon.parent())).unwrap().flatten() {
            let len = fs::metadata(entry.path()).map_or(0, |it| it.len());
            if len >= MIB
                && fs::read_link(entry.path()).unwrap().to_string_lossy().contains("vram-disk")
            {
                let file = fs::File::options().write(true).open(entry.path()).unwrap();
                file.write_all_at(&vec![0xff; len as usize], 0).unwrap();
            }
        }
        let outcome = if is_write {
            front.write(0, &[2; 4096]).map(drop)
        } else {
            front.read(0, 4096).map(drop)
        };
        assert_eq!(outcome, Err(IOERR));
    }
}
