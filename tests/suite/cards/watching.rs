//! The metrics, and the alert rules that read them.

use std::fs::{self, File};
use std::process::Command;

use super::{free_address, metrics};
use crate::support::*;

#[test]
#[ignore = "needs promtool"]
fn the_alert_rules_fire_on_loss_and_not_on_an_upgrade() {
    let mut promtool = Command::new("promtool");
    output_of(
        promtool.args(["test", "rules", "test.yml"]).current_dir(repository("examples/alerts")),
    );
}

#[test]
#[ignore = "needs promtool"]
fn the_metrics_are_well_formed_and_have_all_that_the_rules_read() {
    let address = free_address();
    let launch =
        Launch::new(&format!("--size 8M --device sim:0 --device file:a\"b --metrics {address}"));
    fs::create_dir(launch.folder.path().join("a\"b")).unwrap();
    let daemon = launch.file("sim:0", format!("capacity={}", 6 * MIB)).start();
    Front::connect(&daemon.socket()).read(0, 512).unwrap();
    let page = metrics(&address);
    // promtool reads only the format before OpenMetrics, in which a counter's family has its suffix.
    let mut text = page.split_once("\r\n\r\n").unwrap().1.to_owned();
    for name in page.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.strip_suffix(" counter")) {
        text = text.replace(&format!(" {name} "), &format!(" {name}_total "));
    }
    fs::write(daemon.path("page"), text).unwrap();
    let page_file = File::open(daemon.path("page")).unwrap();
    output_of(Command::new("promtool").args(["check", "metrics"]).stdin(page_file));

    let rules = fs::read_to_string(repository("examples/alerts/vhost-user-vram.yml")).unwrap();
    let words = rules.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("vram_")).collect();
    assert!(names.len() >= 7);
    for name in names {
        let is_sample = |line: &str| line.split(['{', ' ']).next() == Some(name);
        assert!(page.lines().any(is_sample), "{name} is not in:\n{page}");
    }
    assert_contains(&page, "vram_device_free_bytes{device=\"sim:0\"} 2097152\n");
}

#[test]
fn the_metrics_tell_a_requested_restart_from_a_kill() {
    let address = free_address();
    let daemon = Daemon::start(&format!("--size 4M --device ram --metrics {address}"));
    let reasons = || {
        let page = metrics(&address);
        let is_set =
            |name: &&str| page.contains(&format!("vram_last_restart{{reason=\"{name}\"}} 1"));
        ["requested", "killed", "failed"].into_iter().filter(is_set).collect::<Vec<_>>()
    };
    assert_eq!(reasons(), [""; 0]);
    daemon.run("restart");
    assert_eq!(reasons(), ["requested"]);
    daemon.replace_child();
    assert_eq!(reasons(), ["killed"]);
}
