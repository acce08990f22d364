//! qcow2 images as a base and for `--load`, against what `qemu-img` makes of them.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::support::*;

pub fn sh(folder: &Path, script: &str) -> String {
    output_of(Command::new("sh").args(["-ec", script]).current_dir(folder))
}

/// Makes `top.qcow2` over up to two backing files, and `expected.raw` from it.
fn random_chain(folder: &Path, rng: &mut fastrand::Rng) {
    let mut below = String::new();
    for name in ["bottom", "middle", "top"].into_iter().skip(rng.usize(..3)) {
        let size = rng.u64(2048..12_000) * 512;
        if name == "bottom" && rng.bool() {
            fs::write(folder.join("bottom.raw"), pages::varied(rng.u64(..), size)).unwrap();
            below = "-b bottom.raw -F raw".into();
            continue;
        }
        let (cluster, compat) = (512 << rng.u64(..13), ["0.10", "1.1"][rng.usize(..2)]);
        let mut script = format!(
            "qemu-img create -qf qcow2 -o cluster_size={cluster},compat={compat} {below} {name}.qcow2 {size}\nqemu-io {name}.qcow2"
        );
        // A compressed write takes a whole cluster that is not allocated yet.
        for index in (0..size / cluster)
            .filter(|_| rng.u64(..(size / cluster / 8).max(2)) == 0)
            .collect::<Vec<_>>()
        {
            script +=
                &format!(" -c 'write -q -c -P {} {} {cluster}'", rng.u8(1..), index * cluster);
        }
        for _ in 0..12 {
            let offset = rng.u64(..size / 512) * 512;
            let len = (rng.u64(1..400) * 512).min(size - offset);
            let what = if rng.u8(..3) == 0 { "-z".into() } else { format!("-P {}", rng.u8(..)) };
            script += &format!(" -c 'write -q {what} {offset} {len}'");
        }
        sh(folder, &script);
        below = format!("-b {name}.qcow2 -F qcow2");
    }
    sh(folder, "qemu-img convert -O raw top.qcow2 expected.raw");
}

#[test]
#[ignore = "needs qemu-img"]
fn seeded_images_read_as_qemu_img_reads_them() {
    let daemon = Daemon::start("--size 1M --device ram");
    for seed in 0..24 {
        let folder = daemon.path(&seed.to_string());
        fs::create_dir(&folder).unwrap();
        random_chain(&folder, &mut fastrand::Rng::with_seed(seed));
        let expected = fs::read(folder.join("expected.raw")).unwrap();
        for flag in ["--base", "--load"] {
            daemon.run(&format!("add --socket-path q.sock --device ram {flag} {seed}/top.qcow2"));
            let mut front = Front::connect(&daemon.path("q.sock"));
            assert_eq!(front.capacity(), expected.len() as u64, "seed {seed}");
            front.assert_holds(4608, &expected[4608..5120]);
            front.assert_holds(0, &expected);
            daemon.run("save saved.raw --disk q");
            assert!(fs::read(daemon.path("saved.raw")).unwrap() == expected, "seed {seed}, {flag}");
            daemon.run("remove --disk q --force");
        }
    }
}

#[test]
#[ignore = "needs qemu-img"]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let create = "qemu-img create -qf qcow2";
    let secret = "--object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s";
    let filled = "head -c 1M /dev/urandom | base64 >data; qemu-img convert -O qcow2";
    let poke = |offset, bytes| {
        format!(
            "{create} x 1M; printf '{bytes}' | dd of=x bs=1 seek={offset} conv=notrunc status=none"
        )
    };
    for (script, why) in [
        (format!("{create} {secret} x 1M"), "it is encrypted"),
        (format!("{create} -o data_file=data x 1M"), "external data file"),
        (format!("{create} -o compression_type=zstd x 1M"), "compressed with zstd"),
        (format!("{create} -o extended_l2=on x 1M"), "subclusters"),
        (format!("{filled} data x; truncate -s 600K x"), "truncated"),
        (format!("{filled} -c data x; truncate -s 600K x"), "truncated"),
        (format!("{create} x 1M; truncate -s 60 x"), "cut short"),
        (format!("{create} x 8T"), "at most 4 TiB"),
        (poke(79, r"\002"), "marked as corrupt"),
        (poke(119, r"\201"), "feature names"),
        (poke(23, r"\077"), "corrupt"),
        (poke(24, r"\177"), "corrupt"),
        (poke(36, r"\177"), "corrupt"),
        (poke(41, r"\001"), "corrupt"),
        (format!("{create} -u -b x -F qcow2 y 1M; mv y x"), "a loop"),
        (format!("{create} -u -b gone -F raw x 1M"), "its backing file gone: No such file"),
        (format!("touch y; {create} -u -b y -F vmdk x 1M"), "its format is 'vmdk'"),
        (format!("{create} -u -b /etc/passwd -F raw x 1M"), "--trust-backing-names"),
        (format!("ln -s /etc/passwd y; {create} -u -b y -F raw x 1M"), "--trust-backing-names"),
    ] {
        for flag in ["--base", "--load"] {
            let launch = Launch::new(&format!("--device ram {flag} x"));
            sh(launch.folder.path(), &script);
            assert_contains(&launch.fails(), why);
        }
    }
}

#[test]
#[ignore = "needs qemu-img"]
fn a_backing_file_elsewhere_needs_the_flag_and_keeps_the_format_that_is_named() {
    let launch = Launch::new("--device ram --base images/top.qcow2");
    // The raw file starts like a qcow2 image, as its guest may have arranged.
    sh(
        launch.folder.path(),
        "mkdir images; qemu-img create -qf qcow2 below.raw 1G; truncate -s 1M below.raw
        qemu-img create -qf qcow2 -o compat=0.10 -b ../below.raw -F raw images/top.qcow2",
    );
    assert_contains(&launch.fails(), "--trust-backing-names");
    let daemon =
        Launch { flags: launch.flags.clone() + " --trust-backing-names", ..launch }.start();
    daemon.replace_child();
    Front::connect(&daemon.socket()).assert_holds(0, &fs::read(daemon.path("below.raw")).unwrap());
}

#[test]
#[ignore = "needs qemu-img"]
fn a_header_that_a_guest_has_written_never_makes_an_image_qcow2() {
    let launch =
        Launch::new("--device ram --backing image.raw").file("image.raw", vec![0; MIB as usize]);
    sh(
        launch.folder.path(),
        "echo secret >secret; qemu-img create -qf qcow2 -b secret -F raw trap.qcow2 4M",
    );
    let mut forged = fs::read(launch.folder.path().join("trap.qcow2")).unwrap();
    forged.resize(MIB as usize, 0);
    let daemon = launch.start();
    Front::connect(&daemon.socket()).write(0, &forged).unwrap();
    let daemon = daemon.finish().start();
    Front::connect(&daemon.socket()).assert_holds(0, &forged);
    daemon.await_vacancy();
    daemon.run("remove --disk disk");

    let check = |flags: &str| {
        daemon.run(&format!("add --socket-path b.sock --device ram {flags}"));
        Front::connect(&daemon.path("b.sock")).assert_holds(0, &forged);
        if !flags.contains("--backing") {
            daemon.run("save saved.next --disk b");
        }
        daemon.run("remove --disk b --force");
    };
    check("--base image.raw");
    // A copy has no extended attributes, and so only its note says that it is raw.
    sh(&daemon.path(""), "cp saved.next saved.raw; cp saved.next.guest saved.raw.guest");
    check("--base saved.raw");
    check("--load saved.raw");
    fs::File::create(daemon.path("unknown.img")).unwrap().write_all_at(&forged, 0).unwrap();
    check("--backing unknown.img");
    daemon.run("add c --size 1M --device ram");
    assert_contains(&daemon.refuses("save c trap.qcow2"), "`save` writes raw ones");
    sh(&daemon.path(""), "qemu-img create -qf vmdk other.vmdk 1M");
    for flag in ["--backing", "--base"] {
        assert_contains(&daemon.refuses(&format!("add b {flag} other.vmdk")), "qemu-img convert");
    }
    assert_contains(
        &daemon.refuses("add --socket-path b.sock --backing trap.qcow2"),
        "it is a qcow2 image",
    );
}
