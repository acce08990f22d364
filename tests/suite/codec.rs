//! A device's codec inside the daemon, and `bench --compress`. What codecs make of pages is tested
//! beside `transfer::codec`.

use serde_json::Value;

use crate::compression::await_compressors;
use crate::support::pages::{varied, with_noise};
use crate::support::*;

const SIZE: u64 = 4 * MIB;

fn codec(daemon: &Daemon) -> Value {
    daemon.status()["devices"][0]["codec"].take()
}

/// A full disk on a simulated GPU that has `fault` from the start.
fn compressed_disk(flags: &str, fault: &str) -> (Daemon, Front, Vec<u8>) {
    let launch = Launch::new(&format!("--compress --size {SIZE} --device sim:0 {flags}"));
    let daemon = launch.hooks("short-timeouts").file("sim:0", fault).start();
    let mut front = Front::connect(&daemon.socket());
    let data = varied(1, SIZE);
    front.write(0, &data).unwrap();
    await_compressors(&daemon);
    (daemon, front, data)
}

#[test]
fn only_a_compressed_disk_loads_the_codec_and_its_proof_counts_no_error() {
    let plain = Daemon::start("--size 4M --device sim:0");
    let mut front = Front::connect(&plain.socket());
    Model::filled(&mut front, 1).check_all(&mut front);
    assert!(codec(&plain).is_null());
    assert!(codec(&compressed_disk("--engine copy", "").0).is_null());

    let (daemon, mut front, data) = compressed_disk("", "");
    front.assert_holds(0, &data);
    assert!(codec(&daemon).is_object() && codec(&daemon)["why-unused"].is_null());
    assert_eq!(daemon.traffic("errors"), 0);
}

#[test]
fn a_codec_that_fails_its_proof_is_named_in_the_log_and_in_status() {
    for (fault, why) in [
        ("sloppy=compressor", ": compressing page"),
        ("sloppy=decompressor", ": decompressing page"),
    ] {
        let (daemon, mut front, data) = compressed_disk("", fault);
        front.assert_holds(0, &data);
        assert_contains(codec(&daemon)["why-unused"].as_str().unwrap(), why);
        assert_contains(&daemon.log(), why);
    }
}

#[test]
fn a_codec_that_had_no_room_for_its_proof_is_proved_later() {
    let (daemon, mut front, data) = compressed_disk("", "no-compressor");
    assert_contains(&daemon.log(), "the CPU compresses until the GPU has room");
    assert!(codec(&daemon).is_null());
    daemon.fault("sim:0", "");
    eventually("the codec is proved", || {
        front.assert_holds(0, &data);
        codec(&daemon).is_object()
    });
    assert!(codec(&daemon)["why-unused"].is_null());
}

/// The fault stays, so a second use of the codec would have the device given up.
#[test]
#[ignore = "slow"]
fn a_codec_that_kills_or_hangs_its_context_costs_one_restart_and_no_data() {
    for fault in
        ["crashing=compressor", "stuck=compressor", "crashing=decompressor", "stuck=decompressor"]
    {
        let (daemon, mut front, _) = compressed_disk("", "");
        daemon.fault("sim:0", fault);
        let data = varied(2, SIZE);
        front.write(0, &data).unwrap();
        eventually("the serving process is replaced", || {
            front.assert_holds(0, &data);
            daemon.status()["restarts"] != 0
        });
        await_compressors(&daemon);
        front.assert_holds(0, &data);
        assert_eq!(daemon.status()["restarts"], 1, "{fault}");
        assert_contains(codec(&daemon)["why-unused"].as_str().unwrap(), "`restart` tries again");

        daemon.fault("sim:0", "");
        daemon.run("restart");
        eventually("the codec is proved again", || {
            front.assert_holds(0, &data);
            codec(&daemon).is_object()
        });
        assert!(codec(&daemon)["why-unused"].is_null(), "{fault}");
    }
}

fn bench(flags: &str, pages: &[u8]) -> Launch {
    let flags =
        format!("bench --compress --pages pages --milliseconds 1 --guest-memory 8M {flags}");
    Launch::bare(&flags).file("pages", pages)
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn bench_holds_each_row_of_a_compressed_disk_against_its_reference() {
    // The zeros must not count. Each other page compresses to a little over a quarter.
    let pages = [with_noise(1, MIB, 1024), vec![0; MIB as usize]].concat();
    let output = output_of(&mut bench("--device ram --size 8M --json", &pages).command());
    let report: Value = serde_json::from_str(&output).unwrap();
    let first_of = |row: &str| {
        let figure = report["compression"].as_array().unwrap().iter().find(|it| it["row"] == row);
        let figure = figure.unwrap_or_else(|| panic!("{row} is missing"));
        (figure["value"].as_f64().unwrap(), figure["reference"]["value"].as_f64().unwrap())
    };
    for row in ["writes", "reads", "depth1", "recovery", "empty"] {
        let (found, reference) = first_of(row);
        assert!(found > 0.0 && reference > 0.0, "{row}");
    }
    assert!(output.contains("libzstd, exact lengths"), "{output}");
    let (ratio, of_liblz4) = first_of("ratio");
    assert!((3.0..4.0).contains(&of_liblz4) && ratio > 0.0 && ratio < of_liblz4, "{output}");
    let (held, limit) = first_of("noise");
    assert!(held > limit * 0.9 && held <= limit, "{output}");
    assert_contains(&report["left-out"].to_string(), "neighbour: its compute job needs");

    let table = output_of(&mut bench("--device sim:0 --size 8M --only reads", &pages).command());
    assert_contains(&table, "one core, liblz4");
}

#[test]
fn bench_refuses_pages_and_rows_that_it_cannot_use() {
    assert_contains(&bench("--device ram", &[0; 8192]).fails(), "no page of 4 KiB that is not");
    assert_contains(&bench("--device ram --only 4k-1q", &[]).fails(), "there are ratio, writes");
}
