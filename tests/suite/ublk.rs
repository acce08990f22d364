//! Disks for the host itself.

mod container;
mod host;
mod life;
mod service;
mod survival;
mod swap;

use std::fs;

use self::host::{Files, Host};
use crate::support::*;

#[test]
fn one_daemon_never_serves_both_guests_and_the_host() {
    let guest = "[[disk]]\nsocket-path = 'disk.sock'\nsize = '1M'\ndevice = 'ram'\n";
    let host = "[[disk]]\nublk = true\nname = 'scratch'\nsize = '1M'\ndevice = 'ram'\n";
    let from_file = |config: &str| {
        Launch::bare("--config disks.toml --control control.sock").file("disks.toml", config)
    };
    let cure = "give --ublk disks a daemon of their own";
    assert_contains(&from_file(&format!("{guest}{host}")).fails(), cure);
    assert_contains(&from_file(&format!("{host}{guest}")).fails(), "to another daemon");
    assert_contains(
        &from_file(&format!("host-disks = true\n{guest}")).fails(),
        "to another daemon",
    );
    assert_contains(&Launch::new("--ublk").fails(), "--socket-path is for a VM's disk");
    assert_contains(&Launch::bare("--host-disks").fails(), "needs --ublk or --config");
    assert_contains(&Launch::bare("--ublk --wipe-on-disconnect").fails(), "leave it out");

    let daemon = from_file(guest).start();
    assert_contains(&daemon.refuses("add --ublk --name scratch --size 1M --device ram"), cure);
    fs::write(daemon.path("disks.toml"), host).unwrap();
    let reload = daemon.subcommand("reload").output().unwrap();
    assert!(!reload.status.success());
    assert_contains(&String::from_utf8_lossy(&reload.stdout), cure);
    assert_eq!(daemon.status()["disks"].as_array().unwrap().len(), 1);
}

/// Runs `examples/measure-host` in the emulated host, and returns its table.
fn measure(settings: &str) -> String {
    let files = Files::new();
    let build = "build --release --manifest-path benches/null-disk/Cargo.toml --target-dir target";
    output_of(std::process::Command::new(env!("CARGO")).args(build.split(' ')));
    files.add_program(&repository("target/release/null-disk"));
    fs::copy("examples/measure-host", files.place("usr/bin/measure-host")).unwrap();
    let mut host = Host::boot_with(files, 1024);
    // nbdkit looks for its plugins where it was installed.
    host.sh("plugins=/usr/lib/$(uname -m)-linux-gnu/nbdkit; mkdir -p $plugins && ln -s /tools/lib $plugins/plugins");
    let table = host.sh(&format!("{settings} measure-host"));
    host.await_no_device();
    table
}

#[test]
#[ignore = "a benchmark, for an optimised build on an idle machine"]
fn benchmark() {
    println!("{}", measure(&std::env::var("VRAM_MEASURE").unwrap_or("MIB=64".into())));
}
